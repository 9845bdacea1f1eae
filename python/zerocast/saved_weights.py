"""Keeps autograd from holding on to sharded weights. It saves a reference instead, and backward gathers them again.

Whatever holds a weight in some other way simply keeps it whole, so these hooks save memory and decide no result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from .storages import View, owner_of, owners, storage_key, unobserved

autograd: Any = torch._C._autograd
_detach = Tensor.detach


def _refuse(what: str, now: int, then: int) -> NoReturn:
    """Autograd leaves the check of versions to whoever installs hooks."""
    raise RuntimeError(
        f"{what}, which backward needs, has been modified by an inplace operation since forward: it is at "
        f"version {now}, and was at {then}"
    )


# These run for every tensor that a unit's forward saves. So what they pack is a plain tuple: a weight's placement, its
# version and where the tensor lies in it, or another tensor, its version and KEPT.
KEPT = object()
Packed = tuple[Any, int, Any]


def _pack(tensor: Tensor) -> Packed:
    try:
        placement = owners.get(storage_key(tensor))
    except RuntimeError:  # it has no storage
        placement = None
    if placement is None or not placement.can_be_saved_by_reference:
        return _detach(tensor), tensor._version, KEPT
    if not placement.uses:
        return placement, placement.version(), View.of(tensor, placement.values)
    version = placement.parameter._version
    is_whole = tensor is placement.parameter and version + placement.values._version == placement.seen
    return placement, version, None if is_whole else View.of(tensor, placement.values)


def _keep_step(slot: Any) -> None:
    """On a mesh, a rank that has a weight whole already still gathers when the others of its group do."""
    if (
        (state := getattr(slot, "state", None))
        and state.is_in_lockstep
        and not slot.resident
        and slot.can_gather(False)
    ):
        state.gatherer.turn_to(slot.unit)


def _unpack(packed: Packed) -> Tensor:
    saved, version, view = packed
    if view is KEPT:
        if saved._version != version:
            _refuse(f"a tensor of shape {list(saved.shape)}", saved._version, version)
        return saved
    with unobserved():
        if saved.parameter._version != version:
            _refuse(saved.name, saved.parameter._version, version)
        if saved.values is None:
            saved.home.fetch(saved, False)
        elif not saved.uses and saved.memory is not saved.IN_POOL:
            _keep_step(saved.home)
        # Always a view, so that whoever keeps it is counted.
        return view.within(saved.values.contiguous()) if view else _detach(saved.values)


class Nested:
    """Within hooks of the caller's, which get all but the weights."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self.outer_pack, self.outer_unpack = pack, unpack
        # A checkpoint must see the same tensors in both its passes, and only keeps those of the second.
        self.outer_takes_all = pack.__module__ == "torch.utils.checkpoint"

    def pack(self, tensor: Tensor) -> tuple[bool, Any]:
        if not self.outer_takes_all and (owner := owner_of(tensor)) and owner.can_be_saved_by_reference:
            return True, _pack(tensor)
        # A parameter itself will point elsewhere by then, which a view of it will not.
        return False, self.outer_pack(_detach(tensor) if hasattr(tensor, "is_at_rest") else tensor)

    def unpack(self, packed: tuple[bool, Any]) -> Tensor:
        is_ours, saved = packed
        return _unpack(saved) if is_ours else self.outer_unpack(saved)


def push(placements: Iterable[Any]) -> bool:
    """Before an operation that may save these weights. True if `pop` must follow it."""
    if not torch.is_grad_enabled():
        return False
    if not autograd._saved_tensors_hooks_is_enabled():  # as under torch.func
        for placement in placements:
            placement.keep_for_now()
        return False
    outer = autograd._top_saved_tensors_default_hooks(False)
    if not outer:
        autograd._push_saved_tensors_default_hooks(_pack, _unpack)
    elif outer[0] is _pack or isinstance(getattr(outer[0], "__self__", None), Nested):
        return False
    else:
        hooks = Nested(*outer)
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
