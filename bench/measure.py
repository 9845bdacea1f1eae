"""Runs one job, and reads its step times and its ranks' memory."""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from record import note

ROOT = Path(__file__).resolve().parent.parent
COMMAND = str(ROOT / "build" / "zerocast")
PROGRAMS = ROOT / "build" / "bench"
text = str(ROOT / "LICENSE")  # what every run trains on; --text replaces it
CPU = Path("/proc/cpuinfo").read_text()
HAS_BF16 = "avx512_bf16" in CPU
WARM_UP_STEPS = 3
SAMPLE_PERIOD_S = 0.05


def ours(model: str, ranks: int, stage: int, bf16: bool, *settings: str) -> list[str]:
    sets = [f"zero_optimization.stage={stage}", f"bf16.enabled={bf16}", *settings]
    return [
        COMMAND,
        "train",
        "--device=cpu",
        "--model",
        model,
        "--ranks",
        str(ranks),
        *(f"--set={item}" for item in sets),
    ]


def in_pytorch(engine: str, model: str, ranks: int, bf16: bool, *flags: str) -> list[str]:
    script = [sys.executable, str(ROOT / "bench" / "torch_rank.py"), "--engine", engine, "--model", model]
    return [COMMAND, "run", "--ranks", str(ranks), "--", *script, *["--bf16"] * bf16, *flags]


def environment() -> dict[str, str]:
    # A machine's own BLAS settings would slow the peer down.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS_", "OMP_"))}
    variables |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT / "python")}
    variables["PATH"] += f":{Path(sys.executable).parent}"  # DeepSpeed looks for ninja
    return variables


def start(command: list[str], steps: int, log: str) -> subprocess.Popen[bytes]:
    whole = [*command, "--data", text, "--steps", str(steps), "--log-json", log]
    return subprocess.Popen(whole, env=environment(), stdout=subprocess.DEVNULL)


def finish(job: subprocess.Popen[bytes]) -> None:
    if job.wait():
        raise subprocess.CalledProcessError(job.returncode, job.args)


def events_of(command: list[str], steps: int) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile("r") as log:
        finish(start(command, steps, log.name))
        return [*map(json.loads, log)]


def step_ms(command: list[str], steps: int) -> float:
    """The median step, after the warm-up."""
    times = [event["step_ms"] for event in events_of(command, WARM_UP_STEPS + steps) if event["event"] == "step"]
    return float(statistics.median(times[WARM_UP_STEPS:]))


def children_pss_mib(parent: int) -> float:
    """The largest proportional set size among a launcher's ranks; 0 unless all of them could be read."""
    try:
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in children]
        return max(int(rollup.split("\nPss:")[1].split()[0]) / 1024 for rollup in rollups)
    except (OSError, IndexError, ValueError):
        return 0


def peak_mib(command: list[str], also: Callable[[], object] = lambda: None, until_exit: bool = False) -> float:
    """Sampled in a run of its own, since reading a process's pages slows it down.

    It ends with the last step, because the pages that ranks share all count for the one that is the last to leave.
    """
    peak = 0.0
    with tempfile.NamedTemporaryFile("r") as log:
        job = start(command, WARM_UP_STEPS, log.name)
        while job.poll() is None:
            size = children_pss_mib(job.pid)
            if until_exit or Path(log.name).read_text().count('"step_ms"') < WARM_UP_STEPS:
                peak = max(peak, size)
            also()
            time.sleep(SAMPLE_PERIOD_S)
        finish(job)
    return peak


def verdict(met: bool, target: str) -> str:
    return f"{'meets' if met else 'MISSES'} {target}"


def in_turn(title: str, unit: str, measures: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each one's median over the rounds."""
    taken = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {name: note(title, name, unit, [one_round[name] for one_round in taken]) for name in measures}


def alternate(title: str, commands: dict[str, list[str]], flags: argparse.Namespace) -> dict[str, float]:
    measures: dict[str, Callable[[], float]] = {
        name: functools.partial(step_ms, command, flags.steps) for name, command in commands.items()
    }
    return in_turn(title, "ms", measures, flags.rounds)


def peaks_of(title: str, commands: dict[str, list[str]]) -> dict[str, float]:
    return {name: note(title, name, "MiB", [peak_mib(command)]) for name, command in commands.items()}


def lines_of(*command: object, cwd: str | None = None) -> list[list[str]]:
    """The words that it prints."""
    printed = subprocess.check_output([*map(str, command)], text=True, cwd=cwd, env=environment())
    return [line.split() for line in printed.splitlines()]
