"""Runs an element-wise optimizer of the caller's on the pieces of the master weights that the runtime hands it.

What it keeps for each element lives in the runtime. The rest, such as counts in a parameter's state, in its group or
in the optimizer itself, must not depend on the data. Each piece sees a copy of that, and one more run after the update,
on stand-ins for all parameters, advances the real thing. A trial refuses one for which this gives other weights.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from . import _library as library
from .lazy import Lazy
from .optimizers import kind_of
from .parameters import LABELS

if TYPE_CHECKING:
    from .state import Slot, State

Entry = dict[Any, Any]
CPU = torch.device("cpu")
MEMBERS = ("params", "param_names")
OFFLOADING = ("offload_states", "reload_states", "empty_partition_cache")
OVERRIDDEN = ("state", "param_groups", "step", "zero_grad", "load_state_dict", "train", "eval", *OFFLOADING)
TRIAL_STEPS, TRIAL_RATE, TRIAL_ELEMENTS = 6, 0.05, 1 << 19


def _copy(value: Any) -> Any:
    if type(value) in (dict, list, tuple, set):
        return {k: _copy(v) for k, v in value.items()} if type(value) is dict else type(value)(map(_copy, value))
    return value.clone() if isinstance(value, Tensor) and not value.requires_grad else value


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first.cpu(), second.cpu())
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or bool(first == second)


def _settings(group: Entry) -> Entry:
    return {key: value for key, value in group.items() if key not in MEMBERS}


def _attributes(optimizer: Optimizer) -> Entry:
    return {name: value for name, value in vars(optimizer).items() if name not in OVERRIDDEN and "_hooks" not in name}


def _common_state(optimizer: Optimizer) -> Entry:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _twin(optimizer: Optimizer, groups: Iterable[tuple[Entry, list[Tensor]]], common: Entry) -> Any:
    """A copy for other parameters, without the caller's hooks."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: OrderedDict() for name in vars(optimizer) if "_hooks" in name})
    vars(twin).update(_copy(_attributes(optimizer)), state=defaultdict(dict, _copy(common)))
    twin.param_groups = [_copy(_settings(group)) | {"params": parameters} for group, parameters in groups]
    return twin


def _step(twin: Any) -> None:
    for group in twin.param_groups if isinstance(twin, torch.optim.Adagrad) else ():  # it makes its state when built
        for weights in (weights for weights in group["params"] if not twin.state[weights]):
            start = torch.full_like(weights, group["initial_accumulator_value"])
            twin.state[weights] = {"step": torch.tensor(0.0), "sum": start}
    with torch.device("cpu") if torch.get_default_device() != CPU else torch.no_grad():
        type(twin).step(twin)


class Member(NamedTuple):
    """A parameter, as far as its optimizer may know it."""

    group: int
    dims: int
    marks: Entry  # its attributes

    @staticmethod
    def of(parameter: Tensor, group: int) -> Member:
        return Member(group, parameter.dim(), {k: v for k, v in vars(parameter).items() if k not in LABELS})

    def shaped(self, flat: Tensor) -> Tensor:
        return flat.view([1] * (self.dims - 1) + [-1])

    def dress(self, weights: Tensor, grad: Tensor | None) -> Tensor:
        vars(weights).update(self.marks)
        weights.requires_grad_().grad = grad
        return weights


