"""The state of an optimizer that steps whole tensors. Each parameter's entry lives on its owner.

Every rank knows each entry's skeleton, and shows it in the optimizer with lazy tensors. Whatever else the caller puts
there, by `load_state_dict` or by hand, moves to the owner before the next update.
"""

from __future__ import annotations

import itertools
import json
import pickle
from collections.abc import Collection
from operator import is_not
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from . import plain_values
from ._library import DTYPES, SUM, TensorSpec, address_of, bytes_of, call
from .lazy import Fetched, Lazy
from .optimizer_calls import CPU, Merged, blank_of
from .optimizer_memory import Entry, Memory, Path
from .rendezvous import NOTHING, Place
from .skeletons import SCALARS, Skeleton, put_together, take_apart
from .world import World

if TYPE_CHECKING:
    from .state import Slot, State

OWNED_STATE = 12  # as a part that a rank asks for: a tensor of an entry, by its number
SKELETON = "skeleton.json"
REPLACED = "has been replaced since; copy.deepcopy a state_dict that is to outlast that"


class Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    is_counter: bool  # PyTorch's optimizers keep those in host memory

    @staticmethod
    def of(tensor: Tensor) -> Form:
        return Form(tensor.shape, tensor.dtype, not tensor.dim() and tensor.device == CPU)


class Outline(NamedTuple):
    """What all ranks know of an entry."""

    skeleton: Skeleton = ("dict",)
    forms: tuple[Form, ...] = ()
    replaced: tuple[int, ...] = ()  # its tensors that no step has made, so that earlier state_dicts do not follow them

    @staticmethod
    def of(entry: Entry, tensors: list[Tensor], packages: Collection[str]) -> Outline:
        return Outline(take_apart(entry, tensors, packages), tuple(map(Form.of, tensors)))


