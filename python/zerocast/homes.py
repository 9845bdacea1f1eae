"""Where a parameter's values live while the parameter itself is empty."""

from __future__ import annotations

import ctypes
import enum
import itertools
import os
import tempfile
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


class Shelf:
    """A nameless file for the slices of a model that is larger than memory. It goes with the last of them."""

    def __init__(self, folder: str) -> None:
        self.file, self.size = tempfile.TemporaryFile(dir=folder), 0  # noqa: SIM115

    def claim(self, size: int) -> int:
        self.size += size
        return self.size - size

    def move(self, flat: Tensor, at: int, writes: bool) -> None:
        if not flat.numel():
            return
        data = memoryview((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))
        self.file.seek(at)
        if (self.file.write(data) if writes else self.file.readinto(data)) != flat.nbytes:
            raise OSError("the file that holds the model until initialize is too short")
        self.file.flush()
        os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def shelf_for(offload: dict[str, Any], world: World) -> Shelf | None:
    """From a resolved `offload_param`."""
    if offload.get("device") != "nvme":
        return None
    if not (folders := offload.get("nvme_path")):
        raise ValueError(
            "remote_device is 'nvme', so a valid config must name zero_optimization.offload_param.nvme_path"
        )
    return Shelf(folders if isinstance(folders, str) else folders[world.rank % len(folders)])


class Stash:
    """Before there is an engine: each rank keeps one slice of the root's values."""

    def __init__(self, world: World, values: Tensor, shelf: Shelf | None, root: int) -> None:
        self.world, self.shape, self.dtype, self.lent = world, values.shape, values.dtype, 0
        whole = values.detach().cpu().contiguous()
        world.broadcast(whole, root)
        self.shelf, self.at = shelf, shelf.claim(self._mine(whole).nbytes) if shelf else 0
        self.write(whole)

    def _mine(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1).tensor_split(self.world.size)[self.world.rank]

    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if self.shelf:
            self.shelf.move(self._mine(whole), self.at, writes=False)
        else:
            self._mine(whole).copy_(self.slice)
        for rank, part in enumerate(whole.view(-1).tensor_split(self.world.size)):
            self.world.broadcast(part, rank)
        return whole

    def write(self, whole: Tensor) -> None:
        mine = self._mine(whole).to(self.dtype, copy=True)
        if self.shelf:
            self.shelf.move(mine, self.at, writes=True)
        else:
            self.slice = mine


def stash(world: World, parameter: Tensor, dtype: torch.dtype, shelf: Shelf | None = None, root: int = 0) -> None:
    move_in(parameter, Stash(world, parameter.detach().to(dtype), shelf, root))
    fill(parameter, None)
