"""Collectives along an axis of the mesh, with gradients. Each one's backward is its counterpart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..mesh import Axis
from ..storages import uncompiled


class _CopyTo(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _SumOver.apply(grad, ctx.axis, False), None  # autograd may have given `grad` to another node too


class _SumOver(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, in_place: bool) -> Tensor:
        ctx.axis = axis
        if in_place:
            ctx.mark_dirty(x)
        return axis.all_reduce_(x if in_place else x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _CopyTo.apply(grad, ctx.axis), None, None


class _GatherFrom(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, dim: int) -> Tensor:
        ctx.axis, ctx.dim = axis, dim
        return axis.all_gather(x).movedim(0, dim).flatten(dim, dim + 1).detach()  # a view could not be edited in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _ScatterTo.apply(grad, ctx.axis, ctx.dim), None, None


class _ScatterTo(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, dim: int) -> Tensor:
        ctx.axis, ctx.dim, length = axis, dim, x.shape[dim] // axis.size
        # A view would keep all of `x` for as long as autograd saves the part.
        return x.narrow(dim, axis.index * length, length).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _GatherFrom.apply(grad, ctx.axis, ctx.dim), None, None


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, send_rows: Any, receive_rows: Any) -> Tensor:
        ctx.axis, ctx.rows = axis, (receive_rows, send_rows)
        return axis.all_to_all(x, send_rows, receive_rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllToAll.apply(grad, ctx.axis, *ctx.rows), None, None, None


@uncompiled
def copy_to(x: Tensor, axis: Axis) -> Tensor:
    """`x` as it is, for members that each compute a part from it. Its gradient is summed over them."""
    return _CopyTo.apply(x, axis) if axis.size > 1 and x.requires_grad else x


@uncompiled
def sum_over(x: Tensor, axis: Axis, in_place: bool = False) -> Tensor:
    """The sum of the members' parts. `in_place` saves a copy, for a new result that nothing else reads."""
    return _SumOver.apply(x, axis, in_place) if axis.size > 1 else x


@uncompiled
def gather_from(x: Tensor, axis: Axis, dim: int = -1) -> Tensor:
    """The members' equal parts, joined along `dim`. All must then compute the same from it."""
    return _GatherFrom.apply(x, axis, dim % x.dim()) if axis.size > 1 else x


@uncompiled
def scatter_to(x: Tensor, axis: Axis, dim: int = -1) -> Tensor:
    """This member's equal part of a tensor that all have."""
    if x.shape[dim] % axis.size:
        raise ValueError(f"a length of {x.shape[dim]} cannot be shared evenly among {axis.size} {axis.name} ranks")
    return _ScatterTo.apply(x, axis, dim % x.dim()) if axis.size > 1 else x


@uncompiled
def all_to_all(
    x: Tensor, axis: Axis, send_rows: Sequence[int] | None = None, receive_rows: Sequence[int] | None = None
) -> Tensor:
    """As `Axis.all_to_all`. `x` must require a gradient on all members or on none, also where it is empty."""
    return _AllToAll.apply(x, axis, send_rows, receive_rows) if axis.size > 1 else x
