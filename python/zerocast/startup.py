"""From DeepSpeed's arguments to an engine."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import checkpointing, forks, outside_uses, plain_backward, preemption, trainer_recovery, world
from ._library import Handle, call
from .allocator import keep_freed_memory
from .config import free, load, override, resolve
from .distributed import order_collectives
from .dropped import end_dropped_engines
from .engine import Engine
from .mesh import Mesh
from .optimizers import ConfiguredOptimizer, Group
from .parallel import groups as mesh_groups
from .parallel import norms
from .parallel.degrees import Degrees
from .pipe import PipelineEngine, PipelineModule
from .pipe.passes import Passes
from .planning import Planner
from .rendezvous import Place
from .state import State

outside_uses.guard()
plain_backward.guard()
forks.guard()


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the flags `--deepspeed` and `--deepspeed_config` to an `argparse` parser, and returns the parser."""
    group = parser.add_argument_group("Zerocast")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", help="a config file, or a preset's name")
    return parser


def _as_groups(parameters: Iterable[Any]) -> list[Group]:
    items = list(parameters)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    return [
        {**group, "params": [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])}
        for group in groups
    ]


def _dtype_of(resolved: dict[str, Any]) -> torch.dtype:
    if resolved["bf16"]["enabled"]:
        return torch.bfloat16
    return torch.float16 if resolved["fp16"]["enabled"] else torch.float32


def _keep_weights_apart(config: Handle, ranks: int) -> None:
    """PyTorch lets a script write its weights, so ranks cannot share one copy of them."""
    call.config_suggest(config, b"zerocast.shortcuts", b"false")
    if resolve(config, ranks)["zerocast"]["shortcuts"]:
        warnings.warn("zerocast.shortcuts is for C programs; under PyTorch each rank has its own weights", stacklevel=4)
        call.config_set(config, b"zerocast.shortcuts", b"false")


def _plan(
    model: nn.Module,
    optimizer: Any,
    parameters: Any,
    config: Handle,
    classes: Collection[str],
    example: Any,
    degrees: Degrees,
) -> Planner:
    place = world.current()
    if optimizer is not None:
        override(config, "optimizer", {"type": "SGD"})
    if isinstance(model, PipelineModule):
        model.agree_with(config)
    _keep_weights_apart(config, place.first_size)
    groups = _as_groups(model.parameters() if parameters is None else parameters)
    resolved, is_callers = resolve(config, place.first_size), isinstance(optimizer, Optimizer)
    preemption.folder_in(resolved)
    trainer_recovery.check(resolved)
    if resolved["torch_autocast"]["enabled"]:
        is_fp16 = torch.get_autocast_dtype(place.device.type) == torch.float16
        call.config_suggest(config, b"torch_autocast.dtype", b"fp16" if is_fp16 else b"bf16")
    if optimizer is None and "optimizer" in resolved:
        optimizer = ConfiguredOptimizer(groups, resolved["optimizer"])
    elif optimizer is not None and not is_callers:
        optimizer = optimizer(groups)
    state = State(place, _dtype_of(resolved), Mesh.of(place, config))
    degrees.settle(state.mesh, config, state.dtype)
    planner = Planner(state, model, optimizer, config, classes, degrees)
    planner.follows_module = optimizer is not None and parameters is None and not is_callers
    if isinstance(model, PipelineModule):
        planner.passes = Passes(model, planner.state)
    planner.start(example)
    return planner


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    *,
    unit_classes: Collection[str] = (),
    example: Any = None,
) -> tuple[Engine, Any, Any, Any]:
    """Collective. Shards the model, and returns `(engine, optimizer, loader, scheduler)`. The last three may be None.

    - `model` is the module to train. The engine moves it to the rank's device, and changes it in place.
    - `config` is a dict, the path of a file, or the name of a preset; see docs/config.md.
    - `optimizer` takes the place of the config's. It is an optimizer, or a function that makes one from parameter
      groups; see docs/optimizers.md. With neither, the engine only evaluates.
    - `model_parameters` are the parameters or groups for the config's optimizer or that function. The default is all of
      the model's.
    - `training_data` is a dataset, for which `deepspeed_io` makes the loader.
    - `lr_scheduler` takes the place of the config's. It is a scheduler, or a function that makes one from the
      optimizer.
    - `dist_init_required=False` leaves `torch.distributed` alone.
    - `unit_classes` names the classes of the modules that stage 3 gathers as a whole; see
      docs/pytorch.md#reading-weights.
    - `example` is a micro-batch of the model's arguments, on which recomputation measures what each unit keeps.
    - `mpu` and `mesh_param` describe the groups of a model that splits itself; see
      docs/parallelism.md#models-that-split-themselves.
    """
    sources = [
        source for source in (config, config_params, getattr(args, "deepspeed_config", None)) if source is not None
    ]
    if model is None or len(sources) != 1:
        raise ValueError("initialize needs a model, and one of config, config_params and args.deepspeed_config")
    world.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    place = world.current()
    if isinstance(model, PipelineModule) and (unit_classes or example is not None):
        raise ValueError("a PipelineModule's units are its layers, and it takes the example itself")

    if hasattr(args, "__dict__") and getattr(args, "local_rank", None) != place.local_rank:
        args.local_rank = place.local_rank
    if any(state.engine and state.engine._recovers for state in world.engine_states()):
        raise ValueError("zerocast.recovery works with one engine at a time; destroy the first")
    order_collectives(place)
    place.rendezvous.meet(Place.INITIALIZE)
    end_dropped_engines(place)
    handle = load(sources[0])
    try:
        if lr_scheduler is not None:
            override(handle, "scheduler", {})
        (degrees := Degrees(model, mpu, mesh_param)).write_into(handle, sources[0], place.first_size)
        planner = _plan(model, optimizer, model_parameters, handle, unit_classes, example, degrees)
    except BaseException:
        free(handle)
        raise

    mesh_groups.use(mesh := planner.state.mesh)
    if mesh.tensor.size * mesh.expert.size > 1:
        norms.guard()
    if planner.resolved["zerocast"]["recompute"]["offload"]:
        checkpointing.configure(checkpoint_in_cpu=True)
    if callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(planner.optimizer)
    engine = (PipelineEngine if planner.passes else Engine)(planner, lr_scheduler)
    if place.device.type == "cpu":
        keep_freed_memory()
    engine.collate_fn, engine.mpu = collate_fn, mpu
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, pin_memory=False)
        if planner.passes:
            engine.set_dataloader(engine.training_dataloader)
    if place.recovers:
        trainer_recovery.take_over(engine)
        engine._take_snapshot()
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
