"""For the parts of a layer that mix tokens, and that Ulysses' exchange cannot serve.

Such a part gets the joined sequence, and its output is cut back, so the layer's norms and MLPs work on a slice.
In a decoder that otherwise runs on whole sequences, each layer also cuts its input and joins its output. Whatever the
decoder does between the layers is then right, and autograd keeps only the slice.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..checkpointing import is_recomputing
from ..mesh import Axis
from ..storages import uncompiled
from ..units import tensors_in
from .sequence_exchange import Slices, lengths_of
from .sequence_survey import is_convolution, parts_of, takes_slices

HOOKS = "_zerocast_sequence_layer"


@dataclass(slots=True)
class Run:
    """One call of a decoder."""

    axis: Axis | None = None  # None if it is not split
    slices: Slices | None = None  # if the decoder itself runs on a slice
    cuts: list[Slices] = field(default_factory=list)  # otherwise, what its layers have made


class _Thread(threading.local):
    run: Run | None = None


thread = _Thread()


@dataclass(slots=True)
class _Visit:
    """One call of a layer. Shapes alone cannot tell a slice from an encoder's states that happen to be as long."""

    slices: Slices
    rows: int
    is_in_whole: bool  # whether the decoder around it has whole sequences
    wholes: list[Tensor] = field(default_factory=list)
    # Which arguments of a part were changed. A recomputation has other tensors, and does the same to them.
    changed: dict[Any, list[Any]] = field(default_factory=dict)
    has_joined: bool = False

    def is_whole(self, tensor: Tensor) -> bool:
        return any(its.data_ptr() == tensor.data_ptr() and its.shape == tensor.shape for its in self.wholes)

    def is_slice(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.dim() < 2 or value.shape[1] != self.slices.length:
            return False
        if not self.is_in_whole:
            return len(value) in (1, self.rows)
        return value.dim() > 2 and len(value) == self.rows and not self.is_whole(value)

    def needs_cut(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == (self.rows, self.slices.total) and self.is_whole(value)

    def cut(self, whole: Tensor) -> Tensor:
        return self.slices.cut(whole).clone()  # a view would keep the whole until backward

    def change(self, part: object, args: Any, kwargs: Any, test: Callable[..., bool], by: Callable[..., Any]) -> Any:
        given = dict(enumerate(args)) | kwargs
        if (call := (id(part), *given)) not in self.changed:
            # Transformers hands the loss's arguments to every part, though none reads them.
            self.changed[call] = [key for key, its in given.items() if key != "shift_labels" and test(its)]
        results: dict[int, Tensor] = {}
        for key in self.changed[call]:
            if id(given[key]) not in results:
                results[id(given[key])] = by(given[key])
        given |= {key: results[id(given[key])] for key in self.changed[call]}
        return tuple(given.pop(place) for place in range(len(args))), given


def _each(output: Any, change: Callable[[int, Any], Any]) -> Any:
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(change(*its) for its in enumerate(output))
    return change(0, output)


class Layer:
    """Its hooks stand outside a checkpoint of the layer's forward, which so keeps only a slice."""

    def __init__(self, module: nn.Module) -> None:
        self.name, self.is_running, self.was_split = type(module).__name__, False, False
        self.visit: _Visit | None = None
        self.due: list[_Visit | None] = []  # the call that backward has reached
        module.register_forward_pre_hook(self._enter, with_kwargs=True)
        module.register_forward_hook(self._leave, prepend=True, always_call=True)
        for part in parts_of(module):
            if not takes_slices(part):
                serves_slices = is_convolution(part)  # attention then has its exchange
                part.register_forward_pre_hook(functools.partial(self._join, serves_slices), with_kwargs=True)
                part.register_forward_hook(functools.partial(self._cut_back, serves_slices))
            elif list(part.children()):
                part.register_forward_pre_hook(self._cut_others, with_kwargs=True)

    @staticmethod
    def on(module: nn.Module) -> None:
        if HOOKS not in vars(module):
            vars(module)[HOOKS] = Layer(module)

    def _refuse(self, reason: str) -> ValueError:
        return ValueError(f"{self.name} cannot be split over sequence ranks: {reason}")

    def _current(self) -> _Visit | None:
        if self.is_running:
            return self.visit
        if not self.was_split or not is_recomputing():
            return None
        if not self.due:
            raise self._refuse("it is recomputed by a reentrant checkpoint around it; pass use_reentrant=False")
        return self.due[0]

    def _reached(self, visit: _Visit | None, _: Tensor) -> None:
        self.due = [visit]

    def _start(self, run: Run, given: list[Any]) -> _Visit | None:
        if not run.axis:
            return None
        hidden = given[0]
        if not isinstance(hidden, Tensor) or hidden.dim() < 3:
            raise self._refuse("its first argument is not [batch, tokens, width]")
        if run.slices:
            return _Visit(run.slices, len(hidden), False)
        if hidden.shape[1] < run.axis.size:
            return None
        run.cuts.append(slices := Slices(run.axis, lengths_of(hidden.shape[1], run.axis.size)))
        return _Visit(slices, len(hidden), True, list(tensors_in(given)))

    @uncompiled
    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        visit = self._start(thread.run, [*args, *kwargs.values()]) if thread.run else self._current()
        self.visit, self.is_running, self.was_split = visit, True, self.was_split or bool(visit)
        if not visit or not visit.is_in_whole:
            return None
        hidden = next(iter(args or kwargs.values()))

        def is_like_hidden(value: Any) -> bool:
            """Some layers have several streams, which their own code adds up."""
            is_per_token = isinstance(value, Tensor) and value.dim() > 2 and value.shape[:2] == hidden.shape[:2]
            return is_per_token and value.shape[-1] == hidden.shape[-1]

        return visit.change(self, args, kwargs, is_like_hidden, visit.cut)

    @uncompiled
    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        visit, self.visit, self.is_running = self.visit, None, False
        if output is None:  # it has raised
            return None
        if visit and visit.is_in_whole:
            if not visit.has_joined:
                raise self._refuse("it mixes tokens in its own forward, and not in a module that it calls")
            joined = visit.change(module, _as_tuple(output), {}, visit.is_slice, visit.slices.join_for_parts)[0]
            output = _each(output, lambda place, _: joined[place])
            visit.wholes.clear()
        if (hidden := _as_tuple(output)[0]).requires_grad:
            hidden.register_hook(functools.partial(self._reached, visit))
        return output

    @uncompiled
    def _join(self, serves_slices: bool, part: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (visit := self._current()) or not (visit.is_in_whole or serves_slices):
            return None
        changed = visit.change(part, args, kwargs, visit.is_slice, visit.slices.join_for_parts)
        if not visit.changed[(id(part), *range(len(args)), *kwargs)]:
            raise self._refuse(f"it gives its {type(part).__name__} nothing of the shape [batch, tokens, width]")
        visit.has_joined = True
        return changed

    @uncompiled
    def _cut_back(self, serves_slices: bool, part: nn.Module, args: Any, output: Any) -> Any:
        """Further results, such as a position bias or the chosen keys, are for other parts that mix tokens."""
        if not (visit := self._current()) or not (visit.is_in_whole or serves_slices):
            return None
        first, *others = _as_tuple(output)
        if not isinstance(first, Tensor) or first.shape[:2] != (visit.rows, visit.slices.total):
            raise self._refuse(f"its {type(part).__name__} does not return [batch, tokens, width]")
        if self.is_running and visit.is_in_whole:
            visit.wholes += tensors_in(others)
        return _each(output, lambda place, its: its if place else visit.cut(its))

    @uncompiled
    def _cut_others(self, part: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Such as the ids by which some experts are chosen."""
        visit = self._current()
        return visit.change(part, args, kwargs, visit.needs_cut, visit.cut) if visit and visit.is_in_whole else None


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return tuple(output) if isinstance(output, tuple | list) else (output,)


def before_pooler(module: nn.Module, args: Any) -> Any:
    return (run.slices.join_for_parts(args[0]), *args[1:]) if (run := thread.run) and run.slices else None
