"""What a layer does once its weight is split. It keeps its place and its parameters' names, and gets a subclass."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from ..lazy import placement_at_rest
from ..mesh import Axis
from ..splits import split_of
from ..storage_types import is_packed
from ..storages import uncompiled
from .collectives import copy_to, gather_from, scatter_to, sum_over
from .tensor_blocks import Block
from .tensor_passes import Passes
from .vocabulary import Copies, Deferred, Parts, join, own_tokens

View = Callable[[Tensor], Tensor]


class Edges:
    """The collectives before and after a layer. PEFT's wrapper and the layer within share one, and the outer of them
    runs it: so adapters cost no collective, and the layer still works after `merge_and_unload`."""

    def __init__(self, axis: Axis) -> None:
        self.axis, self.is_inside = axis, False

    def before(self, *args: Any) -> Any:
        return args

    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        return output

    def _sum(self, part: Tensor) -> Tensor:
        return sum_over(part, self.axis, in_place=not part._is_view())


class Columns(Edges):
    def __init__(self, block: Block) -> None:
        super().__init__(block.axis)
        self.block = block

    @uncompiled
    def before(self, x: Tensor, *others: Any) -> Any:
        self.block.draw_alike()
        return self.block.enter(x), *others

    @uncompiled
    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        self.block.shapes.add(output.shape)
        self.block.draw_apart()
        return output


class Rows(Edges):
    def __init__(self, block: Block) -> None:
        super().__init__(block.axis)
        self.block = block

    @uncompiled
    def before(self, x: Tensor, *others: Any) -> Any:
        self.block.leave(x)
        return x, *others

    @uncompiled
    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        self.block.draw_alike()
        return self._sum(output)


class GatheredColumns(Edges):
    def __init__(self, parts: Parts, defers: bool) -> None:
        super().__init__(parts.axis)
        self.parts, self.defers = parts, defers

    def before(self, x: Tensor, *others: Any) -> Any:
        return copy_to(x, self.axis), *others

    @uncompiled
    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        # Evaluation and generation read their logits, and perhaps on one rank alone.
        trains = torch.is_grad_enabled() or (module.training and not torch.is_inference_mode_enabled())
        return Deferred.of(output, self.parts) if self.defers and trains else join(output, self.parts)


class ScatteredRows(Edges):
    def before(self, x: Tensor, *others: Any) -> Any:
        return scatter_to(x, self.axis), *others

    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        return self._sum(output)


class Summed(Edges):
    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        return output if output is None else sum_over(output, self.axis)


class _CopyEndTo(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, width: int) -> Tensor:
        ctx.axis, ctx.width = axis, width
        return x.clone()  # a view could not be edited in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not ctx.width:
            return grad, None, None
        return torch.cat([grad[..., : -ctx.width], sum_over(grad[..., -ctx.width :], ctx.axis)], -1), None, None


class SharedRotaryKey(Edges):
    """In latent attention, the end of this layer's output goes to every rank's heads, past the layers of columns."""

    def __init__(self, axis: Axis, width: int) -> None:
        super().__init__(axis)
        self.width = width

    @uncompiled
    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        return _CopyEndTo.apply(output, self.axis, self.width) if output.requires_grad else output


class _CopyAll(Function):
    """As `copy_to`, with one all-reduce for the gradients of all, in the first one's type."""

    @staticmethod
    def forward(ctx: Any, axis: Axis, *tensors: Tensor) -> Any:
        ctx.axis = axis
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        packed = torch.cat([grad.flatten().to(grads[0].dtype) for grad in grads])
        sums = sum_over(packed, ctx.axis, in_place=True).split([grad.numel() for grad in grads])
        return None, *(its.view(grad.shape).to(grad.dtype) for its, grad in zip(sums, grads, strict=True))


class Experts(Edges):
    """Each rank has a slice of every expert. The tokens and the router's weights are whole."""

    @uncompiled
    def before(self, *args: Any) -> Any:
        places = [place for place, its in enumerate(args) if isinstance(its, Tensor) and its.requires_grad]
        copies = _CopyAll.apply(self.axis, *(args[place] for place in places)) if places else ()
        return [*(dict(enumerate(args)) | dict(zip(places, copies, strict=True))).values()]

    def after(self, output: Tensor, module: nn.Module) -> Tensor:
        return sum_over(output, self.axis)