class Stepper:
    """One update of an optimizer, in pieces."""

    def __init__(self, optimizer: Optimizer, names: list[str]) -> None:
        self.optimizer, self.names, self.common = optimizer, names, _common_state(optimizer)
        self.results: dict[int, tuple[Entry, Entry]] = {}  # for each tensor, a piece's state and group afterwards

    def _fill(self, entry: Entry, arrays: dict[str, Tensor]) -> Entry:
        return {
            key: arrays[key] if key in arrays and value is not None else _copy(value) for key, value in entry.items()
        }

    def _rest(self, entry: Entry) -> Entry:
        return {key: value is not None if key in self.names else value for key, value in entry.items()}

    def step_piece(self, tensor: int, member: Member, entry: Entry, flats: list[Tensor]) -> None:
        """`flats` are the weights, the gradient and the arrays."""
        weights, grad, *others = map(member.shaped, flats)
        arrays = dict(zip(self.names, others, strict=True))
        piece = member.dress(weights.detach(), grad)
        twin = _twin(self.optimizer, [(self.optimizer.param_groups[member.group], [piece])], self.common)
        if entry:
            twin.state[piece] = self._fill(entry, arrays)
        # The counters are in host memory, and on a GPU only PyTorch's plain kernels take them from there.
        group = twin.param_groups[0]
        kernels = {key: group[key] for key in ("foreach", "fused") if key in group and not piece.is_cpu}
        group.update(dict.fromkeys(kernels, False))
        _step(twin)
        group.update(kernels)
        after = twin.state[piece]
        for target, value in [(weights, piece), *((arrays[name], after.get(name)) for name in self.names)]:
            if value is not None and value.data_ptr() != target.data_ptr():
                target.copy_(value.detach())
        self.results[tensor] = self._rest(after), _settings(twin.param_groups[0])

    def finish(self, members: list[Member], entries: list[Entry], updated: list[bool]) -> list[Entry]:
        """Advances what the pieces had copies of. Returns the new entries, in which an array is True or False."""
        optimizer = self.optimizer
        stand_ins = [
            member.dress(
                member.shaped(torch.ones(2, device=CPU)).clone(),
                member.shaped(torch.ones(2, device=CPU)) if moves else None,
            )
            for member, moves in zip(members, updated, strict=True)
        ]
        groups: list[tuple[Entry, list[Tensor]]] = [(group, []) for group in optimizer.param_groups]
        for member, weights in zip(members, stand_ins, strict=True):
            groups[member.group][1].append(weights)
        twin = _twin(optimizer, groups, self.common)
        for weights, entry in zip(stand_ins, entries, strict=True):
            if entry:
                twin.state[weights] = self._fill(entry, {name: torch.ones_like(weights) for name in self.names})
        _step(twin)
        rests = [self._rest(twin.state.get(weights, {})) for weights in stand_ins]
        for tensor, result in self.results.items():
            if not _same(result, (rests[tensor], _settings(twin.param_groups[members[tensor].group]))):
                raise ValueError("part of its state depends on the data, and is not kept for each element")
        for group, advanced in zip(optimizer.param_groups, twin.param_groups, strict=True):
            group.update(
                {key: value for key, value in _settings(advanced).items() if not _same(value, group.get(key, ...))}
            )
        vars(optimizer).update(
            {
                name: value
                for name, value in _attributes(twin).items()
                if not _same(value, vars(optimizer).get(name, ...))
            }
        )
        optimizer.state.update(_common_state(twin))
        return rests


def _trial_shapes(optimizer: Optimizer) -> list[tuple[Member, torch.Size]]:
    """For each group, a small tensor of each kind that it has. And the largest, since sizes often choose the method."""
    kinds: dict[object, tuple[Member, torch.Size]] = {}
    members = [(Member.of(p, n), p.shape) for n, group in enumerate(optimizer.param_groups) for p in group["params"]]
    for member, shape in members:
        kinds.setdefault((member.group, member.dims, *member.marks), (member, torch.Size(min(n, 7) for n in shape)))
    largest, shape = max(members, key=lambda pair: pair[1].numel())
    extents = list(shape)
    while math.prod(extents) > TRIAL_ELEMENTS:
        extents[extents.index(max(extents))] //= 2
    return [*kinds.values(), (largest, torch.Size(extents))]


def _array_names(entries: Iterable[tuple[Tensor, Entry]]) -> list[str]:
    names = set()
    for weights, entry in entries:
        for name, value in entry.items():
            if isinstance(value, Tensor) and value.numel() > 1:
                if value.shape != weights.shape or value.dtype != torch.float32:
                    raise ValueError(f"its {name} is not one fp32 value for each element of a parameter")
                names.add(name)
    return sorted(names)


