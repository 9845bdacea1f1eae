"""Values that no engine holds, before `initialize`, between two plans or after `destroy`: each rank keeps a slice."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import torch
from torch import Tensor

from ._library import bytes_of
from .placement import Memory, Placement
from .world import World

KEPT_WHOLE = 4  # parameters; a layer that is being built uses its own several times
_whole: dict[Placement, None] = {}  # in the order of fetching, which is the same on all ranks


class SpillFile:
    """A nameless file for the slices of a model that is larger than memory. It goes with the last of them."""

    def __init__(self, folder: str) -> None:
        self.file, self.size = tempfile.TemporaryFile(dir=folder), 0  # noqa: SIM115

    def claim(self, size: int) -> int:
        self.size += size
        return self.size - size

    def move(self, flat: Tensor, at: int, writes: bool) -> None:
        if not flat.numel():
            return
        self.file.seek(at)
        if (self.file.write(bytes_of(flat)) if writes else self.file.readinto(bytes_of(flat))) != flat.nbytes:
            raise OSError("the file that holds the model until initialize is too short")
        self.file.flush()
        os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def spill_file_for(offload: dict[str, Any], world: World) -> SpillFile | None:
    """From a resolved `offload_param` or `offload_optimizer`."""
    if offload.get("device") != "nvme":
        return None
    if not (folders := offload.get("nvme_path")):
        raise ValueError(
            "remote_device is 'nvme', so a valid config must name zero_optimization.offload_param.nvme_path"
        )
    return SpillFile(folders if isinstance(folders, str) else folders[world.rank % len(folders)])


class InitialShard:
    """All its calls are collective. As a parameter's home it lets rank 0's edits last, as `initialize` would."""

    def __init__(self, world: World, file: SpillFile | None = None) -> None:
        self.world, self.file, self.at, self.room = world, file, 0, 0

    def _mine(self, whole: Tensor) -> Tensor:
        return whole.reshape(-1).tensor_split(self.world.size)[self.world.rank]

    def write(self, whole: Tensor, root: int | None = None) -> InitialShard:
        """With a root, its values count. Without, all ranks have the same."""
        self.shape, self.dtype, whole = whole.shape, whole.dtype, whole.cpu().contiguous()
        if root is not None:
            self.world.broadcast(whole, root)
        mine = self._mine(whole)
        if not self.file:
            self.slice = mine.clone()
            return self
        if mine.nbytes > self.room:
            self.at, self.room = self.file.claim(mine.nbytes), mine.nbytes
        self.file.move(mine, self.at, writes=True)
        return self

    def read(self) -> Tensor:
        if not self.world.handle or self.world.pid != os.getpid():
            raise RuntimeError("a sharded parameter can be read only by the ranks themselves, and before shutdown")
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if self.file:
            self.file.move(self._mine(whole), self.at, writes=False)
        else:
            self._mine(whole).copy_(self.slice)
        for rank, part in enumerate(whole.view(-1).tensor_split(self.world.size)):
            self.world.broadcast(part, rank)
        return whole

    def fetch(self, placement: Placement, exact: bool) -> None:
        placement.point_at(self.read().to(placement.device), Memory.OWN)
        shard_oldest(self.world, KEPT_WHOLE - 1)
        _whole[placement] = None

    def take_back(self, placement: Placement) -> None:
        """Ranks may use a whole parameter apart from each other, so only a fetch decides what is dropped."""
        _whole.setdefault(placement)


def shard(placement: Placement, home: InitialShard) -> None:
    """Gives a whole parameter a home, which it will move to after a few more."""
    placement.edited = True
    placement.move_out(home)
    shard_oldest(home.world, KEPT_WHOLE - 1)
    _whole[placement] = None


def forget(placement: Placement) -> bool:
    """Whether it was whole on all ranks, and so may be newer than its shards."""
    return _whole.pop(placement, False) is None


def shard_oldest(world: World, kept: int) -> None:
    """Collective. A parameter that any rank still has a view of stays whole, or writes to the view would be lost."""
    if not (oldest := [placement for placement in list(_whole)[: max(0, len(_whole) - kept)] if not placement.uses]):
        return
    flags = world.largest([flag for its in oldest for flag in (its.has_views(), its.has_edits())])
    for placement, is_viewed, is_edited in zip(oldest, flags[::2], flags[1::2], strict=True):
        if is_viewed:
            continue
        if is_edited:
            placement.home.write(placement.load(), root=0)
        placement.is_kept = False
        placement.drop()
        del _whole[placement]
