"""What a checkpoint holds of the optimizer, beside the state that the runtime saves itself."""

from __future__ import annotations

from typing import Any

from .planning import Planner

RATES = ("lr", "initial_lr", "max_lr", "min_lr")


def describe(planner: Planner) -> dict[str, Any]:
    return (planner.on_shards.stored_form() if planner.on_shards else {}) | {
        "param_groups": [{key: value for key, value in group.items() if key != "params"} for group in planner.groups],
        "trained": [slot.name for slot in planner.state.slots if slot.trainable],
    }


def restore(planner: Planner, host_state: dict[str, Any], with_rates: bool) -> None:
    state = planner.state
    state.optimizer_state.forget()
    for slot in (slot for slot in state.slots if slot.trainable):
        state.optimizer_state.peek(slot).clear()
        planner.optimizer.state.pop(slot.parameter, None)
    if planner.on_shards:
        planner.on_shards.restore(host_state)
    else:
        state.optimizer_state.show_updated()
    groups, saved_groups = planner.groups, host_state.get("param_groups", ())
    if len(saved_groups) < len(groups):  # DeepSpeed drops the empty ones
        groups = [group for group in groups if group["params"]]
    for group, saved in zip(groups, saved_groups, strict=False):
        group.update({key: value for key, value in saved.items() if with_rates or key not in RATES})