def _refuse_lookups(optimizer: Optimizer) -> None:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for name, value in [
        *_attributes(optimizer).items(),
        *(i for g in optimizer.param_groups for i in _settings(g).items()),
    ]:
        items = tree_leaves(
            [*value, value] if isinstance(value, dict) else list(value) if isinstance(value, set) else value
        )
        if any((item if type(item) is int else id(item)) in own for item in items):
            raise ValueError(f"its {name} tells parameters apart, which their pieces would not be")


def _refuse_other_state_when_large(optimizer: Optimizer, names: list[str]) -> None:
    """On the meta device, where the real size costs nothing."""
    number, parameter = max(
        ((n, p) for n, group in enumerate(optimizer.param_groups) for p in group["params"]),
        key=lambda pair: pair[1].numel(),
    )
    if parameter.numel() <= TRIAL_ELEMENTS:
        return
    weights = Member.of(parameter, number).dress(*torch.empty(2, *parameter.shape, device="meta").unbind())
    twin = _twin(optimizer, [(optimizer.param_groups[number], [weights])], _common_state(optimizer))
    try:
        _step(twin)
    except Exception:  # it reads values, which a meta tensor lacks
        return
    if not set(_array_names([(weights, twin.state[weights])])) <= set(names):
        raise ValueError("it keeps other state for large tensors than for small ones")


