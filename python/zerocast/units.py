"""Cuts a module into units, and at stage 3 has each unit's weights whole while forward or backward needs them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ._library import call
from .homes import fill
from .state import Slot, State

ALIGNMENT = 128
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_leaf(module: nn.Module) -> bool:
    return vars(module).get("_z3_leaf", False)


def external_parameters(module: nn.Module) -> list[nn.Parameter]:
    return vars(module).get("_zerocast_external", [])


def _unit_modules(module: nn.Module, path: str, classes: Collection[str]) -> Iterator[tuple[str, nn.Module]]:
    """The modules of the named classes; without names, the members of the outermost lists of layers."""
    for name, child in () if is_leaf(module) else module.named_children():
        is_layer = isinstance(module, CONTAINERS) and type(child).forward is not nn.Module.forward
        is_unit = is_leaf(child) or (type(child).__name__ in classes if classes else is_layer)
        if is_unit:
            yield path + name, child
        if classes or not is_unit:
            yield from _unit_modules(child, f"{path}{name}.", classes)


def find_units(root: nn.Module, classes: Collection[str]) -> dict[str, dict[str, nn.Parameter]]:
    """Each parameter goes to the innermost unit around all its uses. The root, named "", has the rest."""
    if unknown := set(classes) - {type(module).__name__ for module in root.modules()}:
        raise ValueError(f"unit_classes names {', '.join(sorted(unknown))}, but the model has no such module")
    paths = ["", *(path for path, _ in _unit_modules(root, "", classes))]
    units: dict[str, dict[str, nn.Parameter]] = {path: {} for path in paths}
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in root.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for path, module in root.named_modules(remove_duplicate=False):
        for parameter in external_parameters(module):
            names.get(parameter, []).append(f"{path}.")
    for parameter, uses in names.items():
        if not parameter.is_floating_point():
            continue
        path = uses[0]
        while path and not (path in units and all(use.startswith(f"{path}.") for use in uses)):
            path = path.rpartition(".")[0]
        units[path][uses[0]] = parameter
    return {path: parameters for path, parameters in units.items() if parameters}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name) for name in value.__dataclass_fields__])


class Unit:
    """Autograd keeps views of the weights from forward. So they always return to one storage, which is emptied in
    between, and the runtime's pool only stages them."""

    def __init__(self, state: State, slots: list[Slot]) -> None:
        self.state, self.slots, self.holds = state, slots, 0
        sizes = [-(-slot.shape.numel() // ALIGNMENT) * ALIGNMENT for slot in slots]
        with torch.inference_mode(False):
            flat = torch.empty(sum(sizes), dtype=state.dtype, device=state.world.device)
            self.views = [
                part[: slot.shape.numel()].view(slot.shape) for slot, part in zip(slots, flat.split(sizes), strict=True)
            ]
        self.storage, self.bytes = flat.untyped_storage(), flat.nbytes
        self.empty_storage()

    def empty_storage(self) -> None:
        self.storage.resize_(0)

    def hold(self) -> None:
        if not self.holds:
            handle, number, stream = self.state.handle, self.slots[0].unit, self.state.world.stream()
            call.acquire(handle, number, stream)
            self.storage.resize_(self.bytes)
            for slot, view in zip(self.slots, self.views, strict=True):
                view.copy_(slot.borrow())
                if not slot.lent:
                    fill(slot.parameter, view)
            call.release(handle, number, stream)
        self.holds += 1

    def let_go(self) -> None:
        self.holds -= 1
        if not self.holds:
            for slot in self.slots:
                if not slot.lent:
                    fill(slot.parameter, None)
            self.empty_storage()


@dataclass(eq=False)
class Visit:
    """One forward call of a unit, between two ticks of a clock."""

    unit: Unit
    start: int
    end: int = 0


class Gatherer:
    """Backward runs later nodes first. So on reaching a visit, it is done with all that began after that one ended."""

    def __init__(self, root: nn.Module, paths: list[str], state: State) -> None:
        self.clock = itertools.count()
        self.in_forward: list[tuple[nn.Module, Visit]] = []
        self.in_backward: dict[Visit, int] = {}  # with the graph task that needed it
        self.hooks: list[RemovableHandle] = []
        gathered: dict[int, list[Slot]] = {}
        for slot in state.slots:
            if not slot.resident:
                gathered.setdefault(slot.unit, []).append(slot)
        for number, slots in gathered.items():
            unit, mine = Unit(state, slots), {slot.parameter for slot in slots}
            # A wrapper may call the inner model's forward directly, so any way in to the root's weights counts.
            doors = (
                [
                    module
                    for module in root.modules()
                    if not mine.isdisjoint((*module.parameters(), *external_parameters(module)))
                ]
                if not paths[number]
                else [root.get_submodule(paths[number])]
            )
            for module in doors:
                self._watch(module, unit)

    def _watch(self, module: nn.Module, unit: Unit) -> None:
        def before(*_: Any) -> None:
            self._finish_inner_passes()
            unit.hold()
            self.in_forward.append((module, Visit(unit, next(self.clock))))

        def after(_: nn.Module, inputs: Any, output: Any) -> Any:
            if not self.in_forward or self.in_forward[-1][0] is not module:
                return None
            visit = self.in_forward.pop()[1]
            visit.end = next(self.clock)
            if (
                unit.holds == 1
                and isinstance(output, Tensor)
                and output.untyped_storage()._cdata == unit.storage._cdata
            ):
                output = output.clone()  # a view of the weights, which are about to go
            self._await_backward(visit, inputs, output)
            unit.let_go()
            return output

        self.hooks += [
            module.register_forward_pre_hook(before, prepend=True),
            module.register_forward_hook(after, always_call=True),
        ]

    def _await_backward(self, visit: Visit, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output) if torch.is_grad_enabled() else ():
            # An operation in place on a view would drop the view's own node from the graph.
            for node in (tensor.grad_fn, None if tensor._base is None else tensor._base.grad_fn):
                if node is not None and not any(tensor is given for given in inputs):
                    node.register_prehook(lambda _: self._reach(visit))

    def _reach(self, visit: Visit) -> None:
        if visit not in self.in_backward:
            self._finish_inner_passes()
            task = torch._C._current_graph_task_id()
            self._finish([other for other, its in self.in_backward.items() if its == task and other.start > visit.end])
            visit.unit.hold()
            self.in_backward[visit] = task

    def _finish_inner_passes(self) -> None:
        """A reentrant checkpoint runs a backward pass of its own, under a higher number."""
        task = torch._C._current_graph_task_id()
        self._finish([visit for visit, its in self.in_backward.items() if its > task])

    def _finish(self, visits: list[Visit]) -> None:
        for visit in visits:
            del self.in_backward[visit]
            visit.unit.let_go()

    def end_backward(self) -> None:
        self._finish(list(self.in_backward))
