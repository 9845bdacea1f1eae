"""Times Zerocast beside its peers, alternating them, and checks the targets. Exits with 1 if one is missed."""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Callable
from importlib.metadata import version

import cluster
import disk
import schedules
import supervision
from measure import COMMAND, CPU, DATA, HAS_BF16, ROOT, alternate, in_pytorch, ours, peak_mib, verdict

# How many times as fast as DDP, in bf16 and in fp32.
SPEED_TARGETS = {"wide": (2.0, 1.25), "small": (1.3, 1.1)}
MEMORY_TARGETS_MIB = {2: 1000, 3: 900}
STAGE_3_SAVING_MIB = 100
NO_SHORTCUTS = "zerocast.shortcuts=false"


def speed(flags: argparse.Namespace) -> list[str]:
    results = []
    for model, targets in SPEED_TARGETS.items():
        print(f"{model}, 2 ranks, {'bf16' if HAS_BF16 else 'fp32'}: a step", flush=True)
        commands = {"PyTorch DDP": in_pytorch("ddp", model, 2, HAS_BF16)}
        commands |= {f"stage {stage}": ours(model, 2, stage, HAS_BF16) for stage in (2, 3)}
        commands["stage 3, shortcuts off"] = ours(model, 2, 3, HAS_BF16, NO_SHORTCUTS)
        medians, target = alternate(commands, flags), targets[not HAS_BF16]
        for name in ("stage 2", "stage 3"):
            ratio = medians["PyTorch DDP"] / medians[name]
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


def pytorch(flags: argparse.Namespace) -> list[str]:
    """One PyTorch model on every engine. Overhead is a step less forward and backward alone."""

    def commands(model: str, *engines: str) -> dict[str, list[str]]:
        parts = {name: name.split() for name in engines}
        return {
            name: in_pytorch(engine, model, 2, HAS_BF16, *(f"--stage={n}" for n in stage))
            for name, (engine, *stage) in parts.items()
        }

    results, stages = [], ("zerocast 2", "zerocast 3")
    print("wide in PyTorch, 2 ranks: a step", flush=True)
    wide = commands("wide", "alone", *stages, "ddp", "fsdp2", "deepspeed 2", "deepspeed 3")
    times = alternate(wide, flags)
    for name in stages:
        for peer, target in {name.replace("zerocast", "deepspeed"): 1 / 5, "fsdp2": 1 / 3, "ddp": 2 / 3}.items():
            share = (times[name] - times["alone"]) / (times[peer] - times["alone"])
            results.append(
                f"wide, {name}: {share:.2f} of the overhead of {peer}; {verdict(share <= target, f'{target:.2f}')}"
            )
    print("small in PyTorch, 2 ranks: a step", flush=True)
    times = alternate(commands("small", *stages, "ddp"), flags)
    for name in stages:
        ratio = times["ddp"] / times[name]
        results.append(f"small, {name}: {ratio:.2f} times as fast as ddp; {verdict(ratio >= 1, '1')}")
    peaks = {name: peak_mib(command) for name, command in wide.items()}
    share = peaks["zerocast 3"] / peaks["deepspeed 3"]
    results.append(f"wide, peak MiB a rank: {', '.join(f'{name} {peak:.0f}' for name, peak in peaks.items())}")
    results.append(f"wide, zerocast 3: {share:.2f} of the memory of deepspeed 3; {verdict(share <= 0.65, '0.65')}")
    return results


def trainer(flags: argparse.Namespace) -> list[str]:
    print("SmolLM2-135M under Transformers' Trainer, 2 ranks: a step", flush=True)
    script = ["--", sys.executable, str(ROOT / "bench" / "trainer_rank.py"), *["--bf16"] * HAS_BF16]
    commands = {
        f"{name} {stage}": [COMMAND, "run", "--ranks=2", *more, *script, f"--stage={stage}"]
        for stage in (2, 3)
        for name, more in (("zerocast", ["--replace-deepspeed"]), ("deepspeed", []))
    }
    times, peaks = alternate(commands, flags), {name: peak_mib(command) for name, command in commands.items()}
    results = []
    for stage in (2, 3):
        us, them = f"zerocast {stage}", f"deepspeed {stage}"
        ratio, share = times[them] / times[us], peaks[us] / peaks[them]
        results.append(
            f"Trainer, stage {stage}: {ratio:.2f} times as fast as DeepSpeed, in {share:.2f} of its memory "
            f"({peaks[us]:.0f} and {peaks[them]:.0f} MiB); {verdict(ratio > 1 > share, 'faster and smaller')}"
        )
    return results


PARTS: dict[str, Callable[[argparse.Namespace], list[str]]] = {
    "speed": speed,
    "memory": memory,
    "pytorch": pytorch,
    "trainer": trainer,
    "large": disk.large,
    "swapper": disk.swapper,
    "offload": disk.offload,
    "checkpoint": disk.checkpoint,
    "idle": schedules.idle,
    "pipeline": schedules.speed,
    "pipeline-memory": schedules.memory,
    "failures": supervision.failures,
    "monitors": supervision.monitors,
    "crowd": supervision.crowd,
    "link": cluster.link,
    "lossy": cluster.lossy,
    "nodes": cluster.overhead,
    "simulated": cluster.simulated,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="run only this part")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each engine")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a run")
    parser.add_argument("--folder", default=ROOT / "build", help="on the drive to use, with 50 GB free")
    parser.add_argument("--text", default=DATA, help="to learn from, where the loss is compared")
    flags = parser.parse_args()
    name = next((line.split(": ")[1] for line in CPU.splitlines() if line.startswith("model name")), "unnamed CPU")
    print(f"{name}, {'with' if HAS_BF16 else 'without'} bf16 instructions; PyTorch {version('torch')}")
    print(f"DeepSpeed {version('deepspeed')}")
    results = [line for part, run in PARTS.items() if flags.part in (None, part) for line in run(flags)]
    print("\n" + "\n".join(results))
    sys.exit(any("MISSES" in line for line in results))


if __name__ == "__main__":
    main()
