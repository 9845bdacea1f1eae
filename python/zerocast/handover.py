"""A model that goes to a second engine, and comes back.

A parameter has one engine at a time. The former one is set aside: what it has besides the weights moves into initial
shards, and the runtime's engine ends. When it next trains or saves, it sets the other aside in turn.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._library import GRADIENT, RunCounts, call
from .initial_shards import InitialShard, SpillFile
from .placement import placement_of

if TYPE_CHECKING:
    from .state import State


@dataclass
class Progress:
    """What one plan leaves to the next, besides the weights and the optimizer's state. The keys are ids."""

    parameters: list[Tensor]  # held, so that their ids stay theirs
    masters: dict[int, InitialShard | None]
    gradients: dict[int, InitialShard]
    counts: RunCounts
    batch: tuple[int, int]  # the samples of a micro-batch, and of a step

    @staticmethod
    def take(state: State, file: SpillFile | None) -> Progress:
        """Collective."""
        world = state.world
        masters: dict[int, InitialShard | None] = {}
        gradients = {}
        handed = world.largest([slot.placement in state.window.handed for slot in state.slots])
        for slot, has_gradient in zip(state.slots, handed, strict=True):
            if has_gradient:
                gradients[id(slot.parameter)] = slot.new_shard(slot.read(GRADIENT), file)
            if slot.trainable:
                is_own_master = slot.dtype == torch.float32
                masters[id(slot.parameter)] = None if is_own_master else slot.new_shard(slot.read(), file)
        call.await_checkpoint(state.handle)
        info, counts, parameters = state.describe(), state.counts(), [slot.parameter for slot in state.slots]
        return Progress(parameters, masters, gradients, counts, (info.micro_batch_size, info.batch_size))

    def put_into(self, state: State) -> None:
        """Collective. The new plan has taken the masters already."""
        info, (micro_batch, batch) = state.describe(), self.batch
        if self.batch != (info.micro_batch_size, info.batch_size):
            if batch % (micro_batch * info.replicas):
                raise ValueError(f"since a recovery, {info.replicas} ranks do not divide the batch; set another")
            call.set_batch(state.handle, micro_batch, batch // micro_batch // info.replicas)
        call.set_run_counts(state.handle, self.counts)
        state.window.handed.clear()
        for slot in state.slots:
            gradient = self.gradients.pop(id(slot.parameter), None)
            if gradient and slot.trainable and gradient.shape == slot.shape:
                slot.write(gradient.read(), GRADIENT)
                state.window.handed.add(slot.placement)


def take_from_engines(parameters: Iterable[Tensor]) -> None:
    """Collective. Sets aside every engine that has one of them."""
    homes: list[Any] = [getattr(placement_of(parameter), "home", None) for parameter in parameters]
    for state in dict.fromkeys(home.state for home in homes if hasattr(home, "state")):
        state.engine._set_aside()
