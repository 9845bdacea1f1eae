"""Memory for one bucket of tensors after another."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .batches import Like, bytes_in

ALIGNMENT = 64  # bytes, as PyTorch's own


def room_for(like: Like) -> int:
    return bytes_in(like) + -bytes_in(like) % ALIGNMENT


class BucketMemory:
    """On a CPU, faulting in new pages takes as long as the gather that fills them. So a bucket there has huge pages,
    which serve again once all its tensors are gone. On a GPU, PyTorch's allocator sees to that."""

    def __init__(self, device: torch.device, usual_bytes: int) -> None:
        self.device, self.usual_bytes = device, usual_bytes
        self.lent: dict[mmap.mmap, weakref.ref[memoryview]] = {}

    def _free_pages(self, size: int) -> memoryview:
        free = [its for its, view in self.lent.items() if view() is None]
        pages = next((its for its in free if len(its) >= size), None)
        for unused in free:
            del self.lent[unused]
        if pages is None:
            pages = mmap.mmap(-1, max(1, size, self.usual_bytes), mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # a kernel without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        self.lent[pages] = weakref.ref(view := memoryview(pages))
        return view

    def take(self, likes: Sequence[Like]) -> list[Tensor]:
        """Each has a storage of its own, so that saving or sending one takes no other along."""
        view = self._free_pages(sum(map(room_for, likes))) if self.device.type == "cpu" else None
        tensors, at = [], 0
        for like in likes:
            if view is not None and (count := like.shape.numel()):
                tensors.append(torch.frombuffer(view, dtype=like.dtype, count=count, offset=at).view(like.shape))
            else:
                tensors.append(torch.empty(like.shape, dtype=like.dtype, device=self.device))
            at += room_for(like)
        return tensors
