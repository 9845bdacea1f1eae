"""Refuses an optimizer that would give other weights tensor by tensor than it gives in one call for all of them.

The trial takes a few steps on some of its parameters, with made-up values, and leaves the optimizer as it was.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .lazy import Lazy
from .optimizer_calls import CPU, Session, can_stand_in, copy_of
from .optimizer_memory import Entry, Memory, tensors_in
from .parameters import real_data, set_real_data
from .placement import Alias, placement_of
from .skeletons import put_together, take_apart
from .splits import global_shape
from .storages import unobserved
from .world import World

STEPS, MOST_STEPS, IDLE_STEP, RATE = 6, 40, 3, 0.05
MOST_TENSORS, MOST_EXTENT, MOST_ELEMENTS = 12, 7, 1 << 22
DIFFERS = "its steps give other weights tensor by tensor than for all tensors at once"


class Habits(NamedTuple):
    counts_tensors: bool = False  # a tensor's update depends on its place among those with a gradient
    moves_idle: bool = False  # it also changes tensors without one
    keys: frozenset[Any] = frozenset()  # of any parameter's `state`
    common_keys: frozenset[Any] = frozenset()  # of every one's
    state_bytes: float = 0  # for each element of a large tensor, roughly


def _refuse_by_its_form(optimizer: Optimizer) -> None:
    parameters = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    if any(its.default is its.empty and its.kind is its.POSITIONAL_OR_KEYWORD for its in parameters):
        raise ValueError("its step needs a closure, and couples all parameters through it")
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ValueError("it needs sparse gradients, and an engine adds up dense ones")
    in_backward = any(hasattr(optimizer, name) for name in ("fused_backward", "optimizer_dict"))
    if in_backward or any(group.get("gradient_release") for group in optimizer.param_groups):
        raise ValueError("it updates inside backward, before the ranks have added up their gradients")


def _refuse_views(memory: Memory) -> None:
    """Through those, even a trial would change the model."""
    with unobserved():
        parameters = [its for its in memory.parameters.values() if can_stand_in(its)]
        storages = {real_data(its).untyped_storage()._cdata for its in parameters}
        for tensor in tensors_in(list(memory.dicts.values())):
            if isinstance(tensor, Lazy):
                is_view = isinstance(tensor.source, Alias)
            else:
                is_view = type(tensor) is Tensor and tensor.layout == torch.strided and not placement_of(tensor)
                is_view = is_view and tensor.untyped_storage()._cdata in storages
            if is_view and id(tensor) not in memory.parameters:
                raise ValueError("it holds views of the parameters, which their master weights would bypass")


def _choose(optimizer: Optimizer, is_real: bool) -> dict[Tensor, torch.Size]:
    """The two smallest of each kind, in the optimizer's order."""
    kinds: dict[object, list[Tensor]] = {}
    shapes = {}
    for number, group in enumerate(optimizer.param_groups):
        for its in group["params"]:
            if can_stand_in(its) and its.is_floating_point() and its.requires_grad and its.numel():
                shapes[its] = global_shape(its)
                kinds.setdefault((number, its.dim()), []).append(its)
    pairs = [sorted(kind, key=lambda its: shapes[its].numel())[:2] for kind in kinds.values()]
    chosen = sorted([*itertools.chain(*pairs)][:MOST_TENSORS], key=lambda its: shapes[its].numel())
    wanted = {id(its) for n, its in enumerate(chosen) if not is_real or n < 2 or shapes[its].numel() <= MOST_ELEMENTS}
    return {
        its: shape if is_real else torch.Size(min(extent, MOST_EXTENT) for extent in shape)
        for its, shape in shapes.items()
        if id(its) in wanted
    }


