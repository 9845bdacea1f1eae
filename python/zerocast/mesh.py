"""This rank's groups along the axes of the mesh, and their collectives, which take their place in the one order."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from ._library import DTYPES, Handle, address_of, call
from .config import loaded
from .world import World

AXES = ("data", "sequence", "expert", "tensor", "pipeline")
# Of each default group of torch.distributed, by size and stride. Engines on one mesh share them.
_process_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, int], Any]] = weakref.WeakKeyDictionary()


def _members(rank: int, size: int, stride: int) -> list[int]:
    first = rank - rank // stride % size * stride
    return [first + index * stride for index in range(size)]


def process_group_of(world: World, size: int, stride: int) -> Any:
    if not distributed.is_initialized():
        raise RuntimeError("a process group needs torch.distributed; do not pass dist_init_required=False")
    made = _process_groups.setdefault(distributed.group.WORLD, {})
    if size < world.size and (size, stride) not in made:
        groups = sorted({tuple(_members(rank, size, stride)) for rank in range(world.size)})
        made[size, stride], _ = distributed.new_subgroups_by_enumeration([list(ranks) for ranks in groups])
    return made.get((size, stride), distributed.group.WORLD)


class Axis:
    """This rank's group along one axis. Two are equal if they have the same name and members."""

    # Only of a tensor or expert axis: the ranks of the whole job that have the same place in their groups as this one.
    holders: Axis | None = None

    def __init__(self, world: World, name: str, config: Handle) -> None:
        self.world, self.name, self.group = world, name, call.Group()
        call.mesh_group(world.handle, config, getattr(call, f"AXIS_{name.upper()}"), self.group)
        self.size: int = self.group.ranks
        self.stride: int = self.group.stride
        self.index: int = self.group.index
        self.ranks = _members(world.rank, self.size, self.stride)
        world.axes = [*(its for its in world.axes if its()), weakref.ref(self)]

    def follow_rank(self) -> None:
        """After a recovery that has kept the job's size. A new rank may have got another place than it began with."""
        self.index = self.group.index = self.world.rank // self.stride % self.size
        self.ranks = _members(self.world.rank, self.size, self.stride)

    def __repr__(self) -> str:
        return f"<{self.name} axis of {self.size}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and (self.name, self.ranks) == (other.name, other.ranks)

    def __hash__(self) -> int:
        return hash((self.name, *self.ranks))

    def __deepcopy__(self, memo: object) -> Axis:
        """A copy of a model is split over the same ranks."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"a model that is split over {self.name} ranks cannot be pickled; save its state_dict(), which is whole"
        )

    def process_group(self) -> distributed.ProcessGroup:
        """For the script's own collectives. Collective, the first time."""
        return process_group_of(self.world, self.size, self.stride)

    def all_reduce_(self, tensor: Tensor, op: str = "sum") -> Tensor:
        if not tensor.is_contiguous():
            return tensor.copy_(self.all_reduce_(tensor.contiguous(), op))
        world, kind = self.world, getattr(call, op.upper())
        call.group_all_reduce(
            world.handle, self.group, address_of(tensor), tensor.numel(), DTYPES[tensor.dtype], kind, world.stream()
        )
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The members' tensors, stacked."""
        stacked = tensor.new_empty((self.size, *tensor.shape))
        stacked[self.index] = tensor.detach()
        return self.all_gather_(stacked)

    def all_gather_(self, stacked: Tensor) -> Tensor:
        """In place, on a contiguous tensor in which each member has filled its own row."""
        if self.size > 1:
            world = self.world
            call.group_all_gather(
                world.handle, self.group, address_of(stacked), stacked.nbytes // self.size, world.stream()
            )
        return stacked

    def scatter(self, flat: Tensor | None, width: int, source: int) -> Tensor:
        """This member's `width` of the bytes that the member `source` gives. The others pass None."""
        sent = torch.empty(0, dtype=torch.uint8, device=self.world.device) if flat is None else flat
        if self.size == 1:
            return sent
        received = [width * (index == source) for index in range(self.size)]
        return self.all_to_all(sent, [width * (self.index == source)] * self.size, received)

    def all_to_all(
        self, tensor: Tensor, send_rows: Sequence[int] | None = None, receive_rows: Sequence[int] | None = None
    ) -> Tensor:
        """Each member in turn gets so many rows, and gives so many. Without those, all parts are equal."""
        if send_rows is None or receive_rows is None:
            send_rows = receive_rows = [len(tensor) // self.size] * self.size
        if sum(send_rows) != len(tensor) or not len(send_rows) == len(receive_rows) == self.size:
            raise ValueError(f"{len(tensor)} rows cannot go to {self.size} ranks in parts of {list(send_rows)}")
        sent, row = tensor.contiguous(), torch.Size(tensor.shape[1:]).numel() * tensor.element_size()
        received = tensor.new_empty((sum(receive_rows), *tensor.shape[1:]))
        out, back = (array("Q", [count * row for count in rows]).tobytes() for rows in (send_rows, receive_rows))
        call.group_all_to_all(
            self.world.handle, self.group, address_of(sent), out, address_of(received), back, self.world.stream()
        )
        return received


@dataclass(frozen=True)
class Mesh:
    data: Axis
    sequence: Axis
    expert: Axis
    tensor: Axis
    pipeline: Axis

    @staticmethod
    def of(world: World, config: Handle) -> Mesh:
        """Collective."""
        mesh = Mesh(*(Axis(world, name, config) for name in AXES))
        for axis in (mesh.tensor, mesh.expert):
            if axis.size > 1:  # both are of neighbouring ranks, so their holders are a plain tensor mesh's data axis
                with loaded({"tensor_parallel": {"autotp_size": axis.size}}) as plain:
                    axis.holders = Axis(world, "data", plain)
        return mesh

    @property
    def ranks_per_stage(self) -> int:
        return self.data.size * self.sequence.size * self.tensor.size

    @property
    def splits_model(self) -> bool:
        """Whether some ranks must run each layer together."""
        return self.tensor.size * self.sequence.size * self.expert.size > 1

    @staticmethod
    def with_degrees(world: World, tensor: int = 1, sequence: int = 1, expert: int = 1, stages: int = 1) -> Mesh:
        """Collective."""
        keys = {
            "tensor_parallel": {"autotp_size": tensor},
            "sequence_parallel_size": sequence,
            "expert_parallel": {"enabled": True, "autoep_size": expert},
            "pipeline": {"stages": stages},
        }
        with loaded(keys) as config:
            return Mesh.of(world, config)
