"""The optimizer's `state`, as lazy tensors over the shards that the runtime holds.

Whatever else the caller puts there, by `load_state_dict` or by hand, moves into the runtime before the next update.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._library import FIRST_MOMENT
from .edits import agree
from .initial_shards import InitialShard, SpillFile
from .lazy import Fetched, Lazy, stand_in
from .placement import Placement
from .rendezvous import Place
from .state import Slot, State
from .storages import unobserved

STEP = "step"
NO_ENTRY: dict[str, Any] = {}
REPLACED = "has been replaced since; copy.deepcopy a state_dict that is to outlast that"
DESTROYED = (
    "went with its engine; call the optimizer's state_dict before destroy to keep it, or state.clear() to start afresh"
)


class Part(Fetched):
    """One entry of one parameter's state."""

    def __init__(self, owner: OptimizerState, placement: Placement, name: str) -> None:
        self.owner, self.placement, self.name = owner, placement, name
        self.shard: InitialShard | None = None  # while no engine has it
        self.count: Tensor | None = None  # likewise
        self.is_gone = ""

    def _check(self) -> None:
        if self.is_gone:
            raise RuntimeError(f"the optimizer's {self.name} of {self.placement.name} {self.is_gone}")

    def read(self) -> Tensor:
        self._check()
        if self.name == STEP:
            updates = self.placement.home.counts().updates if self.count is None else self.count
            return torch.tensor(float(updates), device="cpu")
        whole = self.shard.read() if self.shard else self.owner.read(self.placement.home, self.name, alone=True)
        return whole.to(self.placement.device)

    def write(self, whole: Tensor) -> None:
        if self.count is not None:
            self.count = whole.clone()
        elif self.name == STEP:
            self.placement.home.set_counts(updates=int(whole))
        elif self.shard:
            self.shard.write(whole)
        else:
            self.owner.state.world.rendezvous.meet(Place.EDIT_STATE)
            self.owner.write(self.placement.home, self.name, whole)


