"""Values that no engine holds, before `initialize`, between two plans or after `destroy`: each rank keeps a slice."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import address_of, bytes_of, call
from .batches import MOST_BYTES, Like, as_bytes, by_holders, from_root, in_batches, offsets_of
from .mesh import Axis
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
    """As a parameter's home it lets rank 0's edits last, as `initialize` would. Reading and fetching are collective.

    All ranks share the values out, unless only `holders` have the same ones, as of a parameter that is split."""

    def __init__(self, world: World, file: SpillFile | None = None, holders: Axis | None = None) -> None:
        self.world, self.file, self.holders, self.at, self.room = world, file, holders, 0, 0

    def place(self) -> tuple[int, int]:
        """This rank's among those that share the values, and their number."""
        return (self.holders.index, self.holders.size) if self.holders else (self.world.rank, self.world.size)

    def width(self) -> int:
        """Of a slice. The last ranks' may be shorter."""
        return -(-self.shape.numel() // self.place()[1])

    def write(self, whole: Tensor) -> InitialShard:
        """All holders have the same values."""
        self.shape, self.dtype = whole.shape, whole.dtype
        mine = whole.reshape(-1)[self.place()[0] * self.width() :][: self.width()]
        self.count = mine.numel()
        if not self.file:
            self.slice = mine.to("cpu", copy=True)
            return self
        if mine.nbytes > self.room:
            self.at, self.room = self.file.claim(mine.nbytes), mine.nbytes
        self.file.move(mine.cpu().contiguous(), self.at, writes=True)
        return self

    def mine(self) -> Tensor:
        if not self.file:
            return self.slice
        self.file.move(mine := torch.empty(self.count, dtype=self.dtype, device="cpu"), self.at, writes=False)
        return mine

    def read(self) -> Tensor:
        """In host memory."""
        return read_all([self])[0].cpu()

    def fetch(self, placement: Placement, exact: bool) -> None:
        placement.point_at(read_all([self])[0].to(placement.device), Memory.OWN)
        shard_oldest(self.world, KEPT_WHOLE - 1)
        _whole[placement] = None

    def take_back(self, placement: Placement) -> None:
        """Ranks may use a whole parameter apart from each other, so only a fetch decides what is dropped."""
        _whole.setdefault(placement)


def read_all(shards: Sequence[InitialShard], dtypes: Sequence[torch.dtype] = ()) -> list[Tensor]:
    """Collective. New tensors on the rank's device, from one all-gather for each group of holders, after the cast."""
    types = dtypes or [shard.dtype for shard in shards]
    return by_holders(
        [shard.holders for shard in shards], lambda _, at: _read([shards[n] for n in at], [types[n] for n in at])
    )


def _read(shards: Sequence[InitialShard], types: Sequence[torch.dtype]) -> list[Tensor]:
    world, holders, (rank, size) = shards[0].world, shards[0].holders, shards[0].place()
    if not world.handle or world.pid != os.getpid():
        raise RuntimeError("a sharded parameter can be read only by the ranks themselves, and before shutdown")
    wholes = [
        torch.empty(its.shape, dtype=dtype, device=world.device) for its, dtype in zip(shards, types, strict=True)
    ]
    widths = [shard.width() * dtype.itemsize for shard, dtype in zip(shards, types, strict=True)]
    starts, is_in_place = offsets_of(widths), len(shards) == 1 and widths[0] * size == wholes[0].nbytes
    if is_in_place:
        rows = as_bytes(wholes[0]).view(size, widths[0])
    else:
        rows = torch.empty(size, starts[-1], dtype=torch.uint8, device=world.device)
    for shard, dtype, at in zip(shards, types, starts, strict=False):
        if shard.count:
            rows[rank, at : at + shard.count * dtype.itemsize].view(dtype).copy_(shard.mine())
    if holders:
        holders.all_gather_(rows)
    else:
        call.device_all_gather(world.handle, address_of(rows), rows.shape[1], world.stream())
    for whole, at, width in () if is_in_place else zip(wholes, starts, widths, strict=False):
        if width:
            flat, (full, rest) = as_bytes(whole), divmod(whole.nbytes, width)
            flat[: full * width].view(full, width).copy_(rows[:full, at : at + width])
            if rest:
                flat[full * width :].copy_(rows[full, at : at + rest])
    return wholes


def write_all(shards: Sequence[InitialShard], likes: Sequence[Like], values: Sequence[Tensor], root: int) -> None:
    """Collective. The root's values count, in the types of `likes`."""
    world = shards[0].world
    wholes = from_root(world, likes, values, root, [its.holders for its in shards]) if world.size > 1 else values
    for shard, like, whole in zip(shards, likes, wholes, strict=True):
        shard.write(whole.to(like.dtype))


def fetch_all(placements: Sequence[Placement]) -> None:
    """Collective. Those that are not whole yet. `shard_oldest` must follow their use."""
    for batch in in_batches([its for its in placements if its.values is None], MOST_BYTES):
        for placement, whole in zip(batch, read_all([its.home for its in batch]), strict=True):
            placement.point_at(whole.to(placement.device), Memory.OWN)
            _whole[placement] = None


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
    leaving = {
        its: is_edited for its, viewed, is_edited in zip(oldest, flags[::2], flags[1::2], strict=True) if not viewed
    }
    for batch in in_batches([its for its, is_edited in leaving.items() if is_edited], MOST_BYTES):
        write_all([its.home for its in batch], batch, [its.load() for its in batch], root=0)
    for placement in leaving:
        placement.is_kept = False
        placement.drop()
        del _whole[placement]
