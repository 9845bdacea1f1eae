"""How long a recovery takes, and what being ready for one costs."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import measure
from measure import COMMAND, ROOT, alternate, in_turn, ours, verdict
from record import note
from victims import Job

SCRIPT = str(ROOT / "bench" / "recovery_rank.py")
KILLS, MINUTE_S = 3, 60


def in_pytorch(ranks: int, *flags: str) -> list[str]:
    return [COMMAND, "run", f"--ranks={ranks}", "--", sys.executable, SCRIPT, *flags]


@contextlib.contextmanager
def running(command: list[str], flags: argparse.Namespace) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder, Job(Path(folder)) as job:
        words = [word.replace("FOLDER", folder) for word in command]
        launcher = job.launch(
            [*words, "--data", measure.text, "--steps=1000000", "--log-json", job.log], measure.environment()
        )
        try:
            job.run_for(3)
            yield job
        finally:
            launcher.terminate()  # torchrun's ranks would outlive a kill
            launcher.wait()


def speed(flags: argparse.Namespace) -> list[str]:
    """The kill comes in the middle of the step after a save, which is the best case for a restart."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4", "--max-restarts=1"]
    commands = {
        "the C trainer": ours("small", 4, 3, False, "train_micro_batch_size_per_gpu=1", "zerocast.recovery=shrink"),
        "PyTorch": in_pytorch(4, "--micro-batch=1", "--recovery=shrink"),
        "PyTorch, replace": in_pytorch(4, "--micro-batch=1", "--recovery=replace"),
        "torchrun": [*torchrun, SCRIPT, "--micro-batch=1", "--out=FOLDER/out"],
    }
    steps: dict[str, list[float]] = {name: [] for name in commands}

    def until_next_step(name: str) -> float:
        with running(commands[name], flags) as job:
            steps[name].append(job.events("step")[-1]["step_ms"] / 1000)
            time.sleep(steps[name][-1] / 2)
            job.hit(0)
            start = time.monotonic()
            job.run_for(1)
            return time.monotonic() - start

    title = "From a kill to the end of the next step"
    times = in_turn(title, "s", {name: lambda name=name: until_next_step(name) for name in commands}, flags.rounds)  # type: ignore[misc]
    results = [f"{title}: {', '.join(f'{name} {seconds:.2f} s' for name, seconds in times.items())}"]
    for name in ("the C trainer", "PyTorch"):
        more, share = times[name] - statistics.median(steps[name]), times[name] / times["torchrun"]
        results.append(
            f"{name}, with shrink: {more:.2f} s more than a step, and {share:.2f} of torchrun's restart; "
            + verdict(more <= 2 and share <= 0.2, "2 and 0.2")
        )
    return results


def cost(flags: argparse.Namespace) -> list[str]:
    results = []
    for name, commands in {
        "The C trainer": {mode: ours("small", 2, 3, False, f"zerocast.recovery={mode}") for mode in ("off", "shrink")},
        "PyTorch": {mode: in_pytorch(2, f"--recovery={mode}") for mode in ("off", "shrink")},
    }.items():
        times = alternate(f"{name}: a step of small, by zerocast.recovery", commands, flags)
        more = 100 * (times["shrink"] / times["off"] - 1)
        results.append(f"{name}: recovery adds {more:.1f}% to {times['off']:.0f} ms; {verdict(more <= 5, '5')}")
    return results


def useful(flags: argparse.Namespace) -> list[str]:
    """Under PyTorch with replace, where a new process must first import and build everything."""
    with running(in_pytorch(2, "--recovery=replace"), flags) as job:
        first, start = job.steps(), time.monotonic()
        for kill in range(KILLS):
            time.sleep(start + (kill + 0.5) * MINUTE_S - time.monotonic())
            job.hit(kill % 2)
        time.sleep(start + KILLS * MINUTE_S - time.monotonic())
        job.run_for(1)
        step_s = statistics.median(event["step_ms"] for event in job.events("step")) / 1000
        share = 100 * (job.steps() - first) * step_s / (time.monotonic() - start)
    note("Useful time with a kill each minute", "PyTorch, replace", "%", [share])
    return [f"With a kill each minute, {share:.1f}% of the time is useful; {verdict(share > 90, '90')}"]
