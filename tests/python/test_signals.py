"""What may happen to a healthy job from outside: it saves before it ends, and each signal counts once."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from jobs import PATIENCE_S, wait_until
from support import COMMAND, TEXT, run, sets

TRAIN = [COMMAND, "train", "--device=cpu", "--data", TEXT, *sets("train_micro_batch_size_per_gpu=1")]
# A shell starts background jobs with some signals ignored, and that is inherited.
LISTENING = ["env", "--default-signal"]
PREEMPTED = 75


def saved_step(out):
    return int((out / "latest").read_text().removeprefix("global_step"))


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_saves_the_trainer(start, tmp_path, name):
    out, flags = tmp_path / "out", sets("train_micro_batch_size_per_gpu=1", "zerocast.checkpoint.background=true")
    (launcher,), _ = start("--ranks=2", "--max-restarts=1", "--out", out, *flags, prefix=LISTENING)
    if name == "SIGTERM":
        assert "another run is saving" in run(*TRAIN, "--out", out, status=2).stderr
    launcher.send_signal(signal.Signals[name])
    assert launcher.wait(PATIENCE_S) == (-signal.SIGINT if name == "SIGINT" else PREEMPTED)
    assert start.events("saved") == [{"event": "saved", "step": start.events("step")[-1]["step"]}]
    assert f"step {saved_step(out)} is saved" in launcher.stderr.read()


def test_a_closed_pipe_saves_the_trainer(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*TRAIN, "--ranks=2", "--steps=1000000", *sets(f"zerocast.checkpoint.on_signal={tmp_path}")]
    status = subprocess.run(command, stdout=writer, stderr=writer, timeout=PATIENCE_S).returncode
    os.close(writer)
    assert (status, saved_step(tmp_path)) == (PREEMPTED, 2)  # the first write follows step 1


def test_a_full_log_costs_its_lines_and_not_the_run(tmp_path):
    log, limit = tmp_path / "log", 20 << 20
    log.write_text(" " * (limit - 1000))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    done = run(*TRAIN, "--steps=20", "--resume", "--out", tmp_path / "out", "--log-json", log, preexec_fn=limit_files)
    assert done.stderr.count("training goes on") == 1
    assert saved_step(tmp_path / "out") == 20
    assert 2 < len([*map(json.loads, log.read_text().splitlines()[1:])]) < 20


@pytest.mark.parametrize("torn", ["{", '{"event":"st'])
def test_a_resume_drops_a_torn_line(tmp_path, torn):
    (log := tmp_path / "log").write_text('{"event":"earlier"}\n' + torn)
    run(*TRAIN, "--steps=1", "--resume", "--out", tmp_path / "out", "--log-json", log)
    events = [json.loads(line)["event"] for line in log.read_text().splitlines()]
    assert events == ["earlier", "start", "step", "saved", "end"]


@pytest.mark.parametrize("text", ["", TEXT.read_text().upper()], ids=["emptied", "rewritten"])
def test_data_that_changes_ends_the_run_saved(start, tmp_path, text):
    data = shutil.copy(TEXT, tmp_path / "data")
    (launcher,), _ = start("--ranks=2", "--data", data, "--out", tmp_path / "out")
    data.write_text(text)
    assert launcher.wait(PATIENCE_S) == 1
    assert f"{data} has changed during the run; step {saved_step(tmp_path / 'out')} is saved" in launcher.stderr.read()


COUNTER = """
import os, signal, sys
number = int(sys.argv[1])
signal.pthread_sigmask(signal.SIG_BLOCK, {number})
os.write(1, b"r")
signal.sigwait({number})
os.write(1, b"2" if signal.sigtimedwait({number}, float(sys.argv[2])) else b"1")
"""


@pytest.mark.parametrize(
    ("number", "senders", "clean_up_s"),
    [
        (signal.SIGINT, [os.killpg], 0.5),
        (signal.SIGUSR1, [os.kill], 0.5),
        (signal.SIGTERM, [os.kill, os.killpg], 3),
    ],
    ids=["a terminal", "kill", "timeout"],
)
def test_one_signal_reaches_each_rank_once(number, senders, clean_up_s):
    command = [*LISTENING, COMMAND, "run", "--ranks=2", "--", sys.executable, "-Sc", COUNTER, number, clean_up_s]
    with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, process_group=0) as launcher:
        try:
            assert launcher.stdout.read(2) == b"rr"
            time.sleep(0.2)
            for send in senders:
                send(launcher.pid, number)
            assert launcher.stdout.read() == b"11"
        finally:
            launcher.kill()


def test_a_second_signal_cuts_the_grace_short():
    command = [*LISTENING, COMMAND, "run", "sh", "-c", "trap '' TERM; echo; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        try:
            launcher.stdout.readline()
            wait_until(lambda: launcher.terminate() or launcher.poll())
        finally:
            launcher.kill()
    assert launcher.returncode == -signal.SIGTERM


def test_a_rank_that_is_stopped_at_sigterm_is_named_and_saves(start, tmp_path):
    (launcher,), pids = start("--ranks=2", "--out", tmp_path / "out")
    os.kill(pids[1], signal.SIGSTOP)
    launcher.terminate()
    assert launcher.wait(PATIENCE_S) == PREEMPTED
    assert f"rank 1 (process {pids[1]}) is stopped" in launcher.stderr.read()


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_exits_before_joining_is_named(absent):
    script = f'[ $RANK = {absent} ] || exec "$@"'
    done = run(COMMAND, "run", "--ranks=2", "sh", "-c", script, "sh", *TRAIN, status=1, timeout=PATIENCE_S)
    assert f"rank {absent} has exited, and rank {1 - absent} waits for it to join" in done.stderr


def test_run_honours_master_port_and_a_job_within_picks_another():
    script = 'printenv MASTER_PORT; "$0" run printenv MASTER_PORT'
    outer, inner = run(
        COMMAND, "run", "sh", "-c", script, COMMAND, env=os.environ | {"MASTER_PORT": "7"}
    ).stdout.split()
    assert outer == "7" != inner
