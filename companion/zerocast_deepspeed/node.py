"""Runs one node's share of a job under `zerocast run`.

Over ssh, the first line of standard input is the `Share`, so that no shell reads it and no command line shows its
secrets. Each later line is a signal to pass on. When the input ends, so does the job.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from .commands import Refused, refusals, refuse_real_deepspeed, zerocast

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Seconds that ranks get to end by themselves and say why, and then to obey SIGTERM, as under `zerocast run`.
GRACE_S = 2.0
POLL_S = 0.05
PR_SET_PDEATHSIG = 1


@dataclass
class Share:
    run_flags: list[str]
    rank_options: dict[str, Any]
    program: list[str]
    folder: str
    # In order: a name, a value, and whether $NAME in that stands for the node's own variable.
    variables: list[tuple[str, str, bool]] = field(default_factory=list)

    def enter(self) -> list[str]:
        """Takes on the job's folder and variables, and returns the command that starts the ranks."""
        try:
            os.chdir(self.folder)
        except OSError as error:
            raise Refused(f"cannot enter {self.folder}: {error.strerror}; every node needs that folder") from None
        for name, value, expands in self.variables:
            os.environ[name] = _expand(value) if expands else value
        rank = [sys.executable, "-I", "-S", str(Path(__file__).with_name("rank.py")), json.dumps(self.rank_options)]
        return zerocast("run", *self.run_flags, "--", *rank, *self.program)


def _expand(value: str) -> str:
    return re.sub(r"\$([A-Za-z_]\w*)|\$\{(\w+)\}", lambda found: os.environ.get(found[1] or found[2], ""), value)


def run_here(share: Share) -> NoReturn:
    command = share.enter()
    os.execv(command[0], command)


def _end(job: subprocess.Popen[bytes]) -> None:
    for step in (job.terminate, job.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(GRACE_S)
        step()
    job.wait()


def _supervise(command: list[str], pending: bytes) -> int:
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        for number in PASSED_ON:  # one that the launcher passes on must not be ignored here
            signal.signal(number, signal.SIG_DFL)

    job = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=prepare)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: job.send_signal(number))
    while job.poll() is None:
        *lines, pending = pending.split(b"\n")
        for line in lines:
            job.send_signal(signal.Signals[line.decode()])
        if select.select([0], [], [], POLL_S)[0]:
            if not (more := os.read(0, 4096)):
                _end(job)
            pending += more
    if job.returncode:
        # What the ranks have started would keep its GPU, and hold the connection open.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(job.pid, signal.SIGKILL)
    return job.returncode if job.returncode >= 0 else 128 - job.returncode


def main() -> None:
    with refusals("deepspeed"):
        received = b""
        while b"\n" not in received:
            if not (more := os.read(0, 1 << 16)):
                raise Refused("the job did not arrive; ssh must pass its input on, and no login script may read that")
            received += more
        line, _, pending = received.partition(b"\n")
        refuse_real_deepspeed()
        sys.exit(_supervise(Share(**json.loads(line)).enter(), pending))


if __name__ == "__main__":
    main()
