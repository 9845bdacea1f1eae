"""PyTorch's storages: who owns one, who else points into it, and how to move it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function")
_C: Any = torch._C

# A storage that can be given other memory may point into the runtime's, since its views can be rescued later.
CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

# Keeps torch.compile from tracing a function, and unlike torch.compiler.disable does not import the compiler.
uncompiled: Callable[[Function], Function] = torch._disable_dynamo  # type: ignore[attr-defined,assignment]
is_alias: Any = _C._is_alias_of
storage_key: Any = _C._storage_address

# By storage, the objects that must hear of an edit that PyTorch does not count. Each has the fields `edited` and
# `can_be_saved_by_reference`.
owners: dict[int, Any] = {}


def owner_of(tensor: Tensor) -> Any:
    try:
        return owners.get(storage_key(tensor))
    except RuntimeError:  # it has no storage
        return None


def users(storage: torch.UntypedStorage) -> int:
    """The tensors that point into it."""
    return _C._storage_Use_Count(storage._cdata) - 1


def move(storage: torch.UntypedStorage, target: Tensor, name: str) -> None:
    """All tensors on `storage` now see the memory of `target`, which gets theirs."""
    if not CAN_MOVE:
        raise RuntimeError(
            f"the memory of {name} is about to go, and PyTorch {torch.__version__} cannot move the views of it that "
            "are still alive, such as a state_dict's; clone or delete them first, or upgrade PyTorch"
        )
    storage._swap_data_ptr_(target.untyped_storage())  # type: ignore[attr-defined]


@contextlib.contextmanager
def _outside_all_modes() -> Iterator[None]:
    with _C._InferenceMode(False), _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        yield


def unobserved() -> contextlib.AbstractContextManager[None]:
    """For our own tensor operations, which no mode or transform of the caller's may see or change."""
    if torch.is_inference_mode_enabled() or _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active():
        return _outside_all_modes()
    return _C.DisableTorchFunction()


class View(NamedTuple):
    """Where a tensor lies within a contiguous one."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int  # in bytes

    @staticmethod
    def of(tensor: Tensor, whole: Tensor) -> View:
        offset = tensor.storage_offset() * tensor.itemsize - whole.storage_offset() * whole.itemsize
        return View(tensor.dtype, tensor.shape, tensor.stride(), int(offset))

    def within(self, whole: Tensor) -> Tensor:
        """It shares the count of edits with `whole`."""
        if self.dtype != whole.dtype:
            whole = whole.view(-1).view(self.dtype)
        return whole.as_strided(self.shape, self.stride, whole.storage_offset() + self.offset // self.dtype.itemsize)
