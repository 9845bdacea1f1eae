"""From DeepSpeed's arguments to an engine."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from . import world
from .config import loaded, override, resolve
from .engine import Engine
from .optimizers import ConfiguredOptimizer, Group, OnShards, fused_section
from .state import State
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
) -> tuple[Engine, Any, Any, Any]:
    """Collective. Returns the engine, the optimizer, the data loader and the scheduler; the last three may be None.

    `unit_classes` names the classes of the modules that are gathered as a whole at stage 3.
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
    groups = _as_groups(model.parameters() if model_parameters is None else model_parameters)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        optimizer = optimizer(groups)
    if optimizer and any(float(state.get("step", 1)) for state in optimizer.state.values()):
        raise ValueError(
            "this optimizer has stepped or been loaded already; restore its state with safe_set_full_optimizer_state"
        )
    section = optimizer and fused_section(optimizer)
    on_shards = OnShards(optimizer, place) if optimizer and not section else None

    with loaded(sources[0]) as handle:
        if optimizer:
            override(handle, "optimizer", section or {"type": "SGD"})
        if lr_scheduler is not None:
            override(handle, "scheduler", {})
        resolved = resolve(handle, place.size)
        dtype = (
            torch.bfloat16
            if resolved["bf16"]["enabled"]
            else torch.float16
            if resolved["fp16"]["enabled"]
            else torch.float32
        )
        if not optimizer and "optimizer" in resolved:
            optimizer = _configured_optimizer(groups, resolved["optimizer"]["params"])
        units, state = find_units(model, unit_classes), State(place, dtype)
        state.build(handle, units, optimizer.param_groups if optimizer else [], on_shards)

    if optimizer:
        optimizer.state.clear()  # Adagrad has made a whole copy
    if callable(lr_scheduler) and not hasattr(lr_scheduler, "step"):
        lr_scheduler = lr_scheduler(optimizer)
    engine = Engine(model, state, list(units), optimizer, lr_scheduler, on_shards)
    if training_data is not None:
        engine.training_dataloader = DataLoader(
            training_data,
            engine.train_micro_batch_size_per_gpu(),
            sampler=DistributedSampler(training_data, place.size, place.rank),
            collate_fn=collate_fn,
            drop_last=resolved["dataloader_drop_last"],
        )
    return engine, optimizer, engine.training_dataloader, engine.lr_scheduler
