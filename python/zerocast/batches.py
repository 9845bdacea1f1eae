"""Many tensors for one collective, on the rank's device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ._library import address_of, call
from .mesh import Axis
from .storages import unobserved
from .world import World

FEWEST_BYTES, MOST_BYTES = 4 << 20, 256 << 20  # in a batch
SHARE = 64  # of a model, a batch holds about one such part, so that it adds little to a job's peak
ALIGNMENT = 16  # bytes, of the widest type


class Like(Protocol):
    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...


Item = TypeVar("Item")


def bytes_in(like: Like) -> int:
    return like.shape.numel() * like.dtype.itemsize


def batch_limit(model: Iterable[Like]) -> int:
    return min(max(sum(map(bytes_in, model)) // SHARE, FEWEST_BYTES), MOST_BYTES)


def in_batches(items: Iterable[Item], limit: int, size: Callable[[Any], int] = bytes_in) -> Iterator[list[Item]]:
    """In their order. An item above the limit is a batch of its own."""
    batch: list[Item] = []
    used = 0
    for item in items:
        if batch and used + size(item) > limit:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


def as_bytes(tensor: Tensor) -> Tensor:
    """Of a contiguous one, without a copy."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Of each, and of the end."""
    return [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]


def by_holders(holders: Sequence[Axis | None], serve: Callable[[Axis | None, list[int]], list[Item]]) -> list[Item]:
    """Calls `serve` once with the positions of each group of holders, and puts its results at those."""
    results: dict[int, Item] = {}
    for group in dict.fromkeys(holders):
        positions = [position for position, its in enumerate(holders) if its == group]
        results.update(zip(positions, serve(group, positions), strict=True))
    return [results[position] for position in range(len(holders))]


def speaker_for(root: int, holders: Axis | None) -> int:
    """The rank whose values count in the root's name: of a slice, its holder in the root's group."""
    return holders.ranks[root // holders.stride] if holders else root


def from_root(
    world: World, likes: Sequence[Like], values: Sequence[Tensor | None], root: int, holders: Sequence[Axis | None]
) -> list[Tensor]:
    """Collective. The root's values in these shapes and types, as views of a new tensor. None gives zeros."""
    return by_holders(
        holders, lambda group, at: _from_one(world, [likes[n] for n in at], [values[n] for n in at], root, group)
    )


def _from_one(
    world: World, likes: Sequence[Like], values: Sequence[Tensor | None], root: int, holders: Axis | None
) -> list[Tensor]:
    starts, rows, root = offsets_of(map(bytes_in, likes)), holders.size if holders else 1, speaker_for(root, holders)
    flat = torch.empty(starts[-1] + -starts[-1] % rows, dtype=torch.uint8, device=world.device)
    views = [
        flat[at : at + bytes_in(like)].view(like.dtype).view(like.shape)
        for at, like in zip(starts, likes, strict=False)
    ]
    for view, given in zip(views, values, strict=True) if world.rank == root or world.is_new else ():
        if given is None:
            view.zero_()
        else:
            view.copy_(given.detach())
    if not holders or world.is_new:
        call.device_broadcast(world.handle, address_of(flat), flat.nbytes, root, world.stream())
    elif rows > 1 and len(flat):
        stacked, source = flat.view(rows, -1), holders.ranks.index(root)
        stacked[holders.index] = holders.scatter(flat if world.rank == root else None, stacked.shape[1], source)
        holders.all_gather_(stacked)
    return views


def broadcast(world: World, tensors: Sequence[Tensor], root: int, holders: Sequence[Axis | None] = ()) -> None:
    """Collective. In place, wherever they are."""
    groups = iter(holders or itertools.repeat(None))
    with unobserved():
        for batch in in_batches(tensors if world.size > 1 else (), batch_limit(tensors)):
            roots = from_root(world, batch, batch, root, [next(groups) for _ in batch])
            for tensor, values in zip(batch, roots, strict=True):
                tensor.copy_(values)