def _try_out(optimizer: Optimizer) -> list[str]:
    """The names of what it keeps for each element. Raises unless whole tensors and their pieces end up alike."""
    _refuse_lookups(optimizer)
    members, shapes = zip(*(pair for pair in _trial_shapes(optimizer) if pair[1].numel()), strict=True)
    random = torch.Generator().manual_seed(0)
    starts = [torch.randn(shape, generator=random, device=CPU) for shape in shapes]
    grads = [
        [torch.randn(shape, generator=random, device=CPU) * 3.0 ** (n % 4) for n, shape in enumerate(shapes, step)]
        for step in range(TRIAL_STEPS)
    ]
    wholes = [member.dress(start.clone(), None) for member, start in zip(members, starts, strict=True)]
    groups = [
        (
            group | ({"lr": TRIAL_RATE} if "lr" in group else {}),
            [w for m, w in zip(members, wholes, strict=True) if m.group == n],
        )
        for n, group in enumerate(optimizer.param_groups)
    ]
    plain, sharded = (_twin(optimizer, groups, _common_state(optimizer)) for _ in range(2))
    for step_grads in grads:
        for whole, grad in zip(wholes, step_grads, strict=True):
            whole.grad = grad.clone()
        _step(plain)
    names = _array_names((whole, plain.state[whole]) for whole in wholes)
    flats = [[start.flatten().clone(), *torch.zeros(1 + len(names), start.numel(), device=CPU)] for start in starts]
    entries: list[Entry] = [{} for _ in members]
    for step_grads in grads:
        stepper = Stepper(sharded, names)
        for tensor, (member, arrays, grad) in enumerate(zip(members, flats, step_grads, strict=True)):
            arrays[1].copy_(grad.flatten())
            cuts = [min(31, len(arrays[0]) // 3), len(arrays[0]) // 2]
            for pieces in zip(*(array.tensor_split(cuts) for array in arrays), strict=True):
                if len(pieces[0]):
                    stepper.step_piece(tensor, member, entries[tensor], list(pieces))
        rests = stepper.finish(list(members), entries, [True] * len(members))
        entries = [{key: (value or None) if key in names else value for key, value in rest.items()} for rest in rests]
    changes = [(whole.detach() - start).norm() for whole, start in zip(wholes, starts, strict=True)]
    if not any(changes):
        raise ValueError("its step does not change the parameters in its groups")
    for whole, arrays, change in zip(wholes, flats, changes, strict=True):
        if not (whole.detach().flatten() - arrays[0]).norm() <= 1e-5 * change + 1e-6:
            raise ValueError("it does not treat each element on its own")
    _refuse_other_state_when_large(optimizer, names)
    return names


class OnShards:
    def __init__(self, optimizer: Optimizer, state: State) -> None:
        self.optimizer, self.state, self.kind = optimizer, state, type(optimizer).__name__
        try:
            with torch.random.fork_rng([]):
                self.names = _try_out(optimizer)
        except Exception as error:
            reason = error if type(error) is ValueError else f"a trial step failed with {error!r}"
            cure = "remove its is_element_wise, and it steps whole tensors"
            raise ValueError(f"{self.kind} cannot run on flat shards: {reason}; {cure}") from error
        if len(self.names) > library.MAX_STATES:
            raise ValueError(
                f"{self.kind} keeps {len(self.names)} values for each weight; the limit is {library.MAX_STATES}"
            )
        self.lock = threading.Lock()
        self.callback = self._update  # kept for as long as the runtime calls it

    def declare(self, model: library.Handle) -> None:
        library.call.model_set_optimizer(model, self.callback, len(self.names))
        library.call.model_promise(model, library.call.OPTIMIZES_ON_DEVICE)
        library.call.model_name_optimizer(model, kind_of(self.optimizer))

    def end_calls(self) -> None:
        """Its calls leave nothing behind."""

    def _slots(self) -> list[Slot]:
        return [slot for slot in self.state.slots if slot.trainable and slot.original is slot]

    def begin(self) -> None:
        """Before an update."""
        self.slots, self.stepper = self._slots(), Stepper(self.optimizer, self.names)
        self.positions = {slot.index: position for position, slot in enumerate(self.slots)}
        self.members = [Member.of(slot.parameter, slot.group - 1) for slot in self.slots]
        self.entries = [self.state.optimizer_state.peek(slot) for slot in self.slots]
        self.updates = [slot.counts().updates for slot in self.slots]
        for entry in self.entries:
            entry.update({k: v.clone() for k, v in entry.items() if isinstance(v, Lazy) and k not in self.names})

    def _update(self, run: library.OptimizerRun) -> None:
        try:
            addresses = [run.weights, run.grads, *run.state[: len(self.names)]]
            position = self.positions[run.tensor]
            world = self.state.world
            device = world.device if run.on_device else CPU
            with self.lock, world.accelerator.on_stream(run.stream, device) if run.on_device else nullcontext():
                flats = [library.borrow(address, [run.count], torch.float32, device) for address in addresses]
                self.stepper.step_piece(position, self.members[position], self.entries[position], flats)
        except BaseException as error:
            library.held_exceptions.append(error)
            self.state.world.abort(error)

    def finish(self) -> None:
        """After one that was applied."""
        updated = [slot.counts().updates > before for slot, before in zip(self.slots, self.updates, strict=True)]
        try:
            rests = self.stepper.finish(self.members, self.entries, updated)
        except ValueError as error:
            raise ValueError(f"{self.kind} cannot be sharded, and its last update is wrong: {error}") from error
        for slot, rest in zip(self.slots, rests, strict=True):
            self._restore(slot, rest, [name for name in self.names if rest.get(name)])

    def _restore(self, slot: Slot, entry: Entry, arrays: list[str]) -> None:
        if entry:
            self.state.optimizer_state.entry(slot).update(entry | {k: None for k in self.names if k in entry})
            self.state.optimizer_state.show(slot, arrays)

    def stored_form(self) -> dict[str, Any]:
        """For a checkpoint. A None stands for what the runtime holds."""
        entries = {slot.name: self.state.optimizer_state.peek(slot) for slot in self._slots()}
        return {
            "on_shards": {
                name: entry | {key: None for key in self.names if key in entry}
                for name, entry in entries.items()
                if entry
            },
            "optimizer_state": _common_state(self.optimizer),
        }

    def restore(self, stored: dict[str, Any]) -> None:
        for slot in self._slots():
            entry = stored.get("on_shards", {}).get(slot.name, {})
            self._restore(slot, entry, [name for name in self.names if name in entry])
        self.optimizer.state.update(stored.get("optimizer_state", {}))