def _digest(data: bytes | memoryview, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(data, seed) >> 3


def _gather(world: World, mine: bytes, width: int) -> list[bytes]:
    rows = torch.zeros(world.size, -(-width // 8), dtype=torch.int64, device=CPU)
    bytes_of(rows[world.rank]).cast("B")[: len(mine)] = mine
    call.all_reduce(world.handle, address_of(rows), rows.numel(), DTYPES[torch.int64], SUM)
    return [bytes(bytes_of(row)) for row in rows]


class OwnedPart(Fetched):
    """One tensor of an entry."""

    def __init__(self, held: Held, index: int, number: int) -> None:
        self.held, self.index, self.number, self.form, self.is_gone = held, index, number, held.outline.forms[index], ""

    def broadcast(self) -> Tensor:
        """Collective."""
        world, held = self.held.home.state.world, self.held
        whole = torch.empty(self.form.shape, dtype=self.form.dtype, device=world.device)
        if held.owner == world.rank:
            whole.copy_(held.tensors[self.index])
        call.device_broadcast(world.handle, address_of(whole), whole.nbytes, held.owner, world.stream())
        return whole.cpu() if self.form.is_counter else whole

    def read(self) -> Tensor:
        home, state = self.held.home, self.held.home.state
        if self.is_gone:
            raise RuntimeError(f"the optimizer's state of {self.held.name} {self.is_gone}")
        if state.world.is_forked:
            state.check_readable(f"the optimizer's state of {self.held.name}")
        if home.is_detached:
            return self.broadcast()
        return state.world.rendezvous.request(state.number, self.number, OWNED_STATE)

    def write(self, whole: Tensor) -> None:
        world, held = self.held.home.state.world, self.held
        world.rendezvous.meet(Place.EDIT_STATE)
        digest = _digest(bytes_of(whole.cpu().contiguous()), self.number)
        if sum(world.largest([digest, -digest])):
            raise _disagreement(held.name)
        if held.owner == world.rank:
            held.tensors[self.index].copy_(whole)


def _disagreement(name: str) -> RuntimeError:
    return RuntimeError(f"ranks have edited the optimizer's state of {name} differently; make the same edit on all")


class Held:
    """What this rank has of one parameter's entry."""

    def __init__(self, home: OwnedState, slot: Slot, owner: int) -> None:
        self.home, self.parameter, self.name, self.owner = home, slot.parameter, slot.name, owner
        self.outline = Outline()
        self.tensors: list[Tensor] = []  # on the owner
        self.entry: Entry | None = None  # likewise, and with those very tensors, while they are where it needs them
        self.lazies: list[Any] = []
        self.items: list[Any] | None = []  # that it has shown, unless they nest

    def keep(self, entry: Entry) -> Outline:
        self.entry, self.tensors = entry, []
        return Outline.of(entry, self.tensors, self.home.packages)

    def entry_on(self, device: torch.device, counts_there: bool) -> Entry:
        if self.entry is None:
            moved = [
                its if (form.is_counter and not counts_there) or getattr(its, "is_paged", False) else its.to(device)
                for its, form in zip(self.tensors, self.outline.forms, strict=True)
            ]
            self.entry, self.tensors = put_together(self.outline.skeleton, moved, self.home.packages, device), moved
        return self.entry

    def park(self) -> None:
        self.entry, self.tensors = None, [tensor.cpu() for tensor in self.tensors]

    def describe(self, outline: Outline, reason: str = REPLACED) -> None:
        """Gives each tensor its lazy one."""
        former, home, self.lazies = dict(enumerate(self.lazies)), self.home, []
        self.outline = outline._replace(replaced=())
        for index, form in enumerate(outline.forms):
            if index in former and former[index].source.form == form and index not in outline.replaced:
                self.lazies.append(former.pop(index))
                continue
            part = OwnedPart(self, index, next(home.numbers))
            home.parts[part.number], like = part, torch.empty(form.shape, dtype=form.dtype, device="meta")
            self.lazies.append(Lazy.make(part, like, CPU if form.is_counter else home.state.world.device))
        for lazy in former.values():
            lazy.source.is_gone = reason
            del home.parts[lazy.source.number]

    def is_shown(self, entry: Entry) -> bool:
        if self.items is not None and len(items := _items_of(entry)) == len(self.items):  # noqa: SIM102
            if all(first is second for first, second in zip(items, self.items, strict=True)):
                return True
        tensors: list[Tensor] = []
        is_alike = take_apart(entry, tensors, self.home.packages) == self.outline.skeleton
        return is_alike and all(first is second for first, second in zip(tensors, self.lazies, strict=True))


def _items_of(entry: Entry) -> list[Any]:
    return [
        item for value in entry.values() for item in ((*value, *value.values()) if type(value) is dict else (value,))
    ]


class OwnedState:
    def __init__(self, state: State, optimizer: Any) -> None:
        self.state, self.optimizer, self.packages = state, optimizer, Memory(optimizer).packages
        self.held: dict[int, Held] = {}  # by the parameter's id
        self.parts: dict[int, OwnedPart] = {}
        self.numbers = itertools.count()
        self.shared_paths: dict[Path, None] = {}  # what its steps have changed
        self.slots: dict[Slot, int] = {}  # with their owners
        self.is_detached = False  # from an engine that would serve a rank alone

    def describe(self) -> None:
        """For a new plan."""
        self.slots = {}
        for slot in (slot for slot in self.state.slots if slot.trainable and slot.original is slot):
            call.tensor_describe(self.state.handle, slot.index, spec := TensorSpec())
            if spec.owner >= 0:  # an empty tensor has none
                self.slots[slot] = spec.owner
                self.held.setdefault(id(slot.parameter), Held(self, slot, spec.owner)).name = slot.name

    def of(self, slot: Slot) -> Held:
        return self.held[id(slot.parameter)]

    def _show(self, memory: Memory, slot: Slot, outline: Outline) -> None:
        held, device = self.of(slot), self.state.world.device
        held.describe(outline)
        if not slot.is_here:
            return
        former, shown = memory.take(slot.parameter), put_together(outline.skeleton, held.lazies, self.packages, device)
        for table, value in former.items():  # the caller may hold these dicts
            if type(value) is dict and type(shown.get(table)) is dict:
                value.clear()
                value.update(shown[table])
                shown[table] = value
        memory.put(slot.parameter, shown)
        items = _items_of(shown)
        held.items = items if all(type(item) in (Lazy, *SCALARS) for item in items) else None

    def publish(self, outlines: dict[int, Outline], merged: Merged | None = None) -> None:
        """Collective. Each rank tells the new outlines of its entries, by the tensor's index, and what it has changed
        of the shared state. Often all have made the same changes and no outline is new, which takes one round."""
        world, merged = self.state.world, merged or Merged(self.packages)
        digest = _digest(repr(merged.forms).encode())
        mine = pickle.dumps((outlines, merged.forms))
        most, fewest, has_outlines, width = world.largest([digest, -digest, bool(outlines), len(mine)])
        for said in _gather(world, mine, width) if has_outlines or most != -fewest else ():
            theirs, forms = pickle.loads(said)
            outlines |= theirs
            for path, form in forms.items():
                merged.agree(path, form)
        memory = Memory(self.optimizer)
        memory.apply({path: self._rebuilt(form) for path, form in merged.forms.items()} | merged.changes)
        self.shared_paths |= dict.fromkeys(merged.forms)
        for index in sorted(outlines):
            self._show(memory, self.state.slots[index], outlines[index])

    def _rebuilt(self, form: Any) -> Any:
        device, (skeleton, tensors) = self.state.world.device, form
        made = [
            torch.tensor(values, dtype=dtype, device=CPU if is_cpu else device) for dtype, is_cpu, values in tensors
        ]
        return put_together(skeleton, made, self.packages, device)

    def _changed(self, entries: dict[int, Entry]) -> list[bool]:
        return [
            self.of(slot).owner != owner
            or (slot.is_here and not self.of(slot).is_shown(entries.get(id(slot.parameter), {})))
            for slot, owner in self.slots.items()
        ]

    def has_changes(self) -> bool:
        return any(self._changed(Memory(self.optimizer).entries()))

    def _fetch(self, tensor: Tensor, held: Held, owner: int) -> tuple[Any, int]:
        """For the owner, a copy in host memory. And a digest of what the caller has put there."""
        is_owner, part = owner == self.state.world.rank, getattr(tensor, "source", None)
        if isinstance(part, OwnedPart) and not tensor.view_of and not part.is_gone and part.held is held:  # type: ignore[attr-defined]
            if held.owner == owner:
                return held.tensors[part.index] if is_owner else None, part.number
            whole = part.read()
            return whole.cpu() if is_owner else None, part.number
        whole = (tensor.fetch() if isinstance(tensor, Lazy) else tensor).detach().to(CPU, copy=is_owner).contiguous()
        return whole if is_owner else None, _digest(bytes_of(whole))

    def take_in_changes(self) -> None:
        """Collective. After a new plan it also moves entries to their new owners."""
        world, memory = self.state.world, Memory(self.optimizer)
        entries = memory.entries()
        changed = list(itertools.compress(self.slots, world.largest(self._changed(entries))))
        if not changed:
            self.is_detached = False
            return
        tensors: dict[Slot, list[Tensor]] = {slot: [] for slot in changed if slot.is_here}
        found = {
            slot: Outline.of(entries.get(id(slot.parameter), {}), tensors[slot], self.packages) for slot in tensors
        }
        self._agree(changed, {slot: _digest(repr(outline).encode()) for slot, outline in found.items()})
        taken = {slot: [self._fetch(its, self.of(slot), self.slots[slot]) for its in tensors[slot]] for slot in tensors}
        world.rendezvous.meet(Place.EDIT_STATE)  # where ranks of other pipeline stages serve those reads
        self._agree(changed, {slot: _digest(repr([n for _, n in pairs]).encode()) for slot, pairs in taken.items()})
        outlines = {}
        for slot in changed:
            held = self.of(slot)
            memory.take(slot.parameter)  # these dicts may be the caller's own, which must not turn lazy
            held.owner, held.entry, held.tensors = self.slots[slot], None, []
            if held.owner == world.rank:
                held.tensors = [copy for copy, _ in taken[slot]]
                replaced = (n for n, pair in enumerate(zip(tensors[slot], held.lazies, strict=False)) if is_not(*pair))
                outlines[slot.index] = found[slot]._replace(replaced=tuple(replaced))
        self.publish(outlines)
        self.is_detached = False

    def _agree(self, slots: list[Slot], digests: dict[Slot, int]) -> None:
        votes = [sign * digests[slot] if slot in digests else NOTHING for slot in slots for sign in (1, -1)]
        said = self.state.world.largest(votes)
        for slot, most, fewest in zip(slots, said[::2], said[1::2], strict=True):
            if most != -fewest:
                raise _disagreement(slot.name)

    def park(self) -> None:
        """Moves this rank's entries to host memory, until the optimizer next needs them."""
        for held in self.held.values():
            held.park()

    def detach(self) -> None:
        """Before its engine ends, or moves to a new plan."""
        self.is_detached = True
        self.park()

    def forget(self, reason: str) -> None:
        for held in self.held.values():
            held.describe(Outline(), reason)
            held.entry, held.tensors, held.items = None, [], []

    def attachments(self) -> dict[tuple[str, str], Tensor]:
        """For a checkpoint, by the tensor's name and their own."""
        files = {}
        for held in (self.of(slot) for slot, owner in self.slots.items() if owner == self.state.world.rank):
            text = json.dumps(plain_values.encode(held.outline.skeleton, [], f"the optimizer's state of {held.name}"))
            files[held.name, SKELETON] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
            files |= {(held.name, str(index)): tensor for index, tensor in enumerate(held.tensors)}
        return files

    def shared_form(self) -> list[Any]:
        """For a checkpoint, which has the groups already."""
        memory, merged = Memory(self.optimizer), Merged(self.packages)
        paths = [path for path in self.shared_paths if path[0] != "param_groups"]
        merged.add({path: table[path[-1]] for path in paths if path[-1] in (table := memory.dicts.get(path[:-1], {}))})
        return list(merged.forms.items())

    def restore(self, files: dict[tuple[str, str], Tensor], shared: list[Any]) -> None:
        """Collective. A tensor that the checkpoint did not train starts afresh."""
        outlines, merged = {}, Merged(self.packages)
        for slot in (slot for slot, owner in self.slots.items() if owner == self.state.world.rank):
            held = self.of(slot)
            if (text := files.get((slot.name, SKELETON))) is None:
                outline = held.keep(blank_of(held.entry_on(CPU, counts_there=False)))
            else:
                names = itertools.takewhile(files.__contains__, ((slot.name, str(n)) for n in itertools.count()))
                held.entry, held.tensors = None, [files[name] for name in names]
                skeleton = plain_values.decode(json.loads(bytes(bytes_of(text))), held.tensors.__getitem__)
                outline = Outline(skeleton, tuple(map(Form.of, held.tensors)))
            outlines[slot.index] = outline._replace(replaced=tuple(range(len(outline.forms))))
        merged.forms = dict(shared)
        self.publish(outlines, merged)
