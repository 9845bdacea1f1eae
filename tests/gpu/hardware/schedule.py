"""Which checks there are, in which order, and how long each may take."""

from functools import partial

import c_checks
import pytorch_checks
from machine import CORES
from runner import Check, Phase

MINUTES = 9
CALM = ["sgd", "adamw", "adamw+offload"]
DISTURBED = ["sgd+delays", "sgd+delays+side-stream", "adamw+offload+delays+side-stream"]


def on(ranks):
    return "on 1 rank" if ranks == 1 else f"on {ranks} ranks"


def phases(machine):
    """Times are seconds of a run of MINUTES. The most telling checks come first, and those that may hang last."""

    def check(name, seconds, function, *arguments, ranks=1):
        return Check(name, partial(function, machine, *arguments), seconds, ranks)

    def toy(name, ranks, *arguments):
        return check(f"{name} {on(ranks)}", 90, c_checks.gpu_checks, ranks, arguments, ranks=ranks)

    def losses(name, ranks, tolerance, *flags):
        return check(f"the CPU's losses {name}", 90, c_checks.same_losses, ranks, tolerance, flags, ranks=ranks)

    def trainer(ranks, stage, cases):
        name = f"Trainer at stage {stage} {on(ranks)}{', with delays and a side stream' if cases is DISTURBED else ''}"
        return check(name, 180, pytorch_checks.trainer, ranks, stage, cases, ranks=ranks)

    def sanitized(tool, whose):
        return check(f"{tool} on the {whose}'s kernels", 90, c_checks.sanitized, tool, whose)

    results = [
        toy("every kernel against its plain twin", 1, "kernels"),
        check("the Python package loads", 120, pytorch_checks.package_loads),
        *(trainer(ranks, stage, CALM) for ranks in (1, 2) for stage in (3, 2)),
        toy("collectives", 3, "collectives"),
        toy("the toy", 1, "training", 0, 2),
        toy("offload and checkpoints", 1, "offload", 0, 1),
        *(losses(f"at stage {stage}", 1, 1e-4, f"--set=zero_optimization.stage={stage}") for stage in range(4)),
        losses("in bf16", 1, 1e-2, "--config=bf16"),
        losses("in fp16", 1, 1e-2, "--config=fp16", "--set=fp16.initial_scale_power=8"),
        sanitized("memcheck", "runtime"),
        sanitized("memcheck", "trainer"),
        *(trainer(ranks, stage, DISTURBED) for ranks in (1, 2) for stage in (3, 2)),
        toy("the toy", 2, "training", 0, 1),
        check("the CPU's bits on 2 ranks", 90, c_checks.same_digest, 2, ranks=2),
        losses("on 2 ranks", 2, 1e-4, "--config=zero3"),
        toy("pipelines", 2, "pipelines", 0, 1),
        toy("whole tensors", 2, "whole", 14, 3),
        toy("the caller's optimizer on whole tensors", 2, "optimizers", 0, 2),
        toy("Muon", 2, "optimizers", 1, 2),
        toy("Muon with small state", 1, "optimizers", 2, 1),
        toy("the caller's optimizer on shards", 1, "optimizers", 3, 0),
        losses("in a pipeline", 2, 1e-4, "--config=pipeline", "--set=pipeline.schedule=zero-bubble"),
    ]
    losses_of = {}
    timings = [
        check(f"speed of Llama: {engine}", 75, pytorch_checks.speed, losses_of, engine)
        for engine in ("plain", "stage-3", "fsdp2", "stage-2", "no-update")
    ]
    timings.append(check("speed of the update and of GPT-2", 30, c_checks.speed))
    hazards = [
        check("PyTorch's all-reduces in mid-step", 75, pytorch_checks.trainer, 2, 3, ["sgd+all-reduces"], ranks=2),
        check("a killed rank", 90, pytorch_checks.killed_rank, "sgd+killed", ranks=2),
        check("a killed rank, awaited in PyTorch", 90, pytorch_checks.killed_rank, "sgd+killed-outside", ranks=2),
        *(sanitized(tool, whose) for tool in ("racecheck", "synccheck") for whose in ("runtime", "trainer")),
    ]
    large = [check(f"Qwen2.5's {name}", 150, pytorch_checks.large_model, name) for name in ("7B", "14B")]
    # Processes take turns on the GPU, and a waiting collective uses up its turn, so more would slow all of them.
    at_once = min(10, max(2, CORES * 2 // 3))
    return [
        Phase([check("the GPU works", 45, c_checks.gpu_works)], 60, 1),
        Phase(results, 290, at_once),
        Phase(timings, 450, 1),
        Phase(hazards, 60 * MINUTES - 10, at_once),
        Phase(large, 60 * MINUTES - 10, 1),
    ]
