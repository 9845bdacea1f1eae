"""Stage 3: gathers a unit when one of its weights is wanted, and lets the model read it where the runtime put it.

One unit at a time is in the runtime's pool. It stays there until another is wanted, and what is still needed of it
then is copied out. Module hooks only make this fast: they spare forward the overrides of a parameter at rest.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import saved_weights
from ._library import call
from .placement import Memory, Placement, Spare
from .storages import CAN_MOVE, uncompiled, unobserved
from .units import ROOT, external_parameters, read_by

if TYPE_CHECKING:
    from .state import Slot, State


NO_UNIT = -1


class Gatherer:
    """Its calls are made within `unobserved`."""

    def __init__(self, state: State) -> None:
        self.state, self.unit = state, NO_UNIT
        self.tensors: dict[int, tuple[int, ...]] = {}  # of each unit, the sharded ones
        self.addresses: tuple[int, ...] = ()  # of those of the unit in the pool
        # Like layers take turns at the same addresses, so they share their tensors, which then stay in the CPU's cache.
        self.spares: dict[tuple[torch.Size, torch.dtype], dict[int, Spare]] = {}
        self.in_pool: list[Slot] = []
        self.kept: dict[Placement, None] = {}  # whole, in memory of their own

    def add(self, slot: Slot) -> None:
        tensors = self.tensors.get(slot.unit, ())
        slot.position, self.tensors[slot.unit] = len(tensors), (*tensors, slot.index)
        slot.spares = self.spares.setdefault((slot.shape, slot.dtype), {})

    def borrow(self, slot: Slot) -> Tensor:
        """Valid until the next call."""
        if self.unit != slot.unit:
            self.release(slot.unit)
        return slot.borrow(self.addresses[slot.position])

    def turn_to(self, unit: int) -> None:
        if self.unit != unit:
            self.release(unit)

    def fetch(self, slots: Iterable[Slot]) -> None:
        """Those of them that are not whole yet."""
        for slot in slots:
            if (placement := slot.placement).values is not None:
                continue
            if self.unit != slot.unit:
                self.release(slot.unit)
            address = self.addresses[slot.position]
            if CAN_MOVE:
                spare = slot.spares.pop(address, None)
                placement.enter_pool(spare or slot.new_spare(address), address)
            else:
                placement.point_at(slot.borrow(address).clone(), Memory.OWN)
            self.in_pool.append(slot)

    def release(self, wanted: int = NO_UNIT) -> None:
        """Turns to another unit, or to none. The runtime needs the latter before it changes any weight."""
        for slot in self.in_pool:
            if not slot.placement.drop_from_pool(slot.spares):
                self.kept[slot.placement] = None
        for placement in list(self.kept):
            if placement.is_needed():
                placement.leave_pool()
            else:
                placement.drop()
                del self.kept[placement]
        self.in_pool = []
        if self.unit != wanted:
            held, self.unit, state = self.unit, NO_UNIT, self.state
            self.addresses = call.switch_unit(
                state.handle, held, wanted, self.tensors.get(wanted, ()), state.world.stream()
            )
            self.unit = wanted


class Use:
    """Has some weights of one unit whole between `enter` and `leave`, which nest."""

    def __init__(self, state: State, slots: list[Slot]) -> None:
        self.state = state
        self.slots, self.placements, self.depth = slots, [slot.placement for slot in slots], 0

    def _end_uses(self) -> None:
        for placement in self.placements:
            placement.uses -= 1
            if not placement.uses:
                placement.parameter.__class__ = placement.resting_class

    def _begin_uses(self) -> None:
        state = self.state
        keeps_step = state.is_in_lockstep and not all(placement.uses for placement in self.placements)
        for placement in self.placements:
            placement.uses += 1
            placement.parameter.__class__ = placement.whole_class
        try:
            if keeps_step and not (state.world.is_forked or state.weights_are_away):
                state.gatherer.turn_to(self.slots[0].unit)
            if state.gathers_exactly and not (state.world.is_forked or state.weights_are_away):
                state.gatherer.fetch(self.slots)
            else:
                for slot in self.slots:
                    slot.placement.load(through=slot)
        except BaseException:
            self._end_uses()
            raise

    def enter(self) -> bool:
        """The result is for `leave`."""
        if not self.depth:
            with unobserved():
                self._begin_uses()
        self.depth += 1
        return saved_weights.push(self.placements)

    def leave(self, pushed: bool) -> None:
        if pushed:
            saved_weights.pop()
        self.depth -= 1
        if not self.depth:
            self._end_uses()
            for slot in self.slots if self.state.is_lossy else ():
                with unobserved():
                    slot.refuse_lossy_edit()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        pushed = self.enter()
        try:
            yield
        finally:
            self.leave(pushed)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For a use that outlasts the unit's turn in the pool."""
        with unobserved():
            self._begin_uses()
        try:
            for placement in self.placements:
                placement.leave_pool()
            yield
        finally:
            self._end_uses()


class Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[nn.Module, list[tuple[Use, bool]]]] = []


# The hooks find their work here, so that a copy of a module, which has the same hooks, is not served by them.
_uses: dict[int, list[Use]] = {}
_calls = Calls()


def take_uses(state: State) -> dict[int, list[Use]]:
    return {key: _uses.pop(key) for key, uses in list(_uses.items()) if uses[0].state is state}


def put_uses_back(uses: dict[int, list[Use]]) -> None:
    _uses.update(uses)


def is_in_forward() -> bool:
    return bool(_calls.stack)


def modules_using(placement: Placement) -> set[int]:
    return {id(module) for module, entered in _calls.stack if any(placement in use.placements for use, _ in entered)}


@uncompiled
def _before_forward(module: nn.Module, _: Any) -> None:
    if uses := _uses.get(id(module)):
        _calls.stack.append((module, entered := []))
        for use in uses:
            if not use.slots:
                continue
            if torch._C._is_tracing():
                raise RuntimeError(
                    f"TorchScript cannot gather {use.slots[0].name}, which is sharded; trace copy.deepcopy(model)"
                )
            entered.append((use, use.enter()))


@uncompiled
def _after_forward(module: nn.Module, *_: Any) -> None:
    if (stack := _calls.stack) and stack[-1][0] is module:
        for use, pushed in reversed(stack.pop()[1]):
            use.leave(pushed)


def call_with_weights(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Also where the module's hooks have not run, as when backward runs its forward again."""
    if ((stack := _calls.stack) and stack[-1][0] is module) or id(module) not in _uses:
        return forward(*args, **kwargs)
    try:
        _before_forward(module, args)
        return forward(*args, **kwargs)
    finally:
        _after_forward(module)


def _find_uses(root: nn.Module, state: State, paths: list[str], layers: Collection[int]) -> dict[nn.Module, list[Use]]:
    """Which weights each module has whole during its forward. One without any still shows that a forward is running."""
    sharded = {slot.parameter: slot for slot in state.slots if not slot.resident}
    uses: dict[nn.Module, list[Use]] = {}

    def add(module: nn.Module, slots: list[Slot]) -> None:
        by_unit: dict[int, list[Slot]] = {}
        for slot in sorted(set(slots), key=lambda slot: slot.index):
            by_unit.setdefault(slot.unit, []).append(slot)
        uses.setdefault(module, []).extend(Use(state, its) for its in [*by_unit.values()] or [[]])

    of_layers: dict[nn.Module, list[Slot]] = {}
    for slot in sharded.values():
        if slot.unit in layers:
            of_layers.setdefault(root.get_submodule(paths[slot.unit]), []).append(slot)
    for module in root.modules() if any(slot.unit not in layers for slot in sharded.values()) else ():
        within = [sharded[its] for its in (*module.parameters(), *external_parameters(module)) if its in sharded]
        if others := [slot for slot in within if slot.unit not in layers]:
            # A use that lasts while another unit is wanted costs a copy. ROOT's weights cannot avoid that, and a
            # wrapper may call the inner model's forward directly, so any way in to them counts.
            own, has_one_unit = set(read_by(module)), len({slot.unit for slot in within}) == 1
            add(module, [its for its in others if has_one_unit or its.parameter in own or paths[its.unit] == ROOT])
    for module, slots in of_layers.items():
        add(module, slots)
    return uses


class UnitHooks:
    def __init__(
        self,
        root: nn.Module,
        state: State,
        paths: list[str],
        layers: Collection[int],
        compiled: Collection[nn.Module] = (),
    ) -> None:
        """A hook within a compiled module would break its graph, and that module has the weights whole already."""
        inner = {its for module in compiled for its in module.modules()}.difference(compiled)
        self.uses = {its: uses for its, uses in _find_uses(root, state, paths, layers).items() if its not in inner}
        self.handles: list[RemovableHandle] = []
        for module, uses in self.uses.items():
            _uses[id(module)] = [*_uses.get(id(module), ()), *uses]
            if _before_forward not in module._forward_pre_hooks.values():
                self.handles += [
                    module.register_forward_pre_hook(_before_forward, prepend=True),
                    module.register_forward_hook(_after_forward, always_call=True),
                ]

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for module in self.uses:
            _uses.pop(id(module), None)
