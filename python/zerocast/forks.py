"""A forked process does not have the runtime's memory, so nothing in it may point there."""

from __future__ import annotations

import os

from torch import Tensor

from . import storages
from .placement import Memory, Placement
from .storages import unobserved

_copies: dict[Placement, Tensor] = {}


def _in_runtime() -> list[Placement]:
    placements = [owner for owner in storages.owners.values() if isinstance(owner, Placement)]
    return [its for its in placements if its.memory in (Memory.POOL, Memory.RESIDENT) and its.device.type == "cpu"]


def _copy_what_is_viewed() -> None:
    """A view cannot be told to fail, so it gets a copy. The parameters themselves raise an error."""
    with unobserved():
        _copies.update({its: its.values.clone() for its in _in_runtime() if storages.CAN_MOVE and its.has_views()})


def _leave_the_runtime() -> None:
    with unobserved():
        for placement in _in_runtime():
            if placement in _copies:
                storages.move(placement.storage, _copies.pop(placement), placement.name)
                placement.memory = Memory.OWN
            else:
                placement.uses, placement.is_kept = 0, False
                placement.drop()
                placement.move_out(placement.home)


def guard() -> None:
    os.register_at_fork(before=_copy_what_is_viewed, after_in_parent=_copies.clear, after_in_child=_leave_the_runtime)
