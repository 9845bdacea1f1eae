"""From DeepSpeed's arguments to an engine."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable
from ctypes import c_void_p
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from . import checkpointing, world
from .config import loaded, override, resolve
from .costs import Cost, measure_units
from .engine import Engine
from .optimizers import ConfiguredOptimizer, Group, OnShards, fused_section
from .pipe import PipelineEngine, PipelineModule
from .pipe.outline import outline_of
from .pipe.passes import Passes
from .state import Outline, State
from .units import find_units


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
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


def _configured_optimizer(groups: list[Group], params: dict[str, Any]) -> Optimizer:
    if unknown := {key for group in groups for key in group if key in params} - {
        "lr",
        "weight_decay",
        "betas",
        "momentum",
    }:
        raise ValueError(f"a group cannot have its own {', '.join(sorted(unknown))}; pass a PyTorch optimizer instead")
    return ConfiguredOptimizer(groups, params)


def _outline_units(model: nn.Module, classes: Collection[str], example: Any, dtype: torch.dtype) -> Outline:
    units = find_units(model, classes)
    costs = {} if example is None else measure_units(model, units, example)
    kinds = {path: type(model.get_submodule(path)).__name__ for path in units}
    return Outline(
        units, {unit: costs.get(path, Cost()).as_facts(kinds[path], dtype) for unit, path in enumerate(units) if path}
    )


def _dtype_of(resolved: dict[str, Any]) -> torch.dtype:
    if resolved["bf16"]["enabled"]:
        return torch.bfloat16
    return torch.float16 if resolved["fp16"]["enabled"] else torch.float32


def _take_optimizer(optimizer: Any, groups: list[Group], config: c_void_p) -> tuple[Any, OnShards | None]:
    if optimizer is None:
        return None, None
    if not isinstance(optimizer, Optimizer):
        optimizer = optimizer(groups)
    if any(float(state.get("step", 1)) for state in optimizer.state.values()):
        raise ValueError(
            "this optimizer has stepped or been loaded already; restore its state with safe_set_full_optimizer_state"
        )
    section = fused_section(optimizer)
    override(config, "optimizer", section or {"type": "SGD"})
    return optimizer, None if section else OnShards(optimizer, world.current())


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
    """Collective. Returns the engine, the optimizer, the data loader and the scheduler; the last three may be None.

    `unit_classes` names the classes of the modules that are gathered as a whole at stage 3. `example` is a micro-batch
    of the model's arguments, on which recomputation learns what each unit keeps.
    """
    sources = [
        source for source in (config, config_params, getattr(args, "deepspeed_config", None)) if source is not None
    ]
    if model is None or len(sources) != 1:
        raise ValueError("initialize needs a model, and one of config, config_params and args.deepspeed_config")
    if mpu is not None or mesh_param is not None:
        raise ValueError("there is no tensor or sequence parallelism; remove mpu and mesh_param")
    world.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    place = world.current()
    if isinstance(model, PipelineModule) and (unit_classes or example is not None):
        raise ValueError("a PipelineModule's units are its layers, and it takes the example itself")

    with loaded(sources[0]) as handle:
        if optimizer is not None:
            override(handle, "optimizer", {"type": "SGD"})
        if lr_scheduler is not None:
            override(handle, "scheduler", {})
        if isinstance(model, PipelineModule):
            model.agree_with(handle)
        groups = _as_groups(model.parameters() if model_parameters is None else model_parameters)
        optimizer, on_shards = _take_optimizer(optimizer, groups, handle)
        resolved = resolve(handle, place.size)
        if not optimizer and "optimizer" in resolved:
            optimizer = _configured_optimizer(groups, resolved["optimizer"]["params"])
        state, groups, passes = State(place, _dtype_of(resolved)), optimizer.param_groups if optimizer else [], None
        if isinstance(model, PipelineModule):
            passes = Passes(model, state)
            outline, groups = outline_of(model, groups, state.dtype)
            outline.layer_call = passes.callback
        else:
            outline = _outline_units(model, unit_classes, example, state.dtype)
        state.build(handle, outline, groups, on_shards)

    if resolved["zerocast"]["recompute"]["offload"]:
        checkpointing.configure(checkpoint_in_cpu=True)
    if optimizer:
        optimizer.state.clear()  # Adagrad has made a whole copy
    if callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer)
    parts = list(outline.units), optimizer, lr_scheduler, on_shards
    engine = PipelineEngine(passes, *parts) if passes else Engine(model, state, *parts)
    if training_data is not None:
        info = state.describe()
        engine.training_dataloader = DataLoader(
            training_data,
            info.micro_batch_size,
            sampler=DistributedSampler(training_data, info.replicas, info.replica, shuffle=not passes),
            collate_fn=collate_fn,
            drop_last=resolved["dataloader_drop_last"],
        )
        if passes:
            engine.set_dataloader(engine.training_dataloader)
    return engine, optimizer, engine.training_dataloader, engine.lr_scheduler
