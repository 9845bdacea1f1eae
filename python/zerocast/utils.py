"""DeepSpeed's `utils`. The `safe_` calls are collective, and deal in fp32 values, however they are sharded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ._library import FIRST_MOMENT, GRADIENT, SECOND_MOMENT, WEIGHTS
from .absent import refuser
from .homes import home_of
from .state import Slot
from .world import all_gather

__all__ = [
    "RepeatingLoader", "safe_get_full_fp32_param", "safe_get_full_grad", "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param", "safe_get_local_grad", "safe_get_local_optimizer_state", "safe_set_full_fp32_param",
    "safe_set_full_grad", "safe_set_full_optimizer_state", "safe_set_local_fp32_param", "safe_set_local_grad",
    "safe_set_local_optimizer_state", "set_z3_leaf_modules",
]  # fmt: skip
__getattr__ = refuser(__name__)
_STATES = {"exp_avg": FIRST_MOMENT, "momentum_buffer": FIRST_MOMENT, "sum": FIRST_MOMENT, "exp_avg_sq": SECOND_MOMENT}


def _slot(param: Tensor) -> Slot:
    if not isinstance(slot := home_of(param), Slot):
        raise ValueError("this parameter belongs to no engine")
    return slot


def _state(param: Tensor, key: str) -> int:
    own = _slot(param).state.state_names
    parts = _STATES if own is None else {name: FIRST_MOMENT + number for number, name in enumerate(own)}
    if key not in parts:
        raise ValueError(f"there is no optimizer state {key!r}; the names are {', '.join(parts)}")
    return parts[key]


def _get(param: Tensor, part: int) -> Tensor:
    return _slot(param).read(part).to(param.device)


def _local(whole: Tensor, param: Tensor) -> Tensor:
    """DeepSpeed's shard: the rank's equal part of the flat tensor, padded with zeros."""
    world = _slot(param).state.world
    padded = whole.new_zeros(-(-whole.numel() // world.size) * world.size)
    padded[: whole.numel()] = whole.flatten()
    return padded.view(world.size, -1)[world.rank].clone()


def _set_local(param: Tensor, part: int, value: Tensor) -> None:
    slot = _slot(param)
    slot.write(torch.cat(all_gather(value.flatten()))[: slot.shape.numel()], part)


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return _get(param, WEIGHTS)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Between backward and step: averaged over the ranks, and unscaled."""
    return _get(param, GRADIENT) if param.requires_grad else None


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _get(param, _state(param, optim_state_key))


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _slot(param).write(value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _slot(param).write(value, GRADIENT)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _slot(param).write(value, _state(param, optim_state_key))


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _local(_get(param, WEIGHTS), param)


def safe_get_local_grad(param: Tensor) -> Tensor:
    return _local(_get(param, GRADIENT), param)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _local(_get(param, _state(param, optim_state_key)), param)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _set_local(param, WEIGHTS, value)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _set_local(param, GRADIENT, value)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _set_local(param, _state(param, optim_state_key), value)


def set_z3_leaf_modules(model: nn.Module, leaf_module_classes: Iterable[type | str]) -> list[nn.Module]:
    """Before `initialize`: each module of these classes is gathered as a whole. Returns those modules."""
    if any(isinstance(home_of(parameter), Slot) for parameter in model.parameters()):
        raise RuntimeError("call set_z3_leaf_modules before initialize, which chooses the units")
    kinds = list(leaf_module_classes)

    def is_of(kind: type | str, module: nn.Module) -> bool:
        own = type(module)
        return (
            kind in (own.__name__, f"{own.__module__}.{own.__name__}")
            if isinstance(kind, str)
            else isinstance(module, kind)
        )

    if not (leaves := [module for module in model.modules() if any(is_of(kind, module) for kind in kinds)]):
        raise ValueError(f"the model has no module of {kinds}")
    for leaf in leaves:
        vars(leaf)["_z3_leaf"] = True
    return leaves


class RepeatingLoader:
    """Starts a loader again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.iterator = loader, iter(loader)

    def __iter__(self) -> RepeatingLoader:
        return self

    def __next__(self) -> Any:
        try:
            return next(self.iterator)
        except StopIteration:
            self.iterator = iter(self.loader)
            return next(self.iterator)
