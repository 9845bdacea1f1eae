"""The optimizer's `state`, as lazy tensors over the shards that the runtime holds.

Whatever else the caller puts there, by `load_state_dict` or by hand, moves into the runtime before the next update.
For an optimizer that steps whole tensors, all this is left to `owned_state`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ._library import FIRST_MOMENT, call
from .edits import agree
from .initial_shards import InitialShard, SpillFile
from .lazy import Fetched, Lazy, stand_in
from .on_owners import OnOwners
from .optimizer_calls import CPU, MODES, as_plain
from .optimizers import ConfiguredOptimizer, fused_state, update_rule
from .owned_state import REPLACED, OwnedState
from .placement import Placement
from .rendezvous import Place
from .state import Slot, State
from .storages import unobserved

if TYPE_CHECKING:
    from .own_optimizer import OwnOptimizer

STEP = "step"
# What schedulers, frameworks and other versions of PyTorch add to a group.
ADDED = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "name"}
NO_ENTRY: dict[str, Any] = {}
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


class Kept(NamedTuple):
    """What the runtime keeps for a tensor, under PyTorch's names."""

    names: list[str]  # for each element
    keys: list[str]  # those, and the count of steps
    offset: float  # what it leaves out of each value, as of Adagrad's sum

    @staticmethod
    def of(names: list[str], counts_steps: bool, offset: float) -> Kept:
        return Kept(names, [STEP] * counts_steps + names, offset)


class Replaced:
    """A method of the optimizer's, until `remove`."""

    def __init__(self, optimizer: Any, name: str, method: Any) -> None:
        self.fields, self.name = vars(optimizer), name
        self.fields[name] = method

    def remove(self) -> None:
        self.fields.pop(self.name, None)


def _are_strangers(found: Collection[Any], always: Collection[Any], ever: Collection[Any]) -> bool:
    """Whether these keys lack one that the optimizer always has, and have one that it never has."""
    return bool(set(always) - set(found)) and bool(set(found) - set(ever))