class OptimizerState:
    def __init__(self, state: State, optimizer: Any) -> None:
        self.state, self.optimizer, self.was_exported = state, optimizer, False
        self.of_other_stages: dict[Placement, dict[str, Any]] = {}
        self.shown: dict[Placement, dict[str, Any]] = {}
        self.describe([], counts_steps=False, offset=0)

    def describe(self, names: list[str], counts_steps: bool, offset: float) -> None:
        """For a new plan. `offset` is what the runtime leaves out of each value, as of Adagrad's sum."""
        self.names, self.offset = names, offset
        self.keys = [STEP] * counts_steps + names
        self.slots = (
            [slot for slot in self.state.slots if slot.trainable and slot.original is slot] if self.keys else []
        )

    def entry(self, slot: Slot) -> dict[str, Any]:
        return (
            self.optimizer.state[slot.parameter]
            if slot.is_here
            else self.of_other_stages.setdefault(slot.placement, {})
        )

    def peek(self, slot: Slot) -> dict[str, Any]:
        """Without making an entry."""
        return self.optimizer.state.get(slot.parameter, {}) if slot.is_here else self.entry(slot)

    def part_of(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"there is no optimizer state {name!r}; the names are {', '.join(self.names) or 'none'}")
        return FIRST_MOMENT + self.names.index(name)

    def read(self, slot: Slot, name: str, alone: bool = False) -> Tensor:
        whole = slot.request(self.part_of(name)) if alone else slot.read(self.part_of(name))
        return whole.add_(self.offset) if self.offset else whole

    def write(self, slot: Slot, name: str, whole: Tensor | None) -> None:
        """Collective. Ranks of other pipeline stages pass None."""
        part, what = self.part_of(name), f"the optimizer's {name} of {slot.name}"
        values = agree(
            self.state.world,
            what,
            None if whole is None else whole.float(),
            slot.shape,
            torch.float32,
            holders=slot.holders,
        )
        if values.numel() != slot.shape.numel():
            raise ValueError(f"{what} has the shape {list(values.shape)}, but the parameter has {list(slot.shape)}")
        slot.write(values - self.offset if self.offset else values, part)

    def show(self, slot: Slot, names: Any) -> None:
        placement, entry = slot.placement, self.entry(slot)
        shown = self.shown.setdefault(placement, {})
        for name in names:
            if name not in shown:
                place = torch.device("cpu") if name == STEP else placement.device
                like = stand_in(torch.Size() if name == STEP else slot.shape, torch.float32, torch.device("meta"))
                shown[name] = Lazy.make(Part(self, placement, name), like, place)
            entry[name] = shown[name]

    def show_updated(self) -> None:
        """As in PyTorch, a parameter has state from its first update on, and under Adagrad from the start."""
        for slot in self.slots:
            if len(self.shown.get(slot.placement, ())) < len(self.keys) and (
                "sum" in self.keys or slot.counts().updates
            ):
                self.show(slot, self.keys)

    def _is_changed(self, slot: Slot, name: str) -> bool:
        return self.peek(slot).get(name) is not self.shown.get(slot.placement, {}).get(name)

    def has_changes(self) -> bool:
        for slot in self.slots:
            entry, shown = self.peek(slot), self.shown.get(slot.placement, NO_ENTRY)
            for name in self.keys:
                if entry.get(name) is not shown.get(name):
                    return True
        return False

    def _hide(self, slot: Slot, name: str, reason: str) -> None:
        if (lazy := self.shown.get(slot.placement, {}).pop(name, None)) is not None:
            lazy.source.is_gone = reason

    def _take_in(self, slot: Slot, name: str) -> None:
        world, value = self.state.world, self.peek(slot).get(name) if slot.is_here else None
        part = value.source if isinstance(value, Lazy) and not value.view_of else None
        whole = None if value is None else torch.as_tensor(value.fetch() if isinstance(value, Lazy) else value)
        is_there = world.largest([whole is not None])[0]
        if name == STEP:
            slot.set_counts(updates=world.largest([0 if whole is None else int(whole)])[0])
        else:
            if slot.is_here and whole is None:
                whole = torch.full(slot.shape, self.offset, dtype=torch.float32, device="cpu")
            self.write(slot, name, whole)
            if STEP not in self.keys:  # SGD only needs to know whether it has begun
                slot.set_counts(updates=is_there)
        self._hide(slot, name, REPLACED)
        if isinstance(part, Part) and (part.placement, part.name) == (slot.placement, name):
            part.owner, part.shard, part.count = self, None, None  # earlier state_dicts follow it to the new plan
            self.shown.setdefault(slot.placement, {})[name] = value
        if is_there:
            self.show(slot, [name])
        else:
            self.peek(slot).pop(name, None)

    def take_in_changes(self) -> None:
        """Collective."""
        pairs = [(slot, name) for slot in self.slots for name in self.keys]
        flags = self.state.world.largest([self._is_changed(slot, name) for slot, name in pairs])
        for (slot, name), is_changed in zip(pairs, flags, strict=True):
            if is_changed:
                self._take_in(slot, name)

    def forget(self, reason: str = REPLACED) -> None:
        """The runtime's state has been replaced, or is about to go."""
        for slot in self.slots:
            for name in self.keys:
                self._hide(slot, name, reason)

    def shard(self, file: SpillFile | None) -> None:
        """Collective. Moves the state out of the runtime. The next plan takes it in, like any that it finds."""
        for slot in self.slots:
            shown = self.shown.pop(slot.placement, {})
            for name in (name for name in self.keys if name in shown):
                part = shown[name].source
                with unobserved():
                    if name == STEP:
                        part.count = part.read()
                    else:
                        part.shard = slot.new_shard(self.read(slot, name), file)

    def install_hooks(self) -> list[Any]:
        """PyTorch would round the loaded state to the parameter's type, and the runtime keeps it in fp32."""
        arrays: dict[Any, dict[str, Any]] = {}

        def note_export(*_: Any) -> None:
            self.was_exported = True

        def set_aside(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            rest = dict(saved["state"])
            arrays.clear()
            for number, parameter in zip(numbers, parameters, strict=False):
                if number in rest:
                    arrays[parameter] = {key: value for key, value in rest[number].items() if key in self.names}
                    rest[number] = {key: value for key, value in rest[number].items() if key not in self.names}
            return saved | {"state": rest}

        def put_back(optimizer: Any) -> None:
            while arrays:
                parameter, entry = arrays.popitem()
                optimizer.state[parameter].update(entry)

        return [
            self.optimizer.register_state_dict_post_hook(note_export),
            self.optimizer.register_load_state_dict_pre_hook(set_aside),
            self.optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
        ]
