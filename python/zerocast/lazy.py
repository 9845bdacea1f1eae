"""Tensors whose values are elsewhere, and are fetched for the length of each operation on them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from . import saved_weights, storages
from .storages import View, owners, uncompiled, unobserved

# These need no values. Nor do properties, other than those in VALUED.
METADATA = frozenset(
    """__dir__ __hash__ __len__ _has_compatible_shallow_copy_type _is_view _use_count dim element_size empty_like
    full_like get_device is_complex is_conj is_floating_point is_inference is_neg is_pinned is_same_size is_shared
    is_signed ndimension nelement new_empty new_empty_strided new_full new_ones new_tensor new_zeros numel ones_like
    rand_like randn_like register_hook register_post_accumulate_grad_hook requires_grad_ result_type retain_grad size
    zeros_like""".split()  # noqa: SIM905
)
VALUED = frozenset(["T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"])
LAYOUT = frozenset(["stride", "is_contiguous", "storage_offset", "dim_order"])
CASTS = frozenset(["to", "type", "type_as", "float", "half", "bfloat16", "cpu", "cuda"])
# These hand out an address, which PyTorch cannot follow.
ESCAPES = frozenset(
    """__cuda_array_interface__ __dlpack__ _typed_storage data_ptr const_data_ptr storage
    untyped_storage""".split()  # noqa: SIM905
)


class Source(Protocol):
    def lend(self, escapes: bool) -> contextlib.AbstractContextManager[Tensor]:
        """The whole values, contiguous. Edits of them last."""


class Fetched:
    """A source that is read for each operation, and written back after one that edits it."""

    edited = can_be_saved_by_reference = False

    def read(self) -> Tensor:
        raise NotImplementedError

    def write(self, whole: Tensor) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def lend(self, escapes: bool) -> Iterator[Tensor]:
        with unobserved():
            whole = self.read()
        key, version, self.edited = whole.untyped_storage()._cdata, whole._version, False
        owners[key] = self
        try:
            yield whole
        finally:
            del owners[key]
        if self.edited or whole._version != version:
            with unobserved():
                self.write(whole)


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of the right shape and without memory. Whatever reads it behind our back gets NaNs."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


class Lazy(Tensor):
    """Underneath it is a meta tensor, so that code which bypasses PyTorch's overrides fails instead of reading it."""

    source: Source
    view_of: View | None
    place: torch.device
    handed_out: Tensor | None = None

    @staticmethod
    def make(source: Source, like: Tensor, device: torch.device, view_of: View | None = None) -> Lazy:
        with unobserved():
            shell = torch.empty(like.shape, dtype=like.dtype, device="meta")
            shell = shell.new_empty_strided(like.shape, view_of.stride) if view_of else shell
            lazy = Tensor._make_subclass(Lazy, shell, dispatch_device=True)
        lazy.source, lazy.view_of, lazy.place = source, view_of, device
        return lazy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_on_whole(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0].place
        return _run(func, args, kwargs or {}, escapes=False, stays_lazy=False)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:
            self.copy_(values)

    def detach(self) -> Tensor:
        return self

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """Becomes an ordinary tensor, since a lazy one can have no gradient."""
        torch.utils.swap_tensors(self, self.clone())
        return self.requires_grad_(mode)

    def fetch(self) -> Tensor:
        with self.source.lend(escapes=True) as whole:
            return self.view_of.within(whole) if self.view_of else whole.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.fetch().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def placement_at_rest(tensor: Tensor) -> Any:
    return tensor._zerocast_placement if getattr(type(tensor), "is_at_rest", False) else None  # type: ignore[attr-defined]


def _outline(tensor: Any, device: Any = None) -> Tensor:
    """What answers questions about a lazy tensor, or about the layout of a parameter at rest."""
    if device == "meta":
        return tensor if isinstance(tensor, Lazy) else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return stand_in(tensor.shape, tensor.dtype, tensor.place) if isinstance(tensor, Lazy) else tensor


def _casts_nothing(func: Any, args: Any, kwargs: Any) -> bool:
    def empty(tensor: Tensor) -> Tensor:
        return _outline(tensor).new_empty(0)

    with torch._C.DisableTorchFunctionSubclass():
        probes, options = tree_map_only(Tensor, empty, (args, kwargs))
        return "memory_format" not in kwargs and func(*probes, **options) is probes[0]


def _as_edge(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return get_gradient_edge(tensor) if placement_at_rest(tensor) else tensor


def _run(func: Callable[..., Any], args: Any, kwargs: Any, escapes: bool, stays_lazy: bool = True) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    parameters = {placement: None for tensor in tensors if (placement := placement_at_rest(tensor))}
    lazies = [tensor for tensor in tensors if isinstance(tensor, Lazy)]
    with contextlib.ExitStack() as stack:
        sources = {id(lazy.source): lazy.source for lazy in lazies}
        wholes = {key: stack.enter_context(source.lend(escapes)) for key, source in sources.items()}
        for placement in parameters:
            stack.enter_context(placement.in_use(escapes))
        stack.enter_context(saved_weights.by_reference(parameters))
        reals = {id(x): x.view_of.within(wholes[id(x.source)]) if x.view_of else wholes[id(x.source)] for x in lazies}
        if lazies:
            args, kwargs = tree_map_only(Lazy, lambda lazy: reals[id(lazy)], (args, kwargs))
        result = func(*args, **kwargs)
        for lazy in lazies if escapes else ():
            lazy.handed_out = reals[id(lazy)].detach()

        def back(tensor: Tensor) -> Tensor:
            for lazy in lazies:
                if tensor is reals[id(lazy)]:
                    return lazy if stays_lazy else tensor.detach()
                whole = wholes[id(lazy.source)]
                if stays_lazy and not tensor.requires_grad and storages.is_alias(tensor, whole):
                    return Lazy.make(lazy.source, tensor, lazy.place, View.of(tensor, whole))
            return tensor

        return tree_map_only(Tensor, back, result) if lazies else result


@uncompiled
def call_on_whole(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation on parameters at rest and lazy tensors, as if their values were there."""
    name = getattr(func, "__name__", "")
    is_property = name in ("__get__", "__set__", "__delete__")
    name = func.__self__.__name__ if is_property else name
    if name in METADATA or name in LAYOUT or (is_property and name not in VALUED):
        with torch._C.DisableTorchFunctionSubclass():
            device = "meta" if name in LAYOUT else None
            return func(*(_outline(arg, device) if isinstance(arg, Tensor) else arg for arg in args), **kwargs)
    if name in CASTS and args and _casts_nothing(func, args, kwargs):
        return args[0]
    if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
        # The parameters only name where gradients are wanted, so they need not be whole.
        args, kwargs = tree_map_only(Tensor, _as_edge, (args, kwargs))
        if not any(isinstance(leaf, Lazy) for leaf in tree_leaves((args, kwargs))):
            return func(*args, **kwargs)
    return _run(func, args, kwargs, escapes=name in ESCAPES)
