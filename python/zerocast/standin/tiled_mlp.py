"""DeepSpeed's TiledMLP, which Axolotl uses for long sequences. It needs no sequence parallelism."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class TiledMLP:
    @staticmethod
    def apply(
        fn: Callable[[nn.Module, Tensor], Tensor], module: nn.Module, x: Tensor, shards: int, compute_params: Any = None
    ) -> Tensor:
        """`fn(module, x)` on one part of the sequence at a time, which backward computes again. Autograd sums the
        parts' gradients before the engine sees them, so `compute_params` is not needed."""
        return torch.cat([checkpoint(fn, module, part, use_reentrant=False) for part in x.chunk(shards, -2)], -2)
