"""A step's time and memory on one node, beside the peers and the floor."""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import sys
from collections.abc import Callable

from measure import (
    COMMAND,
    HAS_BF16,
    PROGRAMS,
    ROOT,
    WARM_UP_STEPS,
    alternate,
    events_of,
    in_pytorch,
    in_turn,
    lines_of,
    ours,
    peak_mib,
    peaks_of,
    step_ms,
    verdict,
)
from record import note

PRECISION = "bf16" if HAS_BF16 else "fp32"
# How many times as fast as DDP, in bf16 and in fp32.
SPEED_TARGETS = {"wide": (2.5, 1.4), "small": (1.5, 1.25)}
FLOOR_TARGETS = {"wide": 1.15, "small": 1.03}
TRAINER_TARGET = 2
# As shares of DeepSpeed's: the overhead at stages 2 and 3, and the peak memory at stage 3.
OVERHEAD_TARGETS = (0.12, 0.20)
PEAK_TARGET = 0.65 if HAS_BF16 else 0.58
DEEP_TARGET = 0.10  # of FSDP2's overhead
WAITING_TARGET = 0.05  # of a step
PARAMETERS = {"wide": 85_301_760, "small": 10_844_160}
MEMORY_TARGETS_MIB = {2: 1000, 3: 900}
STAGE_3_SAVING_MIB = 100
NO_SHORTCUTS = "zerocast.shortcuts=false"
ALONE, LOOP = "Forward and backward alone", "The bare loop"
ENGINES = {ALONE: ["alone"], "DDP": ["ddp"], "FSDP2": ["fsdp2"]} | {
    f"{name}, stage {stage}": [name.lower(), f"--stage={stage}"]
    for name in ("Zerocast", "DeepSpeed")
    for stage in (2, 3)
}
OURS, THEIRS = ([name for name in ENGINES if name.startswith(start)] for start in ("Zerocast", "DeepSpeed"))


def under_pytorch(model: str, *names: str) -> dict[str, list[str]]:
    return {name: in_pytorch(ENGINES[name][0], model, 2, HAS_BF16, *ENGINES[name][1:]) for name in names}


def speed(flags: argparse.Namespace) -> list[str]:
    results = []
    for model, targets in SPEED_TARGETS.items():
        commands = under_pytorch(model, "DDP") | {f"stage {stage}": ours(model, 2, stage, HAS_BF16) for stage in (2, 3)}
        commands["stage 3, shortcuts off"] = ours(model, 2, 3, HAS_BF16, NO_SHORTCUTS)
        medians, target = alternate(f"A step of {model} in the C trainer", commands, flags), targets[not HAS_BF16]
        for name in ("stage 2", "stage 3"):
            ratio = medians["DDP"] / medians[name]
            results.append(
                f"{model}, {name}: {ratio:.2f} times as fast as DDP; {verdict(ratio >= target, str(target))}"
            )
    return results


def memory(_: argparse.Namespace) -> list[str]:
    results = [f"wide, 2 ranks, fp32, DDP: {peak_mib(in_pytorch('ddp', 'wide', 2, False)):.0f} MiB a rank"]
    for stage, target in MEMORY_TARGETS_MIB.items():
        peak = peak_mib(ours("wide", 2, stage, True))
        results.append(
            f"wide, 2 ranks, bf16, stage {stage}: {peak:.0f} MiB; {verdict(0 < peak <= target, str(target))}"
        )
    peaks = [peak_mib(ours("wide", 4, stage, True, NO_SHORTCUTS)) for stage in range(4)]
    falls = all(a > b for a, b in itertools.pairwise(peaks)) and peaks[2] - peaks[3] >= STAGE_3_SAVING_MIB
    results.append(
        f"wide, 4 ranks, bf16, shortcuts off, stages 0-3: {', '.join(f'{peak:.0f}' for peak in peaks)} MiB; "
        + verdict(falls, f"a fall at each stage, and of {STAGE_3_SAVING_MIB} at the last")
    )
    return results


def _bare_loop_ms(model: str) -> float:
    return statistics.median(
        sum(map(float, line)) for line in lines_of(PROGRAMS / "floor", PARAMETERS[model], PRECISION)
    )


def pytorch(flags: argparse.Namespace) -> list[str]:
    """Overhead is a step less forward and backward alone. The floor is those two and the bare loop."""
    results, times = [], {}
    for model, peers in {"wide": ["DDP", "FSDP2", *THEIRS], "small": ["DDP"]}.items():
        measures: dict[str, Callable[[], float]] = {LOOP: functools.partial(_bare_loop_ms, model)}
        for name, command in under_pytorch(model, ALONE, *OURS, *peers).items():
            measures[name] = functools.partial(step_ms, command, flags.steps)
        times[model] = in_turn(f"A step of {model} under PyTorch", "ms", measures, flags.rounds)
        for name in OURS:
            ratio, target = times[model][name] / (times[model][ALONE] + times[model][LOOP]), FLOOR_TARGETS[model]
            results.append(f"{model}, {name}: {ratio:.3f} times the floor; {verdict(ratio <= target, str(target))}")
    wide = times["wide"]
    for name, deepspeed, most in zip(OURS, THEIRS, OVERHEAD_TARGETS, strict=True):
        for peer, target in {deepspeed: most, "FSDP2": 1 / 3, "DDP": 2 / 3}.items():
            share = (wide[name] - wide[ALONE]) / (wide[peer] - wide[ALONE])
            results.append(
                f"wide, {name}: {share:.3f} of the overhead of {peer}; {verdict(share <= target, f'{target:.3f}')}"
            )
    peaks = peaks_of("Peak memory of wide under PyTorch, a rank", under_pytorch("wide", *OURS, "DDP", "FSDP2", *THEIRS))
    share = peaks[OURS[1]] / peaks[THEIRS[1]]
    return [
        *results,
        f"wide, stage 3: {share:.2f} of DeepSpeed's memory; {verdict(share <= PEAK_TARGET, str(PEAK_TARGET))}",
    ]


