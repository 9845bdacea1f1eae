"""This rank's groups along the axes of the mesh, and their collectives, which take their place in the one order."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from ._library import DTYPES, Handle, address_of, call
from .config import free, load
from .world import World

AXES = ("data", "sequence", "expert", "tensor", "pipeline")


class Axis:
    def __init__(self, world: World, name: str, config: Handle) -> None:
        self.world, self.name, self.group = world, name, call.Group()
        call.mesh_group(world.handle, config, getattr(call, f"AXIS_{name.upper()}"), self.group)
        self.size: int = self.group.ranks
        self.stride: int = self.group.stride
        self.index: int = self.group.index
        self.ranks = self._members(world.rank)
        self._process_group: distributed.ProcessGroup | None = None

    def _members(self, rank: int) -> list[int]:
        first = rank - rank // self.stride % self.size * self.stride
        return [first + index * self.stride for index in range(self.size)]

    def process_group(self) -> distributed.ProcessGroup:
        """For the script's own collectives. Collective, the first time."""
        if self._process_group is None:
            groups = sorted({tuple(self._members(rank)) for rank in range(self.world.size)})
            self._process_group, _ = distributed.new_subgroups_by_enumeration([list(ranks) for ranks in groups])
        return self._process_group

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
        call.group_all_gather(self.world.handle, self.group, address_of(stacked), tensor.nbytes, self.world.stream())
        return stacked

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
        return Mesh(*(Axis(world, name, config) for name in AXES))

    @staticmethod
    def with_degrees(world: World, tensor: int = 1, sequence: int = 1, expert: int = 1, stages: int = 1) -> Mesh:
        """Collective."""
        keys = {
            "tensor_parallel": {"autotp_size": tensor},
            "sequence_parallel_size": sequence,
            "expert_parallel": {"enabled": True, "autoep_size": expert},
            "pipeline": {"stages": stages},
        }
        config = load(keys)
        try:
            return Mesh.of(world, config)
        finally:
            free(config)
