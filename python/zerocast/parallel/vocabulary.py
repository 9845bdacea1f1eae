"""Logits of which each rank of a tensor group computes a part of the vocabulary, and the loss on them.

They pass for the whole tensor. Cross-entropy and the steps that usually lead to it work on the parts, and any other
operation gathers them first. So a model's own loss needs no replacing, and a caller reads what one process would.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ..lazy import METADATA, VALUED
from ..mesh import Axis
from ..parameters import ZeroParamStatus
from ..storages import uncompiled

ELEMENTWISE = frozenset(["float", "bfloat16", "half", "to", "contiguous", "clone", "tanh", "mul", "div", "__truediv__"])
RESHAPES = frozenset(["view", "reshape", "flatten"])
ON_GRADIENT = frozenset(["register_hook", "retain_grad"])
SHAPE_ONLY = METADATA - ON_GRADIENT - {"requires_grad_"}
CURE = "set tensor_parallel.vocab_parallel_lm_head to false, which gathers the logits at once"


@dataclass(frozen=True)
class Parts:
    """A dimension of some length, in a part for each rank. The last one's may be shorter."""

    axis: Axis
    length: int
    dim: int = -1

    @property
    def width(self) -> int:
        return -(-self.length // self.axis.size)

    @property
    def mine(self) -> slice:
        start = self.axis.index * self.width
        return slice(start, min(start + self.width, self.length))

    def whole_shape(self, part: Tensor) -> list[int]:
        shape = list(part.shape)
        shape[self.dim] = self.length
        return shape

    def join(self, part: Tensor) -> Tensor:
        dim = self.dim % part.dim()
        if missing := self.width - part.shape[dim]:
            part = functional.pad(part, (0, 0) * (part.dim() - 1 - dim) + (0, missing))
        parts = list(self.axis.all_gather(part))
        parts[-1] = parts[-1].narrow(dim, 0, self.length - self.width * (self.axis.size - 1))
        return torch.cat(parts, dim)

    def gradient_of_part(self, of_whole: Tensor) -> Tensor:
        return of_whole.narrow(self.dim, self.mine.start, self.mine.stop - self.mine.start).contiguous()


class Copies(Parts):
    """For a weight that each rank has whole, but whose gradients the ranks add up."""

    def join(self, part: Tensor) -> Tensor:
        return part.clone()

    def gradient_of_part(self, of_whole: Tensor) -> Tensor:
        return of_whole / self.axis.size


class _Join(Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, parts: Parts) -> Tensor:
        ctx.parts = parts
        return parts.join(part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.parts.gradient_of_part(grad), None


def join(part: Tensor, parts: Parts) -> Tensor:
    return _Join.apply(part, parts)


@dataclass
class _Memory:
    """What a `Deferred` has in common with its views."""

    is_gathered: bool = False
    has_offspring: bool = False  # a result that was computed from the parts, whose gradient goes straight to them


class _Defer(Function):
    """Gives a `Deferred` its place in the graph. Only a caller's own autograd function sends a gradient this way."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, parts: Parts) -> Tensor:
        ctx.parts, ctx.is_edited = parts, (is_edited := [False])
        deferred = Tensor._make_wrapper_subclass(
            Deferred, parts.whole_shape(part), dtype=part.dtype, device=part.device
        )
        deferred.is_edited = is_edited
        return deferred

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.is_edited[0]:
            raise RuntimeError(f"logits were edited in place and then given to an autograd function; {CURE}")
        return ctx.parts.gradient_of_part(grad), None


class Deferred(Tensor):
    """A tensor that is gathered when it is first read, which all ranks of the group must do."""

    part: Tensor
    parts: Parts
    memory: _Memory
    as_view: Callable[[], Tensor] | None
    gathered: Tensor | None
    is_edited: list[bool]

    @staticmethod
    def of(part: Tensor, parts: Parts, memory: _Memory | None = None, as_view: Any = None) -> Deferred:
        deferred = _Defer.apply(part, parts)
        deferred.part, deferred.parts, deferred.memory = part, parts, memory or _Memory()
        deferred.as_view, deferred.gathered = as_view, None
        return deferred

    @property
    def ds_status(self) -> ZeroParamStatus:
        """Libraries ask a weight whether they must gather it."""
        return ZeroParamStatus.AVAILABLE

    def whole(self) -> Tensor:
        if self.gathered is None:
            # The first reader may want no gradient, and a later one may.
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                self.gathered = self.as_view() if self.as_view else join(self.part, self.parts)
            self.memory.is_gathered = True
        return self.gathered

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, lambda its: its.whole().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_part(func: Any, name: str, x: Deferred, args: Any, kwargs: Any) -> Tensor | None:
    """The part of the result, where the operation leaves the vocabulary as it is."""
    operands = (*args, *kwargs.values())
    if name == "__getitem__":
        index = args[0] if isinstance(args[0], tuple) else (args[0],)
        if not all(its is Ellipsis or isinstance(its, slice | int) for its in index):
            return None
        reaches_last = len(index) >= x.dim() or any(its is Ellipsis for its in index)
        is_all = isinstance(index[-1], slice) and index[-1] == slice(None)
        return x.part[index] if is_all or not reaches_last else None
    if any(isinstance(its, Tensor) for its in operands):
        return None
    if name in ELEMENTWISE or name == "detach":
        return func(x.part, *args, **kwargs)
    if name in RESHAPES and not any(isinstance(its, torch.dtype) for its in operands):
        shape = func(torch.empty(x.shape, device="meta"), *args, **kwargs).shape
        if shape and shape[-1] == x.shape[-1]:
            return x.part.reshape(*shape[:-1], x.part.shape[-1])
    return None


def _without_gathering(func: Any, name: str, x: Deferred, args: Any, kwargs: Any) -> Tensor | None:
    if x.memory.is_gathered or x.parts.dim != -1:
        return None
    if func is functional.cross_entropy:
        return _cross_entropy(x, *args, **kwargs)
    part = _on_part(func, name, x, args, kwargs)
    if part is None or part.device != x.part.device or not part.is_floating_point():
        return None
    if part is x.part:
        return x
    if part.untyped_storage() is not x.part.untyped_storage():
        return Deferred.of(part, x.parts)
    return Deferred.of(part, x.parts, x.memory, lambda: func(x.whole(), *args, **kwargs))


@uncompiled
def _call(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    attribute = func.__self__.__name__ if name == "__get__" else None
    if name in SHAPE_ONLY or (attribute and attribute not in (*VALUED, "data", "grad")):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if args and isinstance(first := args[0], Deferred):
        if (result := _without_gathering(func, name, first, args[1:], kwargs)) is not None:
            first.memory.has_offspring |= result is not first
            return result
        if name in ON_GRADIENT and first.memory.has_offspring:
            raise RuntimeError(f"these logits have been used in parts, so the whole ones get no gradient; {CURE}")
    read: list[Deferred] = []

    def whole(deferred: Deferred) -> Tensor:
        read.append(deferred)
        return deferred.whole()

    args, kwargs = tree_map_only(Deferred, whole, (args, kwargs))
    result = func(*args, **kwargs)
    for deferred in read:
        deferred.is_edited[0] = deferred.whole()._version > 0
    return result


def own_tokens(tokens: Tensor, parts: Parts, what: str) -> tuple[Tensor, Tensor]:
    """Their rows in this rank's part, or 0; and which are another rank's."""
    # A token that no rank has would otherwise count as zeros. On a GPU this check does not wait.
    torch._assert_async(
        ((tokens >= 0) & (tokens < parts.length)).all(), f"{what} is outside the vocabulary of {parts.length}"
    )
    is_foreign = (tokens < parts.mine.start) | (tokens >= parts.mine.stop)
    return (tokens - parts.mine.start).masked_fill_(is_foreign, 0), is_foreign


class _TokenLosses(Function):
    """One collective, of two numbers for each token. Backward needs none."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, targets: Tensor, parts: Parts) -> Tensor:
        columns, is_foreign = own_tokens(targets, parts, "a label")
        picked = part.gather(1, columns[:, None])[:, 0].float().masked_fill_(is_foreign, 0)
        of_ranks = parts.axis.all_gather(torch.stack([part.float().logsumexp(1), picked]))
        log_sums = of_ranks[:, 0].logsumexp(0)
        ctx.save_for_backward(part, log_sums, columns, is_foreign)
        return log_sums - of_ranks[:, 1].sum(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        part, log_sums, columns, is_foreign = ctx.saved_tensors
        result = (part - log_sums[:, None]).exp_()
        result.scatter_add_(1, columns[:, None], is_foreign[:, None].float() - 1)
        return result.mul_(grad[:, None]).to(part.dtype), None, None


def _cross_entropy(
    logits: Deferred, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor | None:
    """None for the forms that need whole logits: class weights, smoothing, and probabilities as targets."""
    is_plain = all(value is None or (isinstance(value, float) and not value) for value in others.values())
    is_plain &= reduction in ("mean", "sum", "none") and logits.dtype != torch.float64
    if not is_plain or logits.dim() != 2 or target.dtype != torch.long or target.shape != logits.shape[:1]:
        return None
    is_ignored = target == ignore_index
    losses = _TokenLosses.apply(logits.part, target.masked_fill(is_ignored, 0), logits.parts).masked_fill(is_ignored, 0)
    if reduction != "none":
        losses = losses.sum() / (~is_ignored).sum() if reduction == "mean" else losses.sum()
    return losses if torch.is_autocast_enabled(logits.device.type) else losses.to(logits.dtype)