class Trial:
    """With `is_real`, the tensors keep their shapes and a copy of their state, as some optimizers need."""

    def __init__(self, optimizer: Optimizer, world: World, device: torch.device, is_real: bool) -> None:
        self.optimizer, self.accelerator, self.device, self.is_real = optimizer, world.accelerator, device, is_real
        self.shapes = _choose(optimizer, is_real)
        self.starts, self.steps = self._values(0), STEPS
        self.ended: list[Entry] = []

    def _values(self, seed: int) -> list[Tensor]:
        random = torch.Generator().manual_seed(seed)
        return [torch.randn(shape, generator=random, device=CPU).to(self.device) for shape in self.shapes.values()]

    def _grads(self, step: int) -> list[Any]:
        """From small to large, so that a limit on any norm comes into play. Once, the first tensor has none."""
        grads = [grad * 10.0 ** ((n + step) % 4 - 1) for n, grad in enumerate(self._values(1 + step))]
        return [None, *grads[1:]] if step == IDLE_STEP and len(grads) > 1 else grads

    def _entry(self, session: Session, parameter: Tensor) -> Entry:
        if not self.is_real:
            return copy_of(session.blanks.get(id(parameter), {}))
        tensors: list[Tensor] = []
        skeleton = take_apart(session.found.get(id(parameter), {}), tensors, session.memory.packages)
        copies = [its.clone().to(self.device) if its.dim() else its.clone() for its in tensors]
        return put_together(skeleton, copies, session.memory.packages, self.device)

    @contextlib.contextmanager
    def _started(self) -> Iterator[tuple[Session, list[Entry]]]:
        with self.accelerator.fork_rng(), Session(self.optimizer, self.device) as session:
            for group in self.optimizer.param_groups:
                if isinstance(rate := group.get("lr"), Tensor):
                    rate.clamp_(min=RATE)
                elif isinstance(rate, int | float):
                    group["lr"] = max(rate, RATE)
            if hasattr(self.optimizer, "train"):
                session.run("train")
            yield session, [self._entry(session, parameter) for parameter in self.shapes]

    def together(self, factor: float = 1) -> tuple[list[Tensor], bool]:
        """The weights after plain steps, and whether those drew random numbers. `factor` scales the first tensor."""
        with self._started() as (session, entries):
            for n, (parameter, start, entry) in enumerate(zip(self.shapes, self.starts, entries, strict=True)):
                set_real_data(parameter, start * (1 if n else factor))
                session.memory.take(parameter)
                session.memory.put(parameter, entry)
            before = self.accelerator.random_state()
            for step in range(self.steps):
                for n, (parameter, grad) in enumerate(zip(self.shapes, self._grads(step), strict=True)):
                    parameter.grad = grad if n or grad is None else grad * factor
                session.run("step")
            is_random = not all(map(torch.equal, before, self.accelerator.random_state()))
            return [real_data(parameter) for parameter in self.shapes], is_random

    def apart(self, habits: Habits) -> list[Tensor]:
        """As the owners would step them."""
        weights = [start.clone() for start in self.starts]
        with self._started() as (session, self.ended):
            for step in range(self.steps):
                grads, memory = self._grads(step), Memory(self.optimizer)
                moving = [its for its, grad in zip(self.shapes, grads, strict=True) if grad is not None]
                with Session(self.optimizer, self.device) as inner:
                    for n, (parameter, grad) in enumerate(zip(self.shapes, grads, strict=True)):
                        if grad is not None or habits.moves_idle:
                            others = moving if habits.counts_tensors else []
                            self.ended[n] = inner.call("step", parameter, weights[n], grad, self.ended[n], others)
                memory.apply(inner.merged.changes)
            for entry in self.ended:
                take_apart(entry, [], session.memory.packages)
        return weights

    def _match(self, found: list[Tensor], expected: list[Tensor], skipped: int = 0) -> bool:
        triples = list(zip(found, expected, self.starts, strict=True))[skipped:]
        return all((a - b).nan_to_num().norm() <= 1e-5 * (b - start).nan_to_num().norm() for a, b, start in triples)

    def _described(self, habits: Habits) -> Habits:
        states = [entry.get((("state",), False), {}) for entry in self.ended]
        keys = [frozenset(state) for state in states if isinstance(state, dict)] or [frozenset()]
        shape, entry = max(zip(self.shapes.values(), self.ended, strict=True), key=lambda pair: pair[0].numel())
        size = float(sum(its.itemsize for its in tensors_in(entry) if its.shape == shape))
        if (
            getattr(getattr(self.optimizer, "args", None), "optim_bits", 0) == 8
            or "bit" in type(self.optimizer).__name__
        ):
            size = 0  # it shrinks the state of larger tensors than these
        return habits._replace(keys=frozenset().union(*keys), common_keys=keys[0].intersection(*keys), state_bytes=size)

    def judge(self, expected: list[Tensor], is_random: bool) -> Habits:
        if all(map(torch.equal, expected, self.starts)) and self.steps < MOST_STEPS:
            self.steps = MOST_STEPS  # it may collect gradients before its first update
            return self.judge(*self.together())
        if all(map(torch.equal, expected, self.starts)):
            raise ValueError("its step does not change the parameters in its groups")
        if not self._match(self.together(factor=100)[0], expected, skipped=1):
            raise ValueError("it couples all parameters: the update of one depends on the values of another")
        failures = []
        for moves_idle, counts_tensors in itertools.product((False, True), repeat=2):
            try:
                if self._match(self.apart(habits := Habits(counts_tensors, moves_idle)), expected):
                    return self._described(habits)
                failures.append(DIFFERS)
            except Exception as error:
                is_ours = type(error) in (ValueError, TypeError)
                failures.append(str(error) if is_ours else f"a trial step for one tensor failed with {error!r}")
        if is_random and failures[0] == DIFFERS:  # its draws fall to other tensors, which is as right
            return self._described(Habits())
        raise ValueError(failures[0])


def try_out(optimizer: Optimizer, world: World, device: torch.device) -> Habits:
    """Raises ValueError with the reason."""
    _refuse_by_its_form(optimizer)
    _refuse_views(Memory(optimizer))
    if not _choose(optimizer, is_real=False):
        return Habits()
    # One that compiles its step would do so for the trial's shapes too.
    with torch.compiler.set_stance("force_eager"), torch.enable_grad():
        for is_real in (False, True):
            trial = Trial(optimizer, world, device, is_real)
            try:
                expected = trial.together()
            except Exception as error:
                if is_real:
                    raise ValueError(f"a trial step failed with {error!r}") from error
            else:
                break
        return trial.judge(*expected)
