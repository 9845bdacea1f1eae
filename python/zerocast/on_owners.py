"""Runs the caller's own optimizer on whole tensors, each on the rank that owns it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer

from . import _library as library
from ._library import Handle, call
from .optimizer_calls import CPU, Merged, Session
from .optimizer_memory import Changes
from .optimizer_trial import try_out
from .optimizers import kind_of
from .owned_state import Outline

if TYPE_CHECKING:
    from .state import Slot, State


class OnOwners:
    def __init__(self, optimizer: Optimizer, state: State, is_offloaded: bool) -> None:
        self.optimizer, self.state, self.kind = optimizer, state, type(optimizer).__name__
        self.device = CPU if is_offloaded else state.world.device
        try:
            self.habits = try_out(optimizer, state.world, self.device)
        except ValueError as error:
            raise ValueError(f"{self.kind} cannot be sharded: {error}") from error
        self.seed = state.world.from_rank_0(torch.initial_seed() >> 2)
        self.callback = self._update  # kept for as long as the runtime calls it
        self.session: Session | None = None
        self.exits = contextlib.ExitStack()
        self._prepare("step")

    def declare(self, model: Handle) -> None:
        call.model_set_tensor_optimizer(model, self.callback, kind_of(self.optimizer), self.habits.state_bytes)

    def _prepare(self, method: str) -> None:
        self.method, self.merged = method, Merged(())
        self.outlines: dict[int, Outline] = {}
        self.moving: list[Tensor] = []
        self.skipped: set[Slot] = set()
        self.failure = b""

    def begin(self) -> None:
        """Collective, before an update."""
        self._prepare("step")
        state, slots = self.state, self.state.optimizer_state.owned.slots
        if self.habits.moves_idle:
            self.updates = {slot: slot.counts().updates for slot in slots}
        if self.habits.counts_tensors:  # a pipeline's batch is still to come, and there all are taken to learn
            flags = state.world.largest(
                [state.pipe_stages > 1 or its.placement in state.window.handed for its in slots]
            )
            self.moving = [slot.parameter for slot, moves in zip(slots, flags, strict=True) if moves and slot.is_here]

    def _open_session(self) -> Session:
        if not self.session:
            self.exits.enter_context(self.state.world.accelerator.fork_rng())
            self.exits.enter_context(torch.autocast(self.device.type, enabled=False))
            self.session = self.exits.enter_context(Session(self.optimizer, self.device))
            self.session.merged.changes, self.session.merged.forms = self.merged.changes, self.merged.forms
            self.merged = self.session.merged
        return self.session

    def end_calls(self) -> None:
        """Once the runtime has returned, also from a failure. The parameters are the model's again."""
        self.session = None
        self.exits.close()

    def _seed(self, slot: Slot, updates: int) -> None:
        """Its draws differ for each tensor and step, whoever the owner is, and leave the script's alone."""
        seed = xxhash.xxh3_64_intdigest(f"{slot.name} {updates}".encode(), self.seed)
        for generator in {torch.default_generator, self.state.world.accelerator.generator()}:
            generator.manual_seed(seed)

    def _update(self, tensor: Any) -> bytes | None:
        try:
            if (slot := self.state.slots[tensor.tensor]) not in self.skipped:
                self._call_for(slot, tensor)
        except BaseException as error:
            library.held_exceptions.append(error)
            self.failure = f"{self.kind}.{self.method} failed with {error!r}".encode()
        return self.failure or None

    def _call_for(self, slot: Slot, tensor: Any) -> None:
        session, held = self._open_session(), self.state.optimizer_state.owned.of(slot)
        device, group = CPU if tensor.on_host else self.state.world.device, self.optimizer.param_groups[slot.group - 1]
        weights = library.borrow(tensor.weights, slot.global_shape, torch.float32, device)
        grad = library.borrow(tensor.grad, slot.global_shape, torch.float32, device) if tensor.grad else None
        entry = held.entry_on(device, counts_there=bool(group.get("fused") or group.get("capturable")))
        self._seed(slot, tensor.updates)
        outline = held.keep(session.call(self.method, slot.parameter, weights, grad, entry, self.moving))
        if outline != held.outline:
            self.outlines[slot.index] = outline

    def _visit(self) -> None:
        """Collective. Calls the method for each tensor that is not skipped, without a gradient."""
        state = self.state
        state.prepare_for_writes()
        try:
            call.visit_owned(state.handle, state.world.stream())
        finally:
            self.end_calls()
        state.count_change(slot.placement for slot in state.slots if slot.trainable and slot not in self.skipped)
        state.refresh()

    def _publish(self) -> None:
        try:
            self.state.optimizer_state.owned.publish(self.outlines, self.merged)
        except ValueError as error:
            raise ValueError(f"{self.kind} cannot be sharded, and its last update is wrong: {error}") from error

    def finish(self) -> None:
        """Collective, after an update that was applied."""
        if self.habits.moves_idle:
            self.skipped = {slot for slot, before in self.updates.items() if slot.counts().updates > before}
            if len(self.skipped) < len(self.updates):
                self._visit()
        self._publish()

    def changes_by(self, mode: str) -> Changes:
        """What `train` or `eval` would note. Trainer calls them for every batch, and mostly they have nothing to do."""
        with Session(self.optimizer, CPU) as session:
            session.run(mode)
            return session.snapshot.rewind()

    def switch_to(self, mode: str, changes: Changes) -> None:
        """Collective. The owners call `train` or `eval`, which so edit the master weights."""
        self._prepare(mode)
        self.merged.add(changes)
        self._visit()
        self._publish()

    def stored_form(self) -> dict[str, Any]:
        owned = self.state.optimizer_state.owned
        return {"of_tensors": owned.attachments(), "shared_state": owned.shared_form()}

    def restore(self, stored: dict[str, Any]) -> None:
        self.state.optimizer_state.owned.restore(stored.get("of_tensors", {}), stored.get("shared_state", []))
