"""A job in the background whose ranks are killed, frozen and added, for the tests and the benchmark of recovery."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

PATIENCE_S = 120
Event = dict[str, Any]


def ranks_of(launcher: subprocess.Popen[bytes]) -> list[int]:
    """The processes that it has started as ranks, also those that have yet to join."""
    found = []
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                found += [int(child)] * (b"\0LOCAL_RANK=" in Path(f"/proc/{child}/environ").read_bytes())
    return found


def hit(pid: int, how: signal.Signals = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, how)


class Job(contextlib.AbstractContextManager["Job"]):
    """Its ranks write events to `log`, as `zerocast train --log-json` does."""

    def __init__(self, folder: Path) -> None:
        self.log, self.output_file = folder / "log.json", folder / "output"
        self.launchers: list[subprocess.Popen[bytes]] = []
        self.log.unlink(missing_ok=True)
        self.output_file.write_text("")

    def __exit__(self, *_: object) -> None:
        for launcher in self.launchers:
            launcher.kill()
            launcher.wait()

    def launch(self, command: Sequence[object], environment: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        with self.output_file.open("ab") as output:
            words = [*map(str, command)]
            self.launchers.append(subprocess.Popen(words, stdout=output, stderr=output, env=environment))
        return self.launchers[-1]

    def output(self) -> str:
        return self.output_file.read_text(errors="replace")

    def events(self, *kinds: str) -> list[Event]:
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] in kinds]

    def members(self) -> Event:
        """The last event that lists them."""
        return self.events("start", "recover")[-1]

    def steps(self) -> int:
        return max((event["step"] for event in self.events("step")), default=0)

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            is_over = time.monotonic() > deadline or all(launcher.poll() is not None for launcher in self.launchers)
            if condition():
                return
            if is_over:
                raise RuntimeError(f"the job never came so far:\n{self.output()}")
            time.sleep(0.005)

    def run_for(self, steps: int) -> None:
        goal = self.steps() + steps
        self.wait_until(lambda: self.steps() >= goal)

    def wait_for_size(self, ranks: int) -> None:
        self.wait_until(lambda: len(self.members()["pids"]) == ranks)

    def statuses(self) -> list[int]:
        """Of the launchers, once all have ended."""
        self.wait_until(lambda: all(launcher.poll() is not None for launcher in self.launchers))
        return [launcher.returncode for launcher in self.launchers]

    def hit(self, rank: int, how: signal.Signals = signal.SIGKILL) -> None:
        hit(self.members()["pids"][rank], how)

    def hash(self, statuses: Sequence[int] = (0,)) -> str:
        """Of the last weights. Each launcher must end with one of the statuses."""
        has_ended_well = set(self.statuses()) <= set(statuses)
        hashes = {event["weights_hash"] for event in self.events("end")}
        if not has_ended_well or len(hashes) != 1:
            raise RuntimeError(f"the job has ended with {self.statuses()} and the hashes {hashes}:\n{self.output()}")
        return str(hashes.pop())

    def repeated_steps(self) -> int:
        steps = [event["step"] for event in self.events("step")]
        return len(steps) - len(set(steps))
