"""DeepSpeed's `utils`. The `safe_` calls are collective, and deal in fp32 values, however they are sharded.

Their tensors have the shape of the parameter, so of a split one they are this rank's slice."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ._library import GRADIENT
from .absent import refuser
from .edits import agree
from .leaf_modules import (
    get_z3_leaf_modules,
    set_z3_leaf_module,
    set_z3_leaf_modules,
    set_z3_leaf_modules_by_name,
    set_z3_leaf_modules_by_suffix,
    unset_z3_leaf_modules,
    z3_leaf_module,
)
from .memory_reports import see_memory_usage
from .parallel import groups
from .placement import placement_of
from .rendezvous import Place
from .splits import holders_of
from .state import Slot
from .world import all_gather, current, get_rank, has_joined

__all__ = [
    "RepeatingLoader",
    "get_z3_leaf_modules",
    "groups",
    "log_dist",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "safe_set_local_fp32_param",
    "safe_set_local_grad",
    "safe_set_local_optimizer_state",
    "safe_update_full_grad_vectorized",
    "see_memory_usage",
    "set_z3_leaf_module",
    "set_z3_leaf_modules",
    "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix",
    "unset_z3_leaf_modules",
    "z3_leaf_module",
]  # fmt: skip
logger = logging.getLogger("DeepSpeed")
__getattr__ = refuser(__name__)


def _slot(param: Tensor) -> Slot:
    """Collective. The runtime then knows of every edit."""
    if not isinstance(slot := getattr(placement_of(param), "home", None), Slot):
        raise ValueError("this parameter belongs to no engine")
    slot.state.planner.synchronize(Place.SAFE)
    return placement_of(param).home


def _sharers(param: Tensor) -> list[int]:
    return holders.ranks if (holders := holders_of(param)) else list(range(current().size))


def _local(param: Tensor, whole: Tensor) -> Tensor:
    """DeepSpeed's shard: the rank's equal part of the flat tensor, padded with zeros."""
    ranks = _sharers(param)
    padded = whole.new_zeros(-(-whole.numel() // len(ranks)) * len(ranks))
    padded[: whole.numel()] = whole.flatten()
    return padded.view(len(ranks), -1)[ranks.index(get_rank())].clone()


def _joined(param: Tensor, value: Tensor) -> Tensor:
    parts = all_gather(value.flatten())
    return torch.cat([parts[rank] for rank in _sharers(param)])[: param.numel()]


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    return _slot(param).read().to(param.device)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Of the window so far: averaged over the ranks, and unscaled. None after the update, which has used it up."""
    slot = _slot(param)
    window = slot.state.window
    is_open, has_one = slot.state.world.largest([bool(window.handed), slot.placement in window.handed])
    if has_one or (is_open and slot.trainable and slot.placement in window.learners):
        return slot.read(GRADIENT).to(param.device)
    return None


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    slot = _slot(param)
    return slot.state.optimizer_state.read(slot, optim_state_key).to(param.device)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    slot, whole = _slot(param), value.detach().clone()
    slot.write(agree(slot.state.world, slot.name, whole, slot.shape, whole.dtype, holders=slot.holders))
    slot.state.refresh()


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    slot = _slot(param)
    slot.state.window.replace(slot, value.detach().clone())


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    slot = _slot(param)
    slot.state.optimizer_state.write(slot, optim_state_key, value.detach().clone())


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _local(param, safe_get_full_fp32_param(param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return None if (whole := safe_get_full_grad(param)) is None else _local(param, whole)


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor:
    return _local(param, safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    safe_set_full_grad(param, _joined(param, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _joined(param, value), optim_state_key)


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replaces each gradient by `update_func(gradient, param)`. One that has none is left out."""
    for param in param_list:
        if param.requires_grad and (grad := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(grad, param))


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """On these ranks, where -1 stands for all."""
    rank = get_rank() if has_joined() else -1
    if rank < 0 or {rank, -1} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", rank, message)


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
