"""Stage 3: gathers a unit when one of its weights is wanted, and lets the model read it where the runtime put it.

One unit at a time is in the runtime's pool. It stays there until another is wanted, and what is still needed of it
then is copied out. Module hooks only make this fast: they spare a unit's forward the overrides of a parameter at rest.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import saved_weights
from ._library import call
from .placement import Memory, Placement
from .storages import CAN_MOVE, uncompiled, unobserved
from .units import external_parameters

if TYPE_CHECKING:
    from .state import Slot, State


NO_UNIT = -1


class Gatherer:
    """Its calls are made within `unobserved`."""

    def __init__(self, state: State) -> None:
        self.state, self.unit = state, NO_UNIT
        self.tensors: dict[int, tuple[int, ...]] = {}  # of each unit, the sharded ones
        self.addresses: dict[int, int] = {}  # of those of the unit in the pool
        self.in_pool: list[Slot] = []
        self.kept: dict[Placement, None] = {}  # whole, in memory of their own

    def borrow(self, slot: Slot) -> Tensor:
        """Valid until the next call."""
        if self.unit != slot.unit:
            self.release(slot.unit)
        return slot.borrow(self.addresses[slot.index])

    def fetch(self, slot: Slot) -> None:
        values = self.borrow(slot)
        slot.placement.point_at(*((values, Memory.POOL) if CAN_MOVE else (values.clone(), Memory.OWN)))
        self.in_pool.append(slot)

    def release(self, wanted: int = NO_UNIT) -> None:
        """The runtime needs this before it changes any weight."""
        for slot in self.in_pool:
            if slot.placement.memory is Memory.POOL and not slot.placement.is_needed():
                slot.give_back()
            else:
                self.kept[slot.placement] = None
        for placement in list(self.kept):
            if placement.is_needed():
                placement.leave_pool()
            else:
                placement.drop()
                del self.kept[placement]
        self.in_pool = []
        if self.unit != wanted:
            held, self.unit, tensors = self.unit, NO_UNIT, self.tensors.get(wanted, ())
            addresses = call.switch_unit(self.state.handle, held, wanted, tensors, self.state.world.stream())
            self.unit, self.addresses = wanted, dict(zip(tensors, addresses, strict=True))


class Unit:
    """Has its weights whole between `enter` and `leave`, which nest."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots, self.placements, self.depth = slots, [slot.placement for slot in slots], 0

    def _end_uses(self, placements: list[Placement]) -> None:
        for placement in placements:
            placement.uses -= 1
            if not placement.uses:
                placement.parameter.__class__ = placement.resting_class

    def enter(self) -> bool:
        """The result is for `leave`."""
        if not self.depth:
            with unobserved():
                for count, slot in enumerate(self.slots):
                    try:
                        slot.placement.begin_use(through=slot)
                    except BaseException:
                        self._end_uses(self.placements[:count])
                        raise
        self.depth += 1
        return saved_weights.push(self.placements)

    def leave(self, pushed: bool) -> None:
        if pushed:
            saved_weights.pop()
        self.depth -= 1
        if not self.depth:
            self._end_uses(self.placements)
            for slot in self.slots if self.slots[0].state.is_lossy else ():
                with unobserved():
                    slot.refuse_lossy_edit()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        pushed = self.enter()
        try:
            yield
        finally:
            self.leave(pushed)


class Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[nn.Module, list[tuple[Unit, bool]]]] = []


# The hooks find their units here, so that a copy of a module, which has the same hooks, is not served by them.
_units: dict[int, list[Unit]] = {}
_calls = Calls()


def take_units(state: State) -> dict[int, list[Unit]]:
    return {key: _units.pop(key) for key, units in list(_units.items()) if units[0].slots[0].state is state}


def put_units_back(units: dict[int, list[Unit]]) -> None:
    _units.update(units)


def is_in_forward() -> bool:
    return bool(_calls.stack)


@uncompiled
def _before_forward(module: nn.Module, _: Any) -> None:
    if units := _units.get(id(module)):
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise RuntimeError(
                f"TorchScript cannot gather {units[0].slots[0].name}, which is sharded; trace copy.deepcopy(model)"
            )
        _calls.stack.append((module, entered := []))
        for unit in units:
            entered.append((unit, unit.enter()))


@uncompiled
def _after_forward(module: nn.Module, *_: Any) -> None:
    if _calls.stack and _calls.stack[-1][0] is module:
        for unit, pushed in reversed(_calls.stack.pop()[1]):
            unit.leave(pushed)


class UnitHooks:
    def __init__(self, root: nn.Module, paths: list[str], slots: Iterable[Slot]) -> None:
        self.units: dict[nn.Module, list[Unit]] = {}
        gathered: dict[int, list[Slot]] = {}
        for slot in slots:
            if not slot.resident:
                gathered.setdefault(slot.unit, []).append(slot)
        for number, members in gathered.items():
            unit, mine = Unit(members), {slot.parameter for slot in members}
            # A wrapper may call the inner model's forward directly, so any way in to the root's weights counts.
            doors = (
                [root.get_submodule(paths[number])]
                if paths[number]
                else [m for m in root.modules() if not mine.isdisjoint((*m.parameters(), *external_parameters(m)))]
            )
            for module in doors:
                self.units.setdefault(module, []).append(unit)
        self.handles: list[RemovableHandle] = []
        for module, units in self.units.items():
            _units[id(module)] = [*_units.get(id(module), ()), *units]
            if _before_forward not in module._forward_pre_hooks.values():
                self.handles += [
                    module.register_forward_pre_hook(_before_forward, prepend=True),
                    module.register_forward_hook(_after_forward, always_call=True),
                ]

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for module in self.units:
            _units.pop(id(module), None)
