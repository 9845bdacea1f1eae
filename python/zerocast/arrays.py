"""A NumPy array writes behind PyTorch's back, and cannot follow memory that moves. So it gets a read-only copy."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from .lazy import Lazy, placement_at_rest
from .storages import owner_of

_plain_numpy = Tensor.numpy


@functools.wraps(_plain_numpy)
def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    if not (isinstance(tensor, Lazy) or placement_at_rest(tensor) or owner_of(tensor)):
        return _plain_numpy(tensor, force=force)
    array = _plain_numpy(tensor.clone().requires_grad_(tensor.requires_grad), force=force)
    array.flags.writeable = False
    return array


def guard() -> None:
    Tensor.numpy = _numpy  # type: ignore[method-assign,assignment]