def on_first_rank(axis: Axis, bias: Tensor) -> Tensor:
    """A bias that is added before a sum counts once, and has its gradient on every rank."""
    if axis.index:
        return bias - bias.detach()
    return bias.clone() if placement_at_rest(bias) else bias  # as after `destroy`: all ranks must fetch in one order


def own_rows(rows: slice, whole: Tensor) -> Tensor:
    return whole[rows]


class Viewed:
    """Its own forward sees some parameters through `views`. Where it is a standalone layer, other code that reads one
    during the model's forward gets it whole, as a fused loss does the head's weight."""

    _edges: Edges
    _views: dict[str, View]
    _passes: Passes | None

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)  # type: ignore[misc]
        if not isinstance(value, nn.Parameter):
            return value
        if self._edges.is_inside:
            return self._views[name](value) if name in self._views else value
        return self._as_whole(name, value) if self._passes and self._passes.depth else value

    @uncompiled
    def _as_whole(self, name: str, parameter: Tensor) -> Tensor:
        if (split := split_of(parameter)) and not is_packed(parameter):
            return Deferred.of(parameter, Parts(split.axis, split.global_shape(parameter.shape)[split.dim], split.dim))
        if getattr(self._views.get(name), "func", None) is own_rows:
            return Deferred.of(parameter, Copies(self._edges.axis, len(parameter), 0))
        return parameter


class WithEdges:
    _edges: Edges

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        edges, forward = self._edges, super().forward  # type: ignore[misc]
        if edges.is_inside:
            return forward(*args, **kwargs)
        if kwargs:
            args, kwargs = _by_position(forward, args, kwargs)
        args = edges.before(*args)
        edges.is_inside = True
        try:
            output = forward(*args, **kwargs)
        finally:
            edges.is_inside = False
        return edges.after(output, self)  # type: ignore[arg-type]


@uncompiled
def _by_position(forward: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    bound = inspect.signature(forward).bind(*args, **kwargs)
    return bound.args, bound.kwargs


class Lookup(nn.Embedding):
    """It comes below the layer's own class, so that one which scales or normalises the vectors gets whole ones."""

    _edges: Edges
    _parts: Parts
    _views: dict[str, View]

    def forward(self, input: Tensor) -> Tensor:
        parts, weight, padding = self._parts, self._parameters["weight"], self.padding_idx
        assert weight is not None
        if parts.dim:
            return gather_from(functional.embedding(input, weight, padding), parts.axis)
        rows, is_foreign = own_tokens(input, parts, "a token")
        padding = (
            padding - parts.mine.start if padding is not None and padding in range(parts.length)[parts.mine] else None
        )
        vectors = functional.embedding(rows, self._views["weight"](weight) if self._views else weight, padding)
        return sum_over(vectors.masked_fill_(is_foreign[..., None], 0), parts.axis, in_place=True)


@functools.cache
def _subclass(name: str, *bases: Any) -> type:
    """It keeps the name, by which libraries and `unit_classes` tell layers."""
    return type(name, bases, {})


def mix_in(module: Any, *mixins: type) -> None:
    module.__class__ = _subclass(type(module).__name__, *mixins, module.__class__)


def is_split(module: nn.Module) -> bool:
    return "_edges" in vars(module)


def convert(
    module: Any, edges: Edges, runs: bool, views: dict[str, View] | None = None, passes: Passes | None = None
) -> None:
    """`runs` gives its forward the collectives, which an adapter's matrices have no use for."""
    vars(module).update(_edges=edges, _views=views or {}, _passes=passes)
    mixins = [WithEdges] * runs + [Viewed] * bool(views or passes)
    if mixins:
        mix_in(module, *mixins)


def convert_embedding(module: Any, parts: Parts, views: dict[str, View], passes: Passes) -> None:
    vars(module).update(_edges=Edges(parts.axis), _views=views, _passes=passes, _parts=parts)
    own = [] if type(module) is nn.Embedding else [module.__class__]
    module.__class__ = _subclass(type(module).__name__, Viewed, *own, Lookup)
