"""What a checkpoint holds of the optimizer, beside the state that the runtime saves itself."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from ._library import LoadOptions
from .checkpoints import read_host_state
from .import_deepspeed.source import find_checkpoint
from .on_owners import OnOwners
from .planning import Planner

RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Without the state that an optimizer may keep there for each parameter."""
    return {
        key: value
        for key, value in group.items()
        if key != "params" and not (isinstance(value, dict) and any(isinstance(its, Tensor) for its in value))
    }


def describe(planner: Planner) -> dict[str, Any]:
    return (planner.own_optimizer.stored_form() if planner.own_optimizer else {}) | {
        "param_groups": [_settings(group) for group in planner.groups],
        "trained": [slot.name for slot in planner.state.slots if slot.trainable],
    }


def follow_checkpoint(planner: Planner, options: LoadOptions) -> None:
    """Collective, before a load. An optimizer whose checkpoint has flat shards, as one of DeepSpeed's does, takes them
    too if it can. Otherwise, and for any fault, the load itself gives the error."""
    world, is_flat = planner.state.world, False
    if options.without_optimizer or planner.passes or not isinstance(planner.own_optimizer, OnOwners):
        return
    if world.rank == 0:
        with contextlib.suppress(Exception):
            folder = find_checkpoint(Path(os.fsdecode(options.folder)), options.tag and os.fsdecode(options.tag))
            is_flat = "on_shards" in read_host_state(folder, 0)
    if world.from_rank_0(is_flat) and not hasattr(planner.optimizer, "is_element_wise"):
        planner.optimizer.is_element_wise = True
        try:
            planner.move()
        except ValueError:
            del planner.optimizer.is_element_wise


def restore(planner: Planner, host_state: dict[str, Any], with_rates: bool) -> None:
    state = planner.state
    if not isinstance(planner.own_optimizer, OnOwners):
        state.optimizer_state.forget()
        for slot in (slot for slot in state.slots if slot.trainable):
            state.optimizer_state.peek(slot).clear()
            planner.optimizer.state.pop(slot.parameter, None)
    if planner.own_optimizer:
        planner.own_optimizer.restore(host_state)
    else:
        state.optimizer_state.show_updated()
    groups, saved_groups = planner.groups, host_state.get("param_groups", ())
    if len(saved_groups) < len(groups):  # DeepSpeed drops the empty ones
        groups = [group for group in groups if group["params"]]
    for group, saved in zip(groups, saved_groups, strict=False):
        group.update({key: value for key, value in saved.items() if with_rates or key not in RATES})
