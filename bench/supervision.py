"""How soon a failure is named, and what monitors cost."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import measure
from measure import COMMAND, ours, verdict

VICTIMS, MONITORS = (0, 2), 10


class Job:
    def __init__(self, command: list[str], folder: Path) -> None:
        self.folder, self.log = folder, folder / "log"
        whole = [*command, "--data", measure.text, "--steps=1000000", "--log-json", str(self.log)]
        self.launcher = subprocess.Popen(
            whole, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=folder
        )

    def events(self, kind: str) -> list[dict[str, Any]]:
        lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.launcher.poll() is not None:
                raise RuntimeError(self.launcher.communicate()[1])
            time.sleep(0.002)

    def await_steps(self, count: int) -> None:
        goal = len(self.events("step")) + count
        self.wait_until(lambda: time.sleep(0.02) or len(self.events("step")) >= goal)  # type: ignore[func-returns-value]


@contextlib.contextmanager
def running(command: list[str], flags: argparse.Namespace) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        job = Job(command, Path(folder))
        try:
            job.await_steps(2)
            yield job
        finally:
            with job.launcher:
                job.launcher.kill()


def in_backward(job: Job, _: int) -> None:
    time.sleep(0.6 * job.events("step")[-1]["step_ms"] / 1000)


def in_a_write(job: Job, pid: int) -> None:
    """Until the rank has begun to write tensors, for a save or a swap."""

    def written() -> int:
        return int(Path(f"/proc/{pid}/io").read_text().split("\nwrite_bytes:")[1].split()[0])

    job.await_steps(1)
    before = written()
    job.wait_until(lambda: written() > before + (1 << 20))


ONE_SAMPLE = "train_micro_batch_size_per_gpu=1"
ON_DISK = "zero_optimization.offload_optimizer={device: 'nvme', nvme_path: '.'}"
MOMENTS = {
    "in backward": (ours("small", 4, 3, False, ONE_SAMPLE, "zerocast.shortcuts=false"), in_backward),
    "in a save": ([*ours("small", 4, 3, False, ONE_SAMPLE), "--out=out", "--save-every=1"], in_a_write),
    "in a swap": (ours("small", 4, 3, False, ONE_SAMPLE, ON_DISK), in_a_write),
    "in a pipeline": (
        ours("small", 4, 2, False, ONE_SAMPLE, "pipeline.stages=2", "gradient_accumulation_steps=4"),
        in_backward,
    ),
}


def strike(
    job: Job, await_moment: Callable[[Job, int], None], victim: int, how: int
) -> tuple[list[tuple[float, str]], float]:
    """The lines that name the victim, each with its time, and when the job ended."""
    pid = job.events("start")[0]["pids"][victim]
    await_moment(job, pid)
    os.kill(pid, how)
    start = time.monotonic()
    lines = [
        (time.monotonic() - start, line) for line in job.launcher.stderr or () if f"rank {victim} (process" in line
    ]
    return lines, time.monotonic() - start


def failures(flags: argparse.Namespace) -> list[str]:
    results = []
    for moment, (command, await_moment) in MOMENTS.items():
        for victim in VICTIMS:
            with running(command, flags) as job:
                named = [
                    at for at, line in strike(job, await_moment, victim, signal.SIGKILL)[0] if "without leaving" in line
                ]
            with running(command, flags) as job:
                lines, ended = strike(job, await_moment, victim, signal.SIGSTOP)
            met = len(named) == 3 and named[-1] <= 1 and lines[0][0] <= 2 and 9.5 <= ended <= 11
            results.append(
                f"rank {victim} {moment}: killed, all name it in {max(named):.2f} s; stopped, it is flagged in "
                f"{lines[0][0]:.2f} s and the job ends in {ended:.1f} s; {verdict(met, '1, 2 and 10')}"
            )
    return results


def crowd(flags: argparse.Namespace) -> list[str]:
    with running(ours("tiny", 8, 3, False, "zerocast.shortcuts=false"), flags) as job:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.launcher.wait(600)
        steps, lives = len(job.events("step")), job.launcher.poll() is None
        job.launcher.kill()
        warnings = job.launcher.communicate()[1].count("warning")
    return [f"8 ranks for ten minutes: {steps} steps, {warnings} warnings; {verdict(lives, 'no verdict')}"]


def _cpu_seconds(pids: list[int]) -> tuple[float, float]:
    """Of the threads that serve monitors or carry messages, and of all."""
    serving = total = 0.0
    for task in (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()):
        seconds = int((task / "schedstat").read_text().split()[0]) / 1e9
        serving += seconds * (task / "comm").read_text().startswith(("zc-watch", "ZMQbg"))
        total += seconds
    return serving, total


def monitors(flags: argparse.Namespace) -> list[str]:
    """A step's own time drifts by more than 1%, so this counts the threads in which monitors cost anything."""

    def share() -> float:
        before = _cpu_seconds(start["pids"])
        time.sleep(10)
        after = _cpu_seconds(start["pids"])
        sizes.append(int(Path(f"/proc/{start['pids'][0]}/statm").read_text().split()[1]) / 256)
        return (after[0] - before[0]) / (after[1] - before[1])

    sizes: list[float] = []
    with running(ours("small", 2, 3, False), flags) as job:
        start = job.events("start")[0]
        alone = share()
        tops = [
            subprocess.Popen([COMMAND, "top", start["monitor"], "--json"], stdout=subprocess.DEVNULL)
            for _ in range(MONITORS)
        ]
        time.sleep(1)
        tops[0].send_signal(signal.SIGSTOP)
        added = statistics.mean(share() for _ in range(15)) - alone
        for top in tops:
            top.kill()
            top.wait()
    met = added < 0.01 and sizes[-1] - sizes[-4] < 0.25
    growth = ", ".join(f"{size:.1f}" for size in sizes[::3])
    return [f"ten monitors add {100 * added:.2f}% of CPU time; rank 0 has {growth} MiB; {verdict(met, '1%, and flat')}"]
