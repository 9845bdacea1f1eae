"""The ranks of a tensor group each compute a part of one batch. With different ones their sums would mean nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from ..mesh import Axis
from ..storages import uncompiled, unobserved
from ..units import tensors_in

MOST_SAMPLED = 1 << 16  # elements of one tensor, evenly spaced
AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)  # an odd multiplier whose bits look random


def _weighted_sum(tensors: list[Tensor]) -> Tensor:
    """Of their bits, wrapping around. Each position has another odd weight, so order counts."""
    samples = [its.detach().reshape(-1)[:: its.numel() // MOST_SAMPLED + 1] for its in tensors]
    values = torch.cat([its.view(AS_INTEGERS[its.itemsize]).long() for its in samples])
    positions = torch.arange(1, len(values) + 1, device=values.device) * GOLDEN
    return (values * ((positions ^ positions >> 29) * GOLDEN | 1)).sum()


def fingerprint(tensors: list[Tensor], device: torch.device) -> Tensor:
    """One number on the device, for which the host does not wait."""
    number = xxhash.xxh32_intdigest(repr([(its.shape, its.dtype) for its in tensors]).encode())
    dense = [its for its in tensors if its.layout == torch.strided and its.itemsize in AS_INTEGERS and its.numel()]
    if on_host := [its for its in dense if its.is_cpu]:
        number ^= int(_weighted_sum(on_host))
    result = torch.full((), number, dtype=torch.int64, device=device)
    on_device = [its for its in dense if not its.is_cpu and its.device == device]
    return result ^ _weighted_sum(on_device) if on_device else result


class SameBatch:
    """One small all-gather for each forward pass. On a GPU its result is read at the next, or before the update."""

    def __init__(self, axis: Axis, splits_itself: bool) -> None:
        self.axis, self.splits_itself = axis, splits_itself
        self.pending: Callable[[], float] | None = None
        self.is_at_once = True  # the first time, when the shapes are most likely to differ too
        self.depth = 0

    def compare(self, inputs: Any) -> None:
        """Collective within the group."""
        axis = self.axis
        if axis.size == 1 or torch._C._are_functorch_transforms_active():
            return
        self.check()
        # A model that splits itself may be given its own part of the features.
        tensors = [its for its in tensors_in(inputs) if not (self.splits_itself and its.is_floating_point())]
        with unobserved():
            numbers = axis.all_gather(fingerprint(tensors, axis.world.device))
            self.pending = axis.world.accelerator.read_later((numbers != numbers[0]).int().argmax())
        if self.is_at_once:
            self.is_at_once = axis.world.device.type == "cpu"
            self.check()

    def check(self) -> None:
        read, self.pending = self.pending, None
        if read and (other := int(read())):
            raise RuntimeError(
                f"ranks {self.axis.ranks[0]} and {self.axis.ranks[other]} are of one {self.axis.name} group, but were "
                f"given different batches; give all {self.axis.size} the same one: share the data out by "
                "engine.mesh.data.index and .size, and not by rank, and seed them alike"
            )


# The hooks find their work here, so that a copy of a module, which has the same hooks, is not served by them.
_watched: dict[int, SameBatch] = {}


@uncompiled
def _before_forward(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if same := _watched.get(id(module)):
        same.depth += 1
        if same.depth == 1:
            same.compare([args, sorted(kwargs.items())])


@uncompiled
def _after_forward(module: nn.Module, *_: Any) -> None:
    if same := _watched.get(id(module)):
        same.depth = max(0, same.depth - 1)


class BatchHooks:
    """On the model, and on those within it that generate, since a wrapper's `generate` passes its own forward by."""

    def __init__(self, root: nn.Module, same: SameBatch) -> None:
        self.modules = [its for its in root.modules() if its is root or hasattr(type(its), "generate")]
        self.handles = []
        for module in self.modules:
            _watched[id(module)] = same
            if _before_forward not in module._forward_pre_hooks.values():
                self.handles += [
                    module.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True),
                    module.register_forward_hook(_after_forward, always_call=True),
                ]

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()
        for module in self.modules:
            _watched.pop(id(module), None)