def deep(flags: argparse.Namespace) -> list[str]:
    """Its layers have next to no arithmetic, so it shows what each costs the host."""
    commands = under_pytorch("deep", ALONE, OURS[1], "FSDP2")
    commands[OURS[1]].append("--no-reuse")
    alone, us, them = alternate("A step of deep under PyTorch", commands, flags).values()
    share = (us - alone) / (them - alone)
    return [f"deep, stage 3: {share:.3f} of the overhead of FSDP2; {verdict(share <= DEEP_TARGET, str(DEEP_TARGET))}"]


def compiled(flags: argparse.Namespace) -> list[str]:
    """One job runs all variants in turn, since each job would compile again. `deep` shows any cost for a layer."""
    script = [sys.executable, str(ROOT / "bench" / "compiled_rank.py"), *["--bf16"] * HAS_BF16]
    events = events_of([COMMAND, "run", "--ranks=2", "--", *script], WARM_UP_STEPS + 4 * flags.rounds * flags.steps)
    steps, results = events[WARM_UP_STEPS:], []
    for name in steps[0]:
        note("A step of deep, eager and compiled", name, "ms", [step[name] for step in steps])
    for stage in (2, 3):
        eager, in_graphs = (
            statistics.median(step[f"Stage {stage}, {way}"] - step[f"Alone, {way}"] for step in steps)
            for way in ("eager", "compiled")
        )
        results.append(
            f"deep, stage {stage}: an overhead of {in_graphs:.1f} ms compiled, and {eager:.1f} ms eager; "
            + verdict(in_graphs <= 1.03 * eager, "no more, within 3% for noise")
        )
    return results


def prefetch(flags: argparse.Namespace) -> list[str]:
    """With layers that sleep for longer than a gather takes, no pass should wait for weights."""
    command = [COMMAND, "run", "--ranks=2", "--", sys.executable, str(ROOT / "bench" / "sleeping_rank.py")]
    runs = [events_of(command, WARM_UP_STEPS + flags.steps)[WARM_UP_STEPS:] for _ in range(flags.rounds)]
    names = {"step": "A step", "waiting": "Waiting for weights", "sleep": "A layer's sleep", "gather": "A gather"}
    step, waiting, sleep, gather = (
        note("Layers that sleep", name, "ms", [statistics.median(its[f"{key}_ms"] for its in run) for run in runs])
        for key, name in names.items()
    )
    return [
        f"sleeping layers: {waiting / step:.1%} of a step is spent waiting for weights; "
        + verdict(
            waiting < WAITING_TARGET * step and gather < sleep,
            f"{WAITING_TARGET:.0%}, with gathers shorter than a sleep",
        )
    ]


def start_up(flags: argparse.Namespace) -> list[str]:
    def seconds(command: list[str]) -> float:
        start, first = events_of(command, 1)
        return (start["start_ms"] + first["step_ms"]) / 1000

    measures: dict[str, Callable[[], float]] = {
        name: functools.partial(seconds, command)
        for name, command in under_pytorch("wide", OURS[1], "DDP", "FSDP2", THEIRS[1]).items()
    }
    times = in_turn("From importing the engine to the end of wide's first step", "s", measures, flags.rounds)
    return [f"start-up: {times[OURS[1]] / times[THEIRS[1]]:.2f} of DeepSpeed's"]


def settings(flags: argparse.Namespace) -> list[str]:
    """What `reproducible` costs, and whether DeepSpeed's default buckets cost anything."""
    tuned = "zero_optimization={reduce_bucket_size: 5e6, allgather_bucket_size: 5e6, prefetch_bucket_size: 5e6}"
    commands = {
        f"stage 3{words}": ours("wide", 2, 3, HAS_BF16, *more)
        for words, more in {
            "": [],
            ", reproducible": ["zerocast.reproducible=true"],
            ", buckets of 5e6": [tuned],
        }.items()
    }
    plain, exact, small = alternate("A step of wide in the C trainer, by setting", commands, flags).values()
    large_peak, _, small_peak = peaks_of("Peak memory of wide in the C trainer, by setting", commands).values()
    time, size = plain / small, large_peak / small_peak
    return [
        f"reproducible costs {exact / plain - 1:.1%}; {verdict(exact <= 1.1 * plain, '10%')}",
        f"buckets of 5e8 take {time:.2f} of the time and {size:.2f} of the memory of 5e6; "
        + verdict(max(time, size) <= 1.03, "1, within 3% for noise"),
    ]


def trainer(flags: argparse.Namespace) -> list[str]:
    script = ["--", sys.executable, str(ROOT / "bench" / "trainer_rank.py"), *["--bf16"] * HAS_BF16]
    commands = {
        name: [COMMAND, "run", "--ranks=2", *["--replace-deepspeed"] * (name in OURS), *script, ENGINES[name][1]]
        for name in OURS + THEIRS
    }
    times = alternate("A step of SmolLM2-135M under Transformers' Trainer", commands, flags)
    peaks, results = peaks_of("Peak memory under Transformers' Trainer, a rank", commands), []
    for us, them in zip(OURS, THEIRS, strict=True):
        ratio, share = times[them] / times[us], peaks[us] / peaks[them]
        results.append(
            f"Trainer, {us}: {ratio:.2f} times as fast as DeepSpeed, in {share:.2f} of its memory; "
            + verdict(ratio >= TRAINER_TARGET and share < 1, f"{TRAINER_TARGET} times, in less memory")
        )
    return results
