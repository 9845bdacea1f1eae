"""The gradients of an accumulation window: collecting them, showing them as `param.grad`, and dropping them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ._library import GRADIENT, RunCounts, call
from .edits import agree
from .lazy import Fetched, Lazy
from .parameters import real_grad, set_real_grad, take_real_grad
from .placement import Placement, placement_of
from .rendezvous import Place
from .state import Slot, State
from .storages import unobserved

_seeds: list[float] = []  # what the backward passes in progress have multiplied their losses by
_requires_grad = operator.attrgetter("requires_grad")


def is_in_backward() -> bool:
    return bool(_seeds)


class Gradient(Fetched):
    """Averaged over the ranks, and without the loss scale."""

    def __init__(self, window: Window, placement: Placement) -> None:
        self.window, self.placement, self.generation = window, placement, window.generation

    def _slot(self) -> Slot:
        if self.generation != self.window.generation:
            raise RuntimeError(
                f"this gradient of {self.placement.name} went with a step or a zero_grad; clone it before that"
            )
        return self.placement.home

    def read(self) -> Tensor:
        return self._slot().request(GRADIENT).to(self.placement.stand_in)

    def write(self, whole: Tensor) -> None:
        self.window.state.world.rendezvous.meet(Place.EDIT_STATE)
        self.window.replace(self._slot(), whole)


def _take_gradient(reference: weakref.ref[Any], parameter: Tensor) -> None:
    """The garbage collector cannot see through a hook, so one that held the placement would keep its engine."""
    placement: Any = reference()
    window, slot = placement.window, placement.home
    if window.lacks_plan and not (slot.trainable and slot.fits()) and any(parameter is p for p in window._optimized()):
        return
    if (grad := take_real_grad(parameter)) is None or not slot.trainable:
        return
    if not _seeds:
        raise RuntimeError(
            f"{placement.name} got a gradient in a pass that its engine did not see begin; start the pass with "
            "engine.backward(loss), tensor.backward() or torch.autograd.backward, looked up after importing zerocast"
        )
    # The pass may be another engine's, with another loss scale.
    window._hand_in(placement, grad, (window.seed or window._own_seed()) / _seeds[-1])


class Window:
    def __init__(self, state: State) -> None:
        self.state, self.rendezvous = state, state.world.rendezvous
        self.handed: set[Placement] = set()  # those for which this rank has handed in a gradient
        self.assigned: set[Placement] = set()  # their `grad` is a tensor that the caller has put there
        self.cleared: set[Placement] = set()  # their `grad` was set to None
        self.learners: set[Placement] = set()  # some rank may have handed in a gradient for them
        self.unplanned: list[Tensor] = []  # parameters that keep their own gradient until a new plan has room for it
        self.unplanned_seed, self.lacks_plan = 0.0, False
        self.losses: list[tuple[Callable[[], float], float]] = []  # each with its factor
        self.awaits_step = self.has_own_backward = False  # since the last step, whether or not that updated
        self.generation, self.seed = 0, 0.0
        self.passes = 0  # of its own, since the last step
        self.carried_scale = 0.0  # of gradients that a scaled pass has left outside the model, since the last step
        self.hooks: list[Any] = []
        self.parameters: dict[Placement, Tensor] = {}

    def attach(self) -> None:
        self.parameters = {slot.placement: slot.parameter for slot in self.state.slots}
        for slot in self.state.slots:
            placement, parameter = slot.placement, slot.parameter
            placement.window, wanted = self, parameter.requires_grad
            if wanted or slot.trainable:
                parameter.requires_grad_(True)  # PyTorch takes no hook otherwise
                hook = parameter.register_post_accumulate_grad_hook(
                    functools.partial(_take_gradient, weakref.ref(placement))
                )
                parameter.requires_grad_(wanted)
                placement.last_hook = hook
                self.hooks.append(hook)

    def detach(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.hooks, self.parameters = [], {}
        for slot in self.state.slots:
            slot.placement.window = slot.placement.last_hook = None

    def _own_seed(self) -> float:
        self.seed = self.seed or call.backward_seed(self.state.handle)
        return self.seed

    def _hand_in(self, placement: Placement, grad: Tensor, factor: float) -> None:
        self.awaits_step = True
        self.handed.add(placement)
        placement.home.hand_in(grad if factor == 1 else grad.float() * factor)

    def _end_pass(self) -> None:
        if self.seed:
            self.seed = 0
            call.end_backward(self.state.handle, self.state.world.stream())

    @contextlib.contextmanager
    def backward(self, scale: float = 0) -> Iterator[float]:
        """Gives what to multiply the loss by. The pass may reach the models of other engines too. One that comes with
        its `scale` is the script's own, and belongs to every engine that it reaches."""
        states: list[Any] = list(self.rendezvous.members.values())
        for state in states:
            state.window.lacks_plan = not state.planner.update_for_pass(is_in_graph=True)
        for state in states:
            state.window.catch_up()
            if state.window.lacks_plan and not state.window.unplanned:
                for parameter in state.window._optimized():
                    set_real_grad(parameter, None)  # it is from before the optimizer had the parameter
            state.window._note_learners()
        if not scale:
            self._count_pass()
        _seeds.append(scale or self._own_seed())
        try:
            yield _seeds[-1]
        finally:
            seed = _seeds.pop()
            for state in states:
                state.window._keep_unplanned(seed)
                if scale and (state.window.seed or state.window.unplanned):
                    state.window._count_pass()
                state.window._end_pass()

    def _count_pass(self) -> None:
        self.awaits_step = self.has_own_backward = True
        self.passes += 1

    def micro_batches(self) -> int:
        """That this rank has run in the window. Where no step has come between them, each pass is one."""
        stepped = self.state.counts().micro_batches
        return stepped + min(self.passes, 1) if stepped else self.passes

    def _note_learners(self) -> None:
        with unobserved():
            self.learners.update(itertools.compress(self.parameters, map(_requires_grad, self.parameters.values())))

    def _optimized(self) -> list[Tensor]:
        return [parameter for group in self.state.planner.groups for parameter in group["params"]]

    def _keep_unplanned(self, seed: float) -> None:
        if self.lacks_plan:
            self.unplanned = [parameter for parameter in self._optimized() if real_grad(parameter) is not None]
            self.unplanned_seed, self.lacks_plan = seed, False
            self.awaits_step |= bool(self.unplanned)

    def take_unplanned(self) -> list[tuple[Tensor, Tensor]]:
        taken = [(parameter, grad) for parameter in self.unplanned if (grad := real_grad(parameter)) is not None]
        while self.unplanned:
            set_real_grad(self.unplanned.pop(), None)
        return taken

    def hand_in_unplanned(self, taken: list[tuple[Tensor, Tensor]]) -> None:
        for parameter, grad in taken:
            placement = placement_of(parameter)
            if not (placement and placement.home.trainable and placement.shape == grad.shape):
                raise RuntimeError(
                    f"{getattr(placement, 'name', 'a parameter')} got a gradient in a pass that some ranks skipped, "
                    "and was frozen or replaced before the step; make that change after the step"
                )
            self._hand_in(placement, grad, self._own_seed() / self.unplanned_seed)
        self._end_pass()

    def catch_up(self) -> None:
        """Tells the runtime what the caller has done to the gradients. It waits for other ranks only if they may
        have something to say."""
        self.rendezvous.reconcile()
        cleared, self.cleared = self.cleared, set()
        if cleared and self.awaits_step:
            self._forget(cleared)
        for slot in self.state.slots if self.assigned else ():
            if slot.placement in self.assigned and (grad := real_grad(slot.parameter)) is not None:
                set_real_grad(slot.parameter, None)
                self._hand_in(slot.placement, grad, self._own_seed() * self.state.mean_micro_batches())
        self.assigned.clear()
        if not _seeds:
            self._end_pass()

    def _forget(self, placements: set[Placement]) -> None:
        self.rendezvous.meet(Place.EDIT_STATE)
        slots = self.state.slots
        flags = self.state.world.largest([slot.placement in placements for slot in slots])
        for slot in (slot for slot, flag in zip(slots, flags, strict=True) if flag):
            slot.write(slot.placement.stand_in.new_zeros(()).expand(slot.shape), GRADIENT)
            slot.set_counts(has_gradient=False)
            self.handed.discard(slot.placement)
            self.learners.discard(slot.placement)

    def replace(self, slot: Slot, whole: Tensor) -> None:
        """Collective."""
        world = self.state.world
        values = agree(world, f"the gradient of {slot.name}", whole, slot.shape, whole.dtype, holders=slot.holders)
        # A parameter that no rank has used must stand still, also after its zeros were clipped.
        if world.largest([slot.placement in self.handed or bool(values.any())])[0]:
            slot.write(values, GRADIENT)
            self.handed.add(slot.placement)

    def gradient_of(self, placement: Placement) -> Tensor | None:
        if _seeds or not self.awaits_step or not placement.home.trainable or placement in self.cleared:
            return None
        if placement not in self.handed and placement not in self.learners:
            return None
        return Lazy.make(Gradient(self, placement), placement.stand_in, placement.device)

    def takes(self, placement: Placement, values: Tensor | None) -> bool:
        """For `param.grad = values`. False leaves it to PyTorch."""
        if _seeds or not placement.home.trainable:
            return False
        if values is None:
            if not self.cleared:
                self.uncleared = {s.placement for s in self.state.slots if s.trainable and s.parameter.requires_grad}
            self.cleared.add(placement)
            self.uncleared.discard(placement)
            if not self.uncleared:
                self.zero_grad()
            return False
        if not self.awaits_step:
            self.assigned.add(placement)
            return False
        source = values.source if isinstance(values, Lazy) and not values.view_of else None
        self.cleared.discard(placement)
        if not (isinstance(source, Gradient) and source.placement is placement):  # as after `param.grad /= 2`
            if values.shape != placement.shape:
                raise RuntimeError(f"the gradient of {placement.name} must have the shape {list(placement.shape)}")
            Gradient(self, placement).write(values.clone() if isinstance(values, Lazy) else values)
        return True

    def zero_grad(self) -> None:
        """Makes no rank wait. The ranks reconcile before their next gradients."""
        self.rendezvous.note_zero_grad(self.state.number, self.awaits_step, self.has_own_backward)
        for placement in self.assigned:
            set_real_grad(placement.parameter, None)
        self.assigned.clear()
        if self.awaits_step:
            self.close()
        self.cleared.clear()

    def drop(self, restarts: bool) -> None:
        """Collective. Gradients that only another engine's backward left do not restart the count of micro-batches."""
        handle = self.state.handle
        call.get_run_counts(handle, counts := RunCounts())
        call.zero_grads(handle, self.state.world.stream())
        if not restarts:
            call.set_run_counts(handle, counts)
        self.close()

    def end_micro_batch(self) -> None:
        self.awaits_step = self.has_own_backward = False
        self.generation += 1
        self.passes, self.carried_scale = 0, 0

    def close(self) -> None:
        self.end_micro_batch()
        self.take_unplanned()
        self.handed.clear()
        self.learners.clear()
        self.losses.clear()


class ZeroGrad:
    """Takes the place of a module's or an optimizer's own, which finds no gradients on a rank that skipped backward."""

    def __init__(self, owner: Any, window: Window) -> None:
        self.owner, self.window = owner, window
        vars(owner)["zero_grad"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.window.zero_grad()
        type(self.owner).zero_grad(self.owner, *args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (type(self.owner).zero_grad, self.owner)

    def remove(self) -> None:
        vars(self.owner).pop("zero_grad", None)
