"""Runs one job, and reads its step times and its ranks' memory."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMAND = str(ROOT / "build" / "zerocast")
DATA = str(ROOT / "LICENSE")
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


def start(command: list[str], steps: int, log: str) -> subprocess.Popen[bytes]:
    # A machine's own BLAS settings would slow the peer down.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS_", "OMP_"))}
    environment |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT / "python")}
    environment["PATH"] += f":{Path(sys.executable).parent}"  # DeepSpeed looks for ninja
    whole = [*command, "--data", DATA, "--steps", str(steps), "--log-json", log]
    return subprocess.Popen(whole, env=environment, stdout=subprocess.DEVNULL)


def finish(job: subprocess.Popen[bytes]) -> None:
    if job.wait():
        sys.exit(f"this run failed: {job.args!r}")


def step_ms(command: list[str], steps: int) -> float:
    """The median step, after the warm-up."""
    with tempfile.NamedTemporaryFile("r") as log:
        finish(start(command, WARM_UP_STEPS + steps, log.name))
        times = [event["step_ms"] for event in map(json.loads, log) if event["event"] == "step"]
    return float(statistics.median(times[WARM_UP_STEPS:]))


def children_pss_mib(parent: int) -> float:
    """The largest proportional set size among a launcher's ranks; 0 unless all of them could be read."""
    try:
        children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in children]
        return max(int(rollup.split("\nPss:")[1].split()[0]) / 1024 for rollup in rollups)
    except (OSError, IndexError, ValueError):
        return 0


def peak_mib(command: list[str], steps: int = WARM_UP_STEPS, also: Callable[[], object] = lambda: None) -> float:
    """Sampled in a run of its own, since reading a process's pages slows it down."""
    peak = 0.0
    with tempfile.NamedTemporaryFile("r") as log:
        job = start(command, steps, log.name)
        while job.poll() is None:
            peak = max(peak, children_pss_mib(job.pid))
            also()
            time.sleep(SAMPLE_PERIOD_S)
        finish(job)
    return peak


def verdict(met: bool, target: str) -> str:
    return f"{'meets' if met else 'MISSES'} {target}"


def alternate(commands: dict[str, list[str]], flags: argparse.Namespace) -> dict[str, float]:
    """Prints and returns each command's median over the rounds."""
    rounds = [{name: step_ms(command, flags.steps) for name, command in commands.items()} for _ in range(flags.rounds)]
    medians = {}
    for name in commands:
        times = [one_round[name] for one_round in rounds]
        medians[name] = statistics.median(times)
        print(f"  {name:<32}{medians[name]:7.0f} ms  ({min(times):.0f}-{max(times):.0f})", flush=True)
    return medians
