"""Calls an optimizer for one tensor at a time.

It is the caller's own object, with the caller's own parameters, so whatever it looks up by their identity or their
place still holds. For the length of a session those parameters are plain tensors. The one that is *present* has its
master weights, its gradient and its entry, and the others have a few elements and no gradient.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .optimizer_memory import Changes, Entry, Memory, Path, Snapshot, describe, tensors_in
from .parameters import LABELS, real_data, set_real_data, set_real_grad, take_real_grad
from .skeletons import take_apart
from .storages import unobserved

CPU = torch.device("cpu")
MODES = ("train", "eval")  # a schedule-free optimizer's, which edit the weights
# What an engine or a scheduler puts in the place of the optimizer's own methods.
REPLACED = ("step", "zero_grad", "load_state_dict", *MODES)


def can_stand_in(parameter: Any) -> bool:
    kind = getattr(type(parameter), "plain_class", type(parameter))
    is_dense = parameter.layout == torch.strided and (kind is Tensor or issubclass(kind, nn.Parameter))
    return is_dense and not parameter.is_meta and not nn.parameter.is_lazy(parameter)


@contextlib.contextmanager
def as_plain(parameters: Collection[Any], device: torch.device, keeps_shapes: bool = False) -> Iterator[None]:
    """The parameters lose their values, and all that tells of an engine. Those that may be trained are fp32."""
    saved = []
    with unobserved():
        usable = tuple(filter(can_stand_in, parameters))
        versions = tuple(parameter._version for parameter in usable)
        sizes = [1 if keeps_shapes else 2 ** sum(extent > 1 for extent in its.shape) for its in usable]
        for parameter, few in zip(usable, torch.ones(sum(sizes), device=device).split(sizes), strict=True):
            kind, marks, shape, values = type(parameter), vars(parameter), parameter.shape, real_data(parameter)
            saved.append((parameter, kind, marks, values, take_real_grad(parameter)))
            parameter.__class__ = getattr(kind, "plain_class", kind)
            parameter.__dict__ = {name: mark for name, mark in marks.items() if name not in LABELS}
            is_spread = keeps_shapes or not shape.numel()
            few = few[0].expand(shape) if is_spread else few.view([min(extent, 2) for extent in shape])
            set_real_data(parameter, few if values.is_floating_point() else few.to(values.dtype))
    try:
        yield
    finally:
        with unobserved():
            for parameter, kind, marks, values, grad in saved:
                set_real_grad(parameter, None)
                set_real_data(parameter, values)
                set_real_grad(parameter, grad)
                parameter.__class__, parameter.__dict__ = kind, marks
            # Their own values have not changed, so neither autograd nor the engine is to find an edit.
            torch._C._autograd._unsafe_set_version_counter(usable, versions)


@contextlib.contextmanager
def _bare(optimizer: Optimizer) -> Iterator[None]:
    """The engine runs the hooks, once for the whole step."""
    fields = vars(optimizer)
    hooks = [name for name in fields if name.startswith("_optimizer_step") and name.endswith("_hooks")]
    saved = {name: fields.pop(name) for name in (*REPLACED, *hooks) if name in fields}
    fields.update({name: OrderedDict() for name in hooks})
    try:
        yield
    finally:
        fields.update(saved)


def blank_of(entry: Entry) -> Entry:
    """What the others see of an entry: marks such as which rule the parameter takes, but no state."""
    blank: Entry = {}
    for table, value in entry.items():
        if isinstance(value, dict):
            has_state = any(True for _ in tensors_in(value))
            blank[table] = {key: item for key, item in value.items() if isinstance(item, bool | str) or not has_state}
        elif isinstance(value, bool | int | float | str):
            blank[table] = value
    return blank


def copy_of(entry: Entry) -> Entry:
    return {table: value.copy() if isinstance(value, dict) else value for table, value in entry.items()}


class Merged:
    """The changes to what is shared. Every call that makes one must make the same."""

    def __init__(self, packages: Collection[str]) -> None:
        self.packages = packages
        self.changes: Changes = {}
        self.forms: dict[Path, Any] = {}  # of those that can travel: a skeleton, and each tensor's facts and values

    def add(self, changes: Changes) -> None:
        for path, value in changes.items():
            self.changes[path] = value
            tensors: list[Tensor] = []
            with contextlib.suppress(TypeError):  # such as a function that it has compiled, which stays on this rank
                skeleton = take_apart(value, tensors, self.packages)
                self.agree(path, (skeleton, [(x.dtype, x.is_cpu, x.tolist()) for x in tensors]))

    def agree(self, path: Path, form: Any) -> None:
        known = self.forms.setdefault(path, form)
        if known != form and repr(known) != repr(form):  # a NaN equals nothing
            raise ValueError(f"it couples all parameters, through its {describe(path)}")


class Session:
    """Within `with`, the optimizer's tables have blanks. It ends with all as it was, and with `merged` to apply."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer, self.device, self.exits = optimizer, device, contextlib.ExitStack()

    def __enter__(self) -> Session:
        with contextlib.ExitStack() as exits:
            exits.enter_context(_bare(self.optimizer))
            self.memory = memory = Memory(self.optimizer)
            exits.enter_context(as_plain(memory.parameters.values(), self.device))
            self.found = memory.entries()
            self.blanks = {key: blank_of(entry) for key, entry in self.found.items() if key in memory.parameters}
            exits.callback(self._refill, [(table, self._clear(table)) for table in memory.dicts.values()])
            self.snapshot, self.merged = Snapshot(memory), Merged(memory.packages)
            exits.callback(self.snapshot.rewind)
            self.show_blanks()
            self.exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.exits.close()

    def _clear(self, table: dict[Any, Any]) -> dict[Any, Any]:
        return {key: table.pop(key) for key in list(table) if self.memory.is_parameter(key)}

    def _refill(self, tables: list[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
        for table, entries in tables:
            self._clear(table)
            table.update(entries)

    def _sizes(self) -> list[int]:
        return [len(table) for table in self.memory.dicts.values()]

    def show_blanks(self) -> None:
        for table in self.memory.dicts.values():
            self._clear(table)
        for key, blank in self.blanks.items():
            if shown := {table: value for table, value in copy_of(blank).items() if value != {}}:
                self.memory.put(self.memory.parameters[key], shown)
        self.sizes = self._sizes()

    def run(self, method: str) -> None:
        function = getattr(type(self.optimizer), method)
        with torch.device("cpu") if torch.get_default_device() != CPU else contextlib.nullcontext():
            (function.__wrapped__ if getattr(function, "hooked", False) else function)(self.optimizer)

    def call(
        self, method: str, parameter: Tensor, weights: Tensor, grad: Tensor | None, entry: Entry, others: list[Tensor]
    ) -> Entry:
        """Returns the new entry. The `others` get a gradient of zeros, for an optimizer that counts them."""
        few, marks, memory = real_data(parameter), vars(parameter).copy(), self.memory
        for other in others:
            other.grad = torch.zeros_like(other)
        parameter.grad = None
        set_real_data(parameter, weights)
        parameter.grad, blank = grad, memory.take(parameter)
        memory.put(parameter, entry)
        self.run(method)
        if not real_data(parameter).is_set_to(weights):
            weights.copy_(real_data(parameter))
        entry = memory.take(parameter)
        self.merged.add(self.snapshot.rewind(parameter, entry))
        lent = {its.untyped_storage()._cdata for its in (weights, grad) if its is not None}
        for tensor in tensors_in(entry):
            if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.untyped_storage()._cdata in lent:
                tensor.data = tensor.clone()  # the next tensor gets that memory
        parameter.grad, parameter.__dict__ = None, marks
        set_real_data(parameter, few)
        memory.put(parameter, blank)
        if self._sizes() != self.sizes:
            self.show_blanks()
        return entry
