"""Many tensors for one collective, on the rank's device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ._library import address_of, call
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


def from_root(world: World, likes: Sequence[Like], values: Sequence[Tensor | None], root: int) -> list[Tensor]:
    """Collective. The root's values in these shapes and types, as views of one new tensor. None gives zeros."""
    starts = offsets_of(map(bytes_in, likes))
    flat = torch.empty(starts[-1], dtype=torch.uint8, device=world.device)
    views = [
        flat[at : at + bytes_in(like)].view(like.dtype).view(like.shape)
        for at, like in zip(starts, likes, strict=False)
    ]
    for view, given in zip(views, values, strict=True) if world.rank == root else ():
        if given is None:
            view.zero_()
        else:
            view.copy_(given.detach())
    call.device_broadcast(world.handle, address_of(flat), flat.nbytes, root, world.stream())
    return views


def broadcast(world: World, tensors: Sequence[Tensor], root: int) -> None:
    """Collective. In place, wherever they are."""
    with unobserved():
        for batch in in_batches(tensors if world.size > 1 else (), batch_limit(tensors)):
            for tensor, values in zip(batch, from_root(world, batch, batch, root), strict=True):
                tensor.copy_(values)
