"""Times Zerocast beside its peers, alternating them, and checks the targets. Exits with 1 if one is missed."""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import cluster
import cluster_model_runs
import disk
import endurance
import long_context
import measure
import parallel
import plan_peaks
import post_training
import primitives
import qlora
import record
import recoveries
import schedules
import steps
import supervision
import updates
from measure import COMMAND, CPU, ROOT, lines_of, verdict

Part = Callable[[argparse.Namespace], list[str]]
USUAL: dict[str, Part] = {
    "pytorch": steps.pytorch,
    "deep": steps.deep,
    "prefetch": steps.prefetch,
    "speed": steps.speed,
    "memory": steps.memory,
    "settings": steps.settings,
    "start-up": steps.start_up,
    "collectives": primitives.collectives,
    "kernels": primitives.kernels,
    "swapper": disk.swapper,
    "checkpoint": disk.checkpoint,
}
PARTS: dict[str, Part] = USUAL | {
    "trainer": steps.trainer,
    "grpo": post_training.grpo,
    "compiled": steps.compiled,
    "tensor": parallel.tensor,
    "sequence": parallel.sequence,
    "expert": parallel.expert,
    "long-context": long_context.memory,
    "muon": updates.muon,
    "small-state": updates.small_state,
    "muon-loss": updates.muon_loss,
    "small-state-loss": updates.small_state_loss,
    "qlora": qlora.qlora,
    "plan": plan_peaks.peaks,
    "large": disk.large,
    "offload": disk.offload,
    "idle": schedules.idle,
    "pipeline": schedules.speed,
    "pipeline-memory": schedules.memory,
    "failures": supervision.failures,
    "recovery": recoveries.speed,
    "recovery-cost": recoveries.cost,
    "recovery-share": recoveries.useful,
    "monitors": supervision.monitors,
    "crowd": supervision.crowd,
    "link": cluster.link,
    "lossy": cluster.lossy,
    "nodes": cluster.overhead,
    "simulated": cluster.simulated,
    "cluster-model": cluster_model_runs.overheads,
    "growth": endurance.growth,
    "soak": endurance.soak,
}
# The runs of each engine, and the timed steps in a run. Parts with short steps need more of them.
USUAL_LENGTH = (2, 4)
LENGTHS = {
    **dict.fromkeys(["pytorch", "deep", "speed", "settings", "compiled"], (3, 8)),
    **dict.fromkeys(["tensor", "sequence", "expert"], (2, 8)),
    **dict.fromkeys(["recovery", "recovery-cost", "growth"], (3, 6)),
}


def describe_machine() -> dict[str, str]:
    name = next((line.split(": ")[1] for line in CPU.splitlines() if line.startswith("model name")), "unnamed")
    return {
        "CPU": f"{name}, {len(os.sched_getaffinity(0))} cores, in {steps.PRECISION}",
        "Zerocast": lines_of(COMMAND, "--version")[0][-1],
        "PyTorch": version("torch"),
        "DeepSpeed": version("deepspeed"),
        "Open MPI": lines_of("mpirun", "--version")[0][-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    others = ", ".join(name for name in PARTS if name not in USUAL)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"by default {', '.join(USUAL)}; also {others}, or all"
    )
    parser.add_argument("--rounds", type=int, help="runs of each engine; by default 2 or 3, by the part")
    parser.add_argument("--steps", type=int, help="timed steps in a run; by default 4 to 8")
    parser.add_argument("--folder", default=ROOT / "build", help="on the drive to use, with 50 GB free")
    parser.add_argument("--text", default=measure.text, help="to train on")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "results", help="for the table, JSON and chart")
    parser.add_argument("--gpus", type=int, nargs="+", help="cluster-model runs only its rows with so many")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="in cluster-model's configs")
    parser.add_argument("--cost", action="append", default=[], metavar="NAME=VALUE", help="a constant of cluster-model")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - {"all", *PARTS}:
        parser.error(f"there is no part {', '.join(sorted(unknown))}; see --help")
    measure.text = flags.text
    machine, results = describe_machine(), []
    for part in PARTS if "all" in flags.parts else flags.parts or USUAL:
        rounds, timed_steps = LENGTHS.get(part, USUAL_LENGTH)
        length = {"rounds": flags.rounds or rounds, "steps": flags.steps or timed_steps}
        try:
            results += PARTS[part](argparse.Namespace(**vars(flags) | length))
        except Exception:  # a run of hours should not lose its other parts to it
            traceback.print_exc()
            results.append(verdict(False, f"its targets: {part} has failed"))
        record.write(flags.out, machine, results)
    print("", *results, f"The table, JSON and chart are in {flags.out}.", sep="\n")
    sys.exit(any("MISSES" in line for line in results))


if __name__ == "__main__":
    main()
