"""Parameters of which each rank of a tensor or expert group has a slice."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import initial_shards
from ._library import MAX_DIMS, call
from .batches import as_bytes
from .initial_shards import InitialShard
from .mesh import Axis
from .placement import Memory, placement_of
from .storage_types import PACKED
from .storages import unobserved


@dataclass(frozen=True)
class Split:
    """How a global tensor is cut along `dim`. `sections` has the global lengths of parts that are packed there, such
    as a gate and an up projection; a slice then has its share of each."""

    axis: Axis
    dim: int
    sections: tuple[int, ...] = ()

    def _scaled(self, shape: torch.Size, length: int) -> torch.Size:
        return torch.Size([*shape[: self.dim], length, *shape[self.dim + 1 :]])

    def global_shape(self, of_slice: torch.Size) -> torch.Size:
        return self._scaled(of_slice, of_slice[self.dim] * self.axis.size)

    def slice_shape(self, of_whole: torch.Size) -> torch.Size:
        return self._scaled(of_whole, of_whole[self.dim] // self.axis.size)

    def check(self, shape: torch.Size, name: str) -> None:
        """That a global tensor of this shape can be cut."""
        size, lengths = self.axis.size, self.sections or (shape[self.dim],)
        if self.axis.name not in ("tensor", "expert"):
            raise ValueError(f"{name} cannot be split over the {self.axis.name} axis, only over tensors or experts")
        if sum(lengths) != shape[self.dim] or len(self.period) > MAX_DIMS:
            raise ValueError(
                f"{name} has the shape {list(shape)}, so its dimension {self.dim} cannot consist of the sections "
                f"{list(lengths)}; they must fill it, and repeat after at most {MAX_DIMS}"
            )
        if any(length % size for length in lengths):
            works = [n for n in range(1, 2 * size + 1) if not any(length % n for length in lengths)]
            raise ValueError(
                f"{size} {self.axis.name} ranks do not divide {' + '.join(map(str, lengths))}, which is dimension "
                f"{self.dim} of {name}; degrees that do are {', '.join(map(str, works))}"
            )

    def _parts(self, tensor: Tensor, dim: int, ranks: int = 1) -> tuple[Tensor, ...]:
        """One for each section of the period, with the repeats along `dim`, since there may be thousands of those."""
        if not self.sections:
            return (tensor.unsqueeze(dim),)
        lengths = [length // ranks for length in self.period]
        return tensor.unflatten(dim, (len(self.sections) // len(lengths), -1)).split(lengths, dim + 1)

    def slices(self, whole: Tensor) -> Tensor:
        """Those of all members, stacked."""
        dim = self.dim + 1
        cut = [part.unflatten(dim, (self.axis.size, -1)).movedim(dim, 0) for part in self._parts(whole, self.dim)]
        return (torch.cat(cut, dim + 1) if len(cut) > 1 else cut[0]).flatten(dim, dim + 1)

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's slice, as a new contiguous tensor."""
        dim = self.dim + 1
        mine = [part.chunk(self.axis.size, dim)[self.axis.index] for part in self._parts(whole, self.dim)]
        return torch.cat(mine, dim).flatten(self.dim, dim).contiguous()

    def join(self, slices: Tensor) -> Tensor:
        """The inverse of `slices`."""
        dim = self.dim + 1
        joined = [part.movedim(0, dim).flatten(dim, dim + 1) for part in self._parts(slices, dim, self.axis.size)]
        return (torch.cat(joined, dim) if len(joined) > 1 else joined[0]).flatten(self.dim, dim).contiguous()

    def gather(self, mine: Tensor) -> Tensor:
        """Collective within the group. The global tensor, on the rank's device."""
        return self.join(self.axis.all_gather(mine.to(self.axis.world.device)))

    @functools.cached_property
    def period(self) -> tuple[int, ...]:
        """The fewest sections that give all by repeating, which is how the runtime takes them."""
        count = len(self.sections)
        runs = (self.sections[:length] for length in range(1, count + 1))
        return next((run for run in runs if run * (count // len(run)) == self.sections), ())

    def declare(self, spec: Any, packing: int = 1) -> None:
        """Fills in a zc_tensor_spec, of which an element holds `packing` of the tensor's."""
        spec.axis, spec.axis_dim = getattr(call, f"AXIS_{self.axis.name.upper()}"), self.dim
        spec.sections = [length // self.axis.size // packing for length in self.period]


def split_of(parameter: Tensor) -> Split | None:
    return vars(parameter).get("_zerocast_split")


def holders_of(parameter: Tensor) -> Axis | None:
    """The ranks that have the same slice, unless all have the same values."""
    return split.axis.holders if (split := split_of(parameter)) else None


def global_shape(parameter: Tensor) -> torch.Size:
    return split.global_shape(parameter.shape) if (split := split_of(parameter)) else parameter.shape


def mark_split(parameter: Tensor, split: Split) -> None:
    """For a parameter that is this rank's slice already."""
    vars(parameter)["_zerocast_split"] = split


def mark_partial(parameter: Tensor) -> None:
    """For a parameter that is not split, but whose gradient is the sum of what the ranks of a tensor group compute."""
    vars(parameter)["_zerocast_partial"] = True


def is_partial(parameter: Tensor) -> bool:
    return "_zerocast_partial" in vars(parameter)


def _slice_from_first(whole: Tensor, split: Split) -> Tensor:
    """Collective within the group, whose first member hands out the slices. `initialize` then takes those of rank 0's
    group, so ranks need not have been seeded alike."""
    axis, shape = split.axis, split.slice_shape(whole.shape)
    sent = split.slices(whole.to(axis.world.device)).contiguous() if axis.index == 0 else None
    mine = axis.scatter(None if sent is None else as_bytes(sent), shape.numel() * whole.itemsize, source=0)
    return mine.view(whole.dtype).view(shape).to(whole.device)


def split_parameter(parameter: Tensor, split: Split, name: str = "a parameter") -> None:
    """Collective. The same object becomes this rank's slice, so optimizers and ties keep it."""
    if split.axis.size == 1:
        return
    split = Split(split.axis, split.dim % parameter.dim(), tuple(split.sections) if len(split.sections) > 1 else ())
    if former := split_of(parameter):
        if former != split:
            raise ValueError(f"{name} cannot be split in two ways: it is cut as {former} already, and not as {split}")
        return
    placement = placement_of(parameter)
    home = placement.home if placement else None
    if parameter.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values; load them, or build under zero.Init")
    if hasattr(parameter, "quant_state") and not hasattr(parameter, PACKED):
        raise ValueError(f"{name} is quantized, so it cannot be split over {split.axis.name} ranks; use stage 3 alone")
    if home and not isinstance(home, InitialShard):
        raise ValueError(f"{name} belongs to an engine, so it cannot be split; split it before initialize")
    split.check(parameter.shape, name)
    parameter.grad = None
    if not home:
        parameter.data = _slice_from_first(parameter.data, split)
    else:
        with unobserved():
            if initial_shards.forget(placement):
                initial_shards.write_all([home], [placement], [placement.load()], root=0)
            mine = split.cut(initial_shards.read_all([home])[0])
            placement.point_at(None, Memory.NONE)
            placement.edited = placement.is_kept = False
            placement.describe(mine.shape, mine.dtype, placement.device)
            home.holders = split.axis.holders
            home.write(mine)
    mark_split(parameter, split)
