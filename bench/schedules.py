"""The benchmarks of pipelines."""

from __future__ import annotations

import argparse
import json
import subprocess

from measure import COMMAND, HAS_BF16, PROGRAMS, alternate, in_pytorch, ours, peak_mib, verdict

# Idle over useful time, for 4 stages, 8 micro-batches and 2 chunks.
THEORY = {"gpipe": 3 / 8, "1f1b": 3 / 8, "interleaved": 3 / 16, "zero-bubble": 3 / 24}
TWO_STAGES = ["pipeline.stages=2", "gradient_accumulation_steps=4", "train_micro_batch_size_per_gpu=1"]


def idle(_: argparse.Namespace) -> list[str]:
    results = []
    for schedule, theory in THEORY.items():
        share = float(subprocess.check_output([COMMAND, "run", "--ranks=4", str(PROGRAMS / "pipeline-idle"), schedule]))
        results.append(
            f"{schedule}, sleeping layers: idle {100 * share:.1f}%, in theory {100 * theory:.1f}%; "
            + verdict(abs(share - theory) <= 0.04, "4 points")
        )
    return results


def speed(flags: argparse.Namespace) -> list[str]:
    schedules = ("1f1b", "zero-bubble")
    commands = {name: ours("small", 2, 1, HAS_BF16, *TWO_STAGES, f"pipeline.schedule={name}") for name in schedules}
    for engine in ("zerocast-pipeline", "torch-pipeline"):
        commands |= {
            f"{engine} {name}": in_pytorch(engine, "small", 2, HAS_BF16, f"--schedule={name}") for name in schedules
        }
    times = alternate("A step of small on 2 stages, with 4 micro-batches", commands, flags)
    ratio = times["1f1b"] / times["zero-bubble"]
    results = [f"C trainer: zero-bubble is {ratio:.2f} times as fast as 1F1B; {verdict(ratio > 1, 'over 1')}"]
    for name in schedules:
        ratio = times[f"torch-pipeline {name}"] / times[f"zerocast-pipeline {name}"]
        results.append(
            f"PyTorch, {name}: {ratio:.2f} times as fast as torch.distributed.pipelining; {verdict(ratio >= 1, '1')}"
        )
    return results


def memory(_: argparse.Namespace) -> list[str]:
    planned, peaks = [], []
    for stage in (1, 2, 3):
        command = ours("wide", 4, stage, True, *TWO_STAGES, "zerocast.shortcuts=false")
        report = json.loads(subprocess.check_output([COMMAND, "plan", "--json", *command[3:]]))["memory"]
        planned.append((report["total"]["device"] + report["activations"]) / 2**20)
        peaks.append(peak_mib(command))
    agrees = all(
        planned[i] > planned[i + 1] and abs((peaks[i] - peaks[i + 1]) / (planned[i] - planned[i + 1]) - 1) <= 0.2
        for i in (0, 1)
    )
    measured, foreseen = (", ".join(f"{size:.0f}" for size in sizes) for sizes in (peaks, planned))
    outcome = verdict(agrees, "each fall within a fifth")
    return [f"wide, 2 x 2 ranks, bf16, stages 1-3: {measured} MiB, planned {foreseen}; {outcome}"]
