"""Keeps autograd from holding on to sharded weights. It saves a reference instead, and backward gathers them again.

Whatever holds a weight in some other way simply keeps it whole, so these hooks save memory and decide no result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .storages import View, owner_of, unobserved

autograd: Any = torch._C._autograd


def _check_version(now: int, then: int, what: str) -> None:
    """Autograd leaves this check to whoever installs hooks."""
    if now != then:
        raise RuntimeError(
            f"{what}, which backward needs, has been modified by an inplace operation since forward: it is at "
            f"version {now}, and was at {then}"
        )


class SavedWeight(NamedTuple):
    placement: Any
    view: View
    version: int

    def unpack(self) -> Tensor:
        with unobserved():
            _check_version(self.placement.parameter._version, self.version, self.placement.name)
            return self.view.within(self.placement.load().contiguous())


class Hooks:
    def __init__(self, outer: tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None) -> None:
        self.outer = outer
        # A checkpoint must see the same tensors in both its passes, and only keeps those of the second.
        self.outer_takes_all = outer is not None and outer[0].__module__ == "torch.utils.checkpoint"

    def pack(self, tensor: Tensor) -> Any:
        placement = owner_of(tensor)
        if getattr(placement, "can_be_saved_by_reference", False) and not self.outer_takes_all:
            return SavedWeight(placement, View.of(tensor, placement.values), placement.version())
        if self.outer:
            # A parameter itself will point elsewhere by then, which a view of it will not.
            return self.outer[0](Tensor.detach(tensor) if hasattr(tensor, "is_at_rest") else tensor)
        return Tensor.detach(tensor), tensor._version

    def unpack(self, saved: Any) -> Tensor:
        if type(saved) is SavedWeight:
            return saved.unpack()
        if self.outer:
            return self.outer[1](saved)
        tensor, version = saved
        if tensor._version != version:
            _check_version(tensor._version, version, f"a tensor of shape {list(tensor.shape)}")
        return tensor


def push(placements: Iterable[Any]) -> bool:
    """Before an operation that may save these weights. True if `pop` must follow it."""
    if not torch.is_grad_enabled():
        return False
    if not autograd._saved_tensors_hooks_is_enabled():  # as under torch.func
        for placement in placements:
            placement.keep_for_now()
        return False
    outer = autograd._top_saved_tensors_default_hooks(False)
    if outer and isinstance(getattr(outer[0], "__self__", None), Hooks):
        return False
    hooks = Hooks(outer)
    autograd._push_saved_tensors_default_hooks(hooks.pack, hooks.unpack)
    return True


def pop() -> None:
    autograd._pop_saved_tensors_default_hooks()


@contextlib.contextmanager
def by_reference(placements: Iterable[Any]) -> Iterator[None]:
    pushed = push(placements)
    try:
        yield
    finally:
        if pushed:
            pop()
