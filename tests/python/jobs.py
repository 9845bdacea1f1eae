"""Jobs that run in the background of a test."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, TEXT

# Far more than it takes, and far less than the deadlines that would end a hang.
PATIENCE_S = 30


def wait_until(condition, explain=lambda: "still not so"):
    deadline = time.monotonic() + PATIENCE_S
    while not (outcome := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return outcome


def is_gone(pid):
    try:
        return ") Z" in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def leftovers():
    sockets = Path("/proc/net/unix").read_text().split()
    # These are of PyTorch's OpenMP, in the tests' own forks or in any other program.
    files = (name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_"))
    return {*files, *(word for word in sockets if word.startswith(("@zc-", "@zerocast-")))}


class Jobs:
    def __init__(self, log):
        self.log, self.processes = log, []

    def events(self, kind):
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def __call__(self, *flags, prefix=(), environments=({},)):
        """Starts processes that train without end, and gives them with the pids of the ranks."""
        command = [
            *prefix,
            COMMAND,
            "train",
            "--device=cpu",
            "--data",
            TEXT,
            "--steps=1000000",
            "--log-json",
            self.log,
            *flags,
        ]
        for extra in environments:
            pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            self.processes.append(subprocess.Popen(command, env=os.environ | extra, **pipes))
        wait_until(lambda: self.events("step"))
        self.endpoint = self.events("start")[0]["monitor"]
        return self.processes, self.events("start")[0]["pids"]


@pytest.fixture
def held_port():
    """A socket that keeps a port of the loopback address free for a job."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder


@pytest.fixture
def start(tmp_path):
    before, jobs = leftovers(), Jobs(tmp_path / "log.json")
    yield jobs
    for process in jobs.processes:
        process.kill()
        process.communicate(timeout=PATIENCE_S)
    wait_until(lambda: leftovers() <= before, lambda: leftovers() - before)
