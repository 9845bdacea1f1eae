"""A step of TRL's GRPO and a sync of all weights at stage 3, beside DeepSpeed."""

from __future__ import annotations

import argparse
import sys

from measure import COMMAND, HAS_BF16, ROOT, events_of, verdict
from record import note

WARM_UP_STEPS, TIMED_STEPS = 2, 4
OVERHEAD_TARGET, SYNC_TARGET = 1 / 3, 5
ALONE, OURS, THEIRS = "The model alone", "Zerocast", "DeepSpeed"


def grpo(_: argparse.Namespace) -> list[str]:
    """Overhead is a step less generation, forward and backward alone. Starting takes long, so each has one job."""
    script = ["--", sys.executable, str(ROOT / "bench" / "grpo_rank.py"), *["--bf16"] * HAS_BF16]
    commands = {
        ALONE: [COMMAND, "run", "--ranks=2", *script, "--alone"],
        OURS: [COMMAND, "run", "--ranks=2", "--replace-deepspeed", *script],
        THEIRS: [COMMAND, "run", "--ranks=2", *script],
    }
    runs = {name: events_of(command, WARM_UP_STEPS + TIMED_STEPS)[0] for name, command in commands.items()}
    alone, us, them = (
        note("A step of GRPO on SmolLM2-135M", name, "ms", run["step_ms"][WARM_UP_STEPS:]) for name, run in runs.items()
    )
    our_sync, their_sync = (note("A sync of all weights", name, "ms", runs[name]["sync_ms"]) for name in (OURS, THEIRS))
    share, ratio, buckets = (us - alone) / (them - alone), their_sync / our_sync, runs[OURS]["peak_buckets"]
    return [
        f"GRPO, stage 3: {share:.3f} of the overhead of DeepSpeed; "
        + verdict(share <= OVERHEAD_TARGET, f"{OVERHEAD_TARGET:.3f}"),
        f"weight sync: {ratio:.2f} times as fast as DeepSpeed; {verdict(ratio >= SYNC_TARGET, str(SYNC_TARGET))}",
        f"weight sync: a peak of {buckets:.2f} buckets; {verdict(buckets <= 2, '2')}",
    ]
