"""A step split over two ranks along each axis of the mesh, beside DeepSpeed."""

from __future__ import annotations

import argparse
import functools
import sys

from measure import COMMAND, HAS_BF16, ROOT, alternate, verdict

OVERHEAD_TARGET = 1 / 3
ALONE, OURS, THEIRS = "Forward and backward alone", "Zerocast", "DeepSpeed"


def command(axis: str, name: str) -> list[str]:
    script = [sys.executable, str(ROOT / "bench" / "parallel_rank.py"), f"--axis={axis}", *["--bf16"] * HAS_BF16]
    replaced, alone = ["--replace-deepspeed"] * (name == OURS), ["--alone"] * (name == ALONE)
    return [COMMAND, "run", "--ranks=2", *replaced, "--", *script, *alone]


def overhead(axis: str, flags: argparse.Namespace) -> list[str]:
    """Overhead is a step less forward and backward alone, of a model that computes as much as one rank does."""
    commands = {name: command(axis, name) for name in (ALONE, OURS, THEIRS)}
    times = alternate(f"A step with {axis} parallelism", commands, flags)
    share = (times[OURS] - times[ALONE]) / (times[THEIRS] - times[ALONE])
    return [
        f"{axis} parallelism: {share:.3f} of the overhead of DeepSpeed; "
        + verdict(share <= OVERHEAD_TARGET, f"{OVERHEAD_TARGET:.3f}")
    ]


tensor, sequence, expert = (functools.partial(overhead, axis) for axis in ("tensor", "sequence", "expert"))
