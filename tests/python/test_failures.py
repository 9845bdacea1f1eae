"""When a process dies or stops, the job ends soon, says why, and leaves nothing behind."""

import contextlib
import os
import random
import re
import signal
import time

import pytest
from jobs import PATIENCE_S, is_gone, wait_until
from support import BUILD, COMMAND, TEXT, run, sets, train

SMALL_STEPS = sets("train_micro_batch_size_per_gpu=1")


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_ends_the_job(start, victim):
    (launcher,), pids = start("--ranks=3", "--config=zero3")
    os.kill(pids[victim], signal.SIGKILL)
    assert launcher.wait(PATIENCE_S) == 1
    assert f"rank {victim} (process {pids[victim]}) ended without leaving" in launcher.stderr.read()
    assert all(map(is_gone, pids))


def test_ranks_notice_a_death_without_a_launcher(start, held_port):
    job = {"WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": str(held_port.getsockname()[1] - 1)}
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


def test_signals_amid_a_product_leave_the_heap_whole(start, tmp_path):
    (launcher,), (pid,) = start("--model=small", "--out", tmp_path / "out")
    with contextlib.suppress(ProcessLookupError):
        while not is_gone(pid):
            os.kill(pid, signal.SIGTERM)
    assert "is saved" in launcher.communicate(timeout=PATIENCE_S)[1]


def test_a_rank_that_is_stopped_for_a_while_is_flagged_and_goes_on(start):
    (launcher,), pids = start("--ranks=4", *SMALL_STEPS)
    os.kill(pids[2], signal.SIGSTOP)
    assert f"rank 2 (process {pids[2]}) is silent" in launcher.stderr.readline()
    steps = len(start.events("step"))
    os.kill(pids[2], signal.SIGCONT)
    wait_until(lambda: len(start.events("step")) > steps + 3)


def test_a_run_that_is_killed_five_times_ends_as_an_undisturbed_one(start, tmp_path):
    flags = ["--ranks=3", "--steps=150", "--config=zero3", *SMALL_STEPS, *sets("zerocast.reproducible=true")]
    (launcher,), _ = start(*flags, "--out", tmp_path / "out", "--save-every=3", "--max-restarts=5")
    choices = random.Random(1)
    for attempt in range(5):
        wait_until(lambda attempt=attempt: len(start.events("start")) > attempt)
        steps = len(start.events("step")) + choices.randint(3, 9)
        wait_until(lambda steps=steps: len(start.events("step")) > steps)
        time.sleep(choices.random() / 50)
        os.kill(choices.choice(start.events("start")[-1]["pids"]), signal.SIGKILL)
    assert launcher.wait(10 * PATIENCE_S) == 0
    assert len(start.events("start")) == 6
    assert len(start.events("step")) < 150 + 5 * 6
    assert start.events("end") == train(tmp_path, *flags)[-1:]


@pytest.mark.parametrize(
    ("script", "limit", "status", "attempts", "words"),
    [
        ('[ "$ZEROCAST_RESTART_COUNT" = 1 ]', 9, 0, 2, "restart 1 of at most 9"),
        ("exit 1", 9, 1, 3, "failed in the same way"),
        ("exit 1", 1, 1, 2, "giving up after 1 restarts"),
        ("exit 2", 9, 2, 1, ""),
    ],
)
def test_restarts_have_their_limits(script, limit, status, attempts, words):
    done = run(COMMAND, "run", "--max-restarts", limit, "sh", "-c", f"echo began; {script}", status=status)
    assert done.stdout.count("began") == attempts
    assert words in done.stderr


def test_a_failure_at_one_step_is_not_tried_for_ever(tmp_path):
    flags = ["--out", tmp_path, "--max-restarts=50", *sets("optimizer.params.lr=1e30", "zerocast.max_skipped_steps=2")]
    done = run(COMMAND, "train", "--device=cpu", "--data", TEXT, "--ranks=2", *SMALL_STEPS, *flags, status=1)
    assert len(re.findall("starting again", done.stderr)) == 2
    assert "need a folder" in run(COMMAND, "train", "--data", TEXT, "--max-restarts=1", status=2).stderr


def test_a_rank_of_an_earlier_attempt_cannot_join(start, held_port):
    job = {"WORLD_SIZE": "2", "ZEROCAST_PORT": str(held_port.getsockname()[1])}
    attempts = [("0", "1"), ("1", "0"), ("1", "1")]
    ranks, pids = start(
        environments=[job | {"RANK": rank, "ZEROCAST_RESTART_COUNT": count} for rank, count in attempts]
    )
    assert pids == [ranks[0].pid, ranks[2].pid]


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
