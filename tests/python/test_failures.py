"""When a process dies or stops, the job ends soon, says why, and leaves nothing behind."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support import BUILD, COMMAND, TEXT, run, sets

# Far more than it takes, and far less than the deadlines that would end a hang.
PATIENCE_S = 30


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def leftovers():
    return {*os.listdir("/dev/shm"), *(word for word in Path("/proc/net/unix").read_text().split() if "@zc-" in word)}


@pytest.fixture
def start(tmp_path):
    """Starts processes that train without end, and gives them with the pids of the ranks."""
    log, before, processes = tmp_path / "log.json", leftovers(), []

    def start_job(*flags, prefix=(), environments=({},)):
        command = [*prefix, COMMAND, "train", "--data", TEXT, "--steps=1000000", "--log-json", log, *flags]
        for extra in environments:
            pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(command, env=os.environ | extra, **pipes))
        wait_until(lambda: log.exists() and log.read_text().count("\n") >= 2)
        return processes, json.loads(log.read_text().splitlines()[0])["pids"]

    yield start_job
    for process in processes:
        process.kill()
        process.communicate(timeout=PATIENCE_S)
    assert leftovers() <= before


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_job(start, victim):
    (launcher,), pids = start("--ranks=3", "--config=zero3")
    os.kill(pids[victim], signal.SIGKILL)
    assert launcher.wait(PATIENCE_S) == 1
    assert f"rank {victim} (process {pids[victim]}) ended without leaving" in launcher.stderr.read()
    assert all(map(is_gone, pids))


def test_ranks_notice_a_death_without_a_launcher(start):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        job = {"WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": str(holder.getsockname()[1] - 1)}
        ranks, _ = start(environments=[job | {"RANK": str(rank)} for rank in range(4)])
    ranks[1].kill()
    for survivor in (ranks[0], *ranks[2:]):
        assert survivor.wait(PATIENCE_S) == 1
        assert f"rank 1 (process {ranks[1].pid})" in survivor.stderr.read()


def test_a_stopped_rank_is_named(start):
    (launcher,), pids = start("--ranks=2", *sets("zerocast.timeout_s=1"))
    os.kill(pids[1], signal.SIGSTOP)
    assert launcher.wait(PATIENCE_S) == 1
    assert f"rank 1 (process {pids[1]}) has been silent for 1 s" in launcher.stderr.read()
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_ranks_end_with_their_launcher(start, how):
    (launcher,), pids = start("--ranks=2")
    launcher.send_signal(how)
    assert launcher.wait(PATIENCE_S) == -how
    wait_until(lambda: all(map(is_gone, pids)))


def test_ranks_behind_a_shell_end_with_their_launcher_too(start):
    (launcher,), pids = start(prefix=[COMMAND, "run", "--ranks=2", "--", "sh", "-c", '"$@"; exit', "sh"])
    launcher.kill()
    assert "the launcher of rank" in launcher.stderr.read()
    wait_until(lambda: all(map(is_gone, pids)))


def test_run_gives_each_rank_its_place():
    done = run(COMMAND, "run", "--ranks", 3, "--", "sh", "-c", 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $0"', "a $b")
    assert sorted(done.stdout.splitlines()) == [f"{rank} {rank} 3 a $b" for rank in range(3)]


def test_run_ends_the_others_when_one_fails():
    script = '[ "$RANK" = 1 ] && exit 7; exec sleep 600'
    done = run(COMMAND, "run", "--ranks=2", "sh", "-c", script, status=1, timeout=PATIENCE_S)
    assert "exited with status 7" in done.stderr


def test_run_refuses_a_missing_program():
    assert "No such file" in run(COMMAND, "run", "--ranks=2", "--", BUILD / "absent", status=2).stderr
    assert "needs a program" in run(COMMAND, "run", "--ranks=2", status=2).stderr
