"""Where a parameter's values live while the parameter itself is empty."""

from __future__ import annotations

import enum
import itertools
from typing import Any, Protocol

import torch
from torch import Tensor

from .world import World


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Home(Protocol):
    """Both calls are collective, and deal in whole tensors in host memory."""

    lent: int  # to so many GatheredParameters scopes

    def read(self) -> Tensor: ...

    def write(self, whole: Tensor) -> None: ...


_ids = itertools.count()


def home_of(parameter: Tensor) -> Any:
    return getattr(parameter, "_zerocast_home", None)


def move_in(parameter: Any, home: Home | None) -> None:
    parameter._zerocast_home = home


def label(parameter: Any, shape: torch.Size) -> None:
    """DeepSpeed's marks of a stage-3 parameter, which libraries look for."""
    parameter.ds_id = getattr(parameter, "ds_id", next(_ids))
    parameter.ds_shape, parameter.ds_numel = shape, shape.numel()
    parameter.ds_status = ZeroParamStatus.AVAILABLE


def fill(parameter: Any, values: Tensor | None) -> None:
    parameter.data = parameter.new_empty(0) if values is None else values
    if hasattr(parameter, "ds_status"):
        parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE if values is None else ZeroParamStatus.AVAILABLE


class Stash:
    """Before there is an engine: each rank keeps one slice of rank 0's values."""

    def __init__(self, world: World, values: Tensor) -> None:
        self.world, self.shape, self.lent = world, values.shape, 0
        whole = values.detach().cpu().contiguous()
        world.broadcast(whole, 0)
        self.write(whole)

    def read(self) -> Tensor:
        whole = self.slice.new_empty(self.shape)
        for rank, part in enumerate(whole.view(-1).tensor_split(self.world.size)):
            if rank == self.world.rank:
                part.copy_(self.slice)
            self.world.broadcast(part, rank)
        return whole

    def write(self, whole: Tensor) -> None:
        self.slice = whole.reshape(-1).tensor_split(self.world.size)[self.world.rank].clone()


def stash(world: World, parameter: Tensor, dtype: torch.dtype) -> None:
    move_in(parameter, Stash(world, parameter.detach().to(dtype)))
    fill(parameter, None)
