"""Two of PyTorch's calls that no class of a tensor can override, and that would misuse an engine's weights."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from .lazy import Lazy, placement_at_rest
from .parameters import Whole
from .storages import owner_of

_plain_numpy = Tensor.numpy
_plain_new = nn.Parameter.__new__


@functools.wraps(_plain_numpy)
def _numpy(tensor: Tensor, *, force: bool = False) -> Any:
    """An array writes behind PyTorch's back, and cannot follow memory that moves. So it gets a read-only copy."""
    if not (isinstance(tensor, Lazy) or placement_at_rest(tensor) or owner_of(tensor)):
        return _plain_numpy(tensor, force=force)
    array = _plain_numpy(tensor.clone().requires_grad_(tensor.requires_grad), force=force)
    array.flags.writeable = False
    return array


@functools.wraps(_plain_new)
def _new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    """PyTorch makes a parameter only from the plain classes, as parametrizations do from another parameter."""
    data = data.data if isinstance(data, Whole) else data
    return _plain_new(cls, data.fetch() if isinstance(data, Lazy) else data, requires_grad)


def guard() -> None:
    Tensor.numpy = _numpy  # type: ignore[method-assign,assignment]
    nn.Parameter.__new__ = staticmethod(_new_parameter)  # type: ignore[method-assign]