class OptimizerState:
    def __init__(self, state: State, optimizer: Any) -> None:
        self.state, self.optimizer, self.was_exported = state, optimizer, False
        self.of_other_stages: dict[Placement, dict[str, Any]] = {}
        self.shown: dict[Placement, dict[str, Any]] = {}
        self.kept: dict[Slot, Kept] = {}
        self.owned: Any = None  # an OwnedState, for an optimizer that steps whole tensors

    def describe(self, own: OwnOptimizer | None, section: dict[str, Any] | None) -> None:
        """For a new plan. Without the caller's own optimizer, the resolved config's `section` says what runs."""
        slots = [slot for slot in self.state.slots if slot.trainable and slot.original is slot]
        if isinstance(own, OnOwners):
            self.kept, self.owned = {}, self.owned or OwnedState(self.state, self.optimizer)
            self.owned.describe()
            return
        groups = {slot.group for slot in slots}
        muons = {group for group in groups if update_rule(self.optimizer, group) == call.UPDATE_MUON}
        kept = {n: Kept.of(own.names, False, 0) if own else Kept.of(*fused_state(section, n in muons)) for n in groups}
        self.kept, self.owned = {slot: kept[slot.group] for slot in slots if kept[slot.group].keys}, None

    def entry(self, slot: Slot) -> dict[str, Any]:
        return (
            self.optimizer.state[slot.parameter]
            if slot.is_here
            else self.of_other_stages.setdefault(slot.placement, {})
        )

    def peek(self, slot: Slot) -> dict[str, Any]:
        """Without making an entry."""
        return self.optimizer.state.get(slot.parameter, {}) if slot.is_here else self.entry(slot)

    def _part_of(self, slot: Slot, name: str) -> tuple[int, float]:
        """And its offset."""
        names, _, offset = self.kept.get(slot.original) or Kept([], [], 0)
        if name not in names:
            raise ValueError(f"there is no optimizer state {name!r}; the names are {', '.join(names) or 'none'}")
        return FIRST_MOMENT + names.index(name), offset

    def _owned_tensor(self, slot: Slot, name: str) -> Tensor:
        tensors = {key: its for key, its in self.peek(slot).items() if isinstance(its, Tensor)}
        if name not in tensors:
            raise ValueError(f"there is no optimizer state {name!r}; the names are {', '.join(tensors) or 'none'}")
        return tensors[name]

    def read(self, slot: Slot, name: str, alone: bool = False) -> Tensor:
        if self.owned:
            return self._owned_tensor(slot, name).clone()
        part, offset = self._part_of(slot, name)
        whole = slot.request(part) if alone else slot.read(part)
        return whole.add_(offset) if offset else whole

    def write(self, slot: Slot, name: str, whole: Tensor | None) -> None:
        """Collective. Ranks of other pipeline stages pass None."""
        if self.owned and whole is not None:
            lazy = self._owned_tensor(slot, name)
            lazy.copy_(whole.reshape(lazy.shape))
            return
        (part, offset), what = self._part_of(slot, name), f"the optimizer's {name} of {slot.name}"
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
        slot.write(values - offset if offset else values, part)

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
        for slot, (_, keys, _) in self.kept.items():
            if len(self.shown.get(slot.placement, ())) < len(keys) and ("sum" in keys or slot.counts().updates):
                self.show(slot, keys)

    def _is_changed(self, slot: Slot, name: str) -> bool:
        return self.peek(slot).get(name) is not self.shown.get(slot.placement, {}).get(name)

    def has_changes(self) -> bool:
        if self.owned:
            return self.owned.has_changes()
        for slot, kept in self.kept.items():
            entry, shown = self.peek(slot), self.shown.get(slot.placement, NO_ENTRY)
            for name in kept.keys:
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
                whole = torch.full(slot.shape, self.kept[slot].offset, dtype=torch.float32, device="cpu")
            self.write(slot, name, whole)
            if STEP not in self.kept[slot].keys:  # SGD only needs to know whether it has begun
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
        if self.owned:
            self.owned.take_in_changes()
            return
        pairs = [(slot, name) for slot, kept in self.kept.items() for name in kept.keys]
        flags = self.state.world.largest([self._is_changed(slot, name) for slot, name in pairs])
        for (slot, name), is_changed in zip(pairs, flags, strict=True):
            if is_changed:
                self._take_in(slot, name)

    def forget(self, reason: str = REPLACED) -> None:
        """The runtime's state has been replaced, or is about to go."""
        if self.owned and not self.owned.is_detached:
            self.owned.forget(reason)
        for slot, kept in self.kept.items():
            for name in kept.keys:
                self._hide(slot, name, reason)

    def shard(self, file: SpillFile | None) -> None:
        """Collective. Moves the state out of the runtime. The next plan takes it in, like any that it finds."""
        if self.owned:
            self.owned.detach()
        for slot, kept in self.kept.items():
            shown = self.shown.pop(slot.placement, {})
            for name in (name for name in kept.keys if name in shown):
                part = shown[name].source
                with unobserved():
                    if name == STEP:
                        part.count = part.read()
                    else:
                        part.shard = slot.new_shard(self.read(slot, name), file)

    def _refuse_another_kind(self, saved: dict[str, Any]) -> None:
        """A state_dict does not name its optimizer, but the names of its settings and of its state tell."""
        optimizer, own = self.optimizer, self.state.planner.own_optimizer
        if isinstance(own, OnOwners):
            kinds = {(own.habits.common_keys - {STEP}, own.habits.keys)}
            # An optimizer may pack its state for a state_dict, so that is judged only where it is not packed.
            kinds = kinds if type(optimizer).state_dict is torch.optim.Optimizer.state_dict else set()
        else:
            kinds = {(frozenset(kept.names), frozenset(kept.keys)) for kept in self.kept.values()}
        settings = {key for group in optimizer.param_groups for key in group} | ADDED
        groups = [] if isinstance(optimizer, ConfiguredOptimizer) else saved.get("param_groups", ())
        found = [group for group in groups if _are_strangers(group, optimizer.defaults.keys() - ADDED, settings)]
        for entry in (its for key, its in saved.get("state", {}).items() if type(key) is int and isinstance(its, dict)):
            keys = entry.keys() - {STEP}
            found += [entry] if kinds and all(_are_strangers(keys, *kind) for kind in kinds) else []
        if found:
            names = ", ".join(sorted(map(str, found[0].keys() - ADDED)))
            raise ValueError(
                f"this state_dict is another optimizer's than {type(optimizer).__name__}'s, since it has {names}; "
                "nothing was loaded"
            )

    def _load_for_owners(self, saved: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """An optimizer gives the state its parameter's type and device. It belongs in fp32, and not on every GPU."""
        self._refuse_another_kind(saved)
        parameters = {id(its): its for group in self.optimizer.param_groups for its in group["params"]}
        with as_plain(parameters.values(), CPU, keeps_shapes=True) if self.owned else contextlib.nullcontext():
            return type(self.optimizer).load_state_dict(self.optimizer, saved, *args, **kwargs)

    def _switch_to(self, mode: str) -> None:
        planner: Any = self.state.planner
        if not self.owned:
            getattr(type(self.optimizer), mode)(self.optimizer)
        elif changes := planner.own_optimizer.changes_by(mode):
            planner.synchronize(Place.EDIT_STATE)
            planner.own_optimizer.switch_to(mode, changes)

    def install_hooks(self) -> list[Any]:
        """PyTorch would round the loaded state to the parameter's type, and the runtime keeps it in fp32."""
        arrays: dict[Any, dict[str, Any]] = {}

        def note_export(*_: Any) -> None:
            self.was_exported = True

        def set_aside(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
            self._refuse_another_kind(saved)
            numbers = [number for group in saved["param_groups"] for number in group["params"]]
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            rest, names = dict(saved["state"]), {name for kept in self.kept.values() for name in kept.names}
            arrays.clear()
            for number, parameter in zip(numbers, parameters, strict=False):
                if names and number in rest:
                    arrays[parameter] = {key: value for key, value in rest[number].items() if key in names}
                    rest[number] = {key: value for key, value in rest[number].items() if key not in names}
            return saved | {"state": rest}

        def put_back(optimizer: Any) -> None:
            while arrays:
                parameter, entry = arrays.popitem()
                optimizer.state[parameter].update(entry)

        optimizer = self.optimizer
        methods = {mode: functools.partial(self._switch_to, mode) for mode in MODES if hasattr(type(optimizer), mode)}
        return [
            optimizer.register_state_dict_post_hook(note_export),
            optimizer.register_load_state_dict_pre_hook(set_aside),
            optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
            *([Replaced(optimizer, "load_state_dict", self._load_for_owners)] if self.owned else ()),
            *(Replaced(optimizer, mode, method) for mode, method in methods.items()),
        ]
