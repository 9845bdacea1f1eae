"""PyTorch's `clip_grad_norm_` on a mesh. Left alone, each rank would take the norm of only its own slices."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..lazy import Lazy
from ..window import Gradient


def _with_other_slices(tensor: Tensor, order: float) -> Tensor:
    """Collective for the gradient of a split parameter. The norm of its slices' norms is that of the global tensor."""
    source = tensor.source if isinstance(tensor, Lazy) and not tensor.view_of else None
    if not isinstance(source, Gradient) or not (split := source.placement.home.split):
        return tensor
    return split.axis.all_gather(torch.linalg.vector_norm(tensor, order))


def guard() -> None:
    module: Any = torch.nn.utils.clip_grad
    plain = getattr(module, "_get_total_norm", None)
    if not plain or hasattr(plain, "counts_all_slices"):
        return

    @functools.wraps(plain)
    def total_norm(tensors: Tensor | Iterable[Tensor], norm_type: float = 2.0, *args: Any, **kwargs: Any) -> Tensor:
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        return plain([_with_other_slices(its, float(norm_type)) for its in listed], norm_type, *args, **kwargs)

    total_norm.counts_all_slices = True  # type: ignore[attr-defined]
    module._get_total_norm = torch.nn.utils.get_total_norm = total_norm
