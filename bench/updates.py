"""Muon's update and what it saves in steps, and small state's speed and loss."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Callable

from measure import COMMAND, PROGRAMS, ROOT, events_of, in_turn, lines_of, ours, verdict
from record import note

SMALL_STATE = ["bf16.bf16_master_weights_and_grads=true", "zerocast.eight_bit_moments=true"]
AVERAGED_STEPS = 20


def _added_ms(engine: str, ranks: int, steps: int, model: str = "small") -> float:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    script = [sys.executable, "-Wignore", ROOT / "bench" / "muon_rank.py", f"--engine={engine}", f"--model={model}"]
    lines = lines_of("taskset", "-c", cores, COMMAND, "run", f"--ranks={ranks}", "--", *script, f"--steps={steps}")
    return next(float(words[-1]) for words in lines if words[-2:-1] == ["added"])


def muon(flags: argparse.Namespace) -> list[str]:
    """With a core for each rank."""
    cases = {
        "Zerocast, 1 rank": ("zerocast", 1),
        "Zerocast, 2 ranks": ("zerocast", 2),
        "DeepSpeed, 2 ranks": ("deepspeed", 2),
    }
    measures: dict[str, Callable[[], float]] = {
        name: functools.partial(_added_ms, *case, flags.steps) for name, case in cases.items()
    }
    one, two, theirs = in_turn("what Muon adds to a step of small's matrices", "ms", measures, flags.rounds).values()
    return [
        f"Muon's update on 2 ranks takes {two / one:.2f} of one rank's; {verdict(two <= 0.6 * one, '0.6')}",
        f"and {two / theirs:.2f} of DeepSpeed's; {verdict(two <= 0.5 * theirs, '0.5')}",
    ]


def small_state(flags: argparse.Namespace) -> list[str]:
    rounds = [dict(lines_of(PROGRAMS / "kernel-speed", "small")) for _ in range(flags.rounds)]
    wide, *narrow = (
        (
            name,
            note(
                "AdamW for a bf16 model", f"Zerocast, {name}", "G parameters/s", [float(r[name]) / 1e9 for r in rounds]
            ),
        )
        for name in rounds[0]
    )
    return [
        f"the update of {name} state is {rate / wide[1]:.2f} times as fast as fp32's; {verdict(rate >= wide[1], '1')}"
        for name, rate in narrow
    ]


def _losses(model: str, steps: int, *settings: str) -> list[float]:
    """After each step, the mean of the last few."""
    command = ours(model, 1, 2, True, *settings)
    losses = [event["loss"] for event in events_of(command, steps) if event["event"] == "step"]
    return [statistics.fmean(losses[max(0, end - AVERAGED_STEPS) : end]) for end in range(1, steps + 1)]


def small_state_loss(_: argparse.Namespace) -> list[str]:
    wide, narrow = (
        note("tiny's loss after 1,000 steps", f"Zerocast, {name}", "", _losses("tiny", 1000, *settings)[-1:])
        for name, settings in {"fp32 state": [], "small state": SMALL_STATE}.items()
    )
    return [f"small state's loss is {narrow / wide - 1:+.2%} from fp32's; {verdict(narrow <= 1.01 * wide, '1%')}"]


def muon_loss(_: argparse.Namespace) -> list[str]:
    """AdamW has its default rate in both."""
    goal, losses = (
        _losses("small", 300)[-1],
        _losses("small", 200, "optimizer.type=Muon", "optimizer.params.adam_lr=1e-3"),
    )
    for name, loss in {"AdamW, 300 steps": goal, "Muon, 200 steps": losses[-1]}.items():
        note("small's loss", f"Zerocast, {name}", "", [loss])
    steps = next((step for step, loss in enumerate(losses, 1) if loss <= goal), None)
    found = f"in {steps} steps" if steps else "in none of its 200"
    return [f"Muon reaches the loss of AdamW's 300 steps {found}; {verdict(bool(steps), 'fewer')}"]
