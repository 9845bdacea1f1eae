"""Chooses how the caller's optimizer runs: as a fused kernel, as itself on flat shards, or as itself on owners."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

from ._library import Handle
from .config import override, resolve
from .on_owners import OnOwners
from .on_shards import OnShards
from .optimizers import ConfiguredOptimizer, fused_section, is_element_wise

if TYPE_CHECKING:
    from torch import nn

    from .state import State

OwnOptimizer = OnShards | OnOwners


def choose(optimizer: Any, module: nn.Module, state: State, config: Handle) -> OwnOptimizer | None:
    """Collective, for each plan. It makes the config agree. The result is None for a fused kernel."""
    if isinstance(optimizer, ConfiguredOptimizer):
        optimizer.sort_for(module)
    if optimizer is None or isinstance(optimizer, ConfiguredOptimizer):
        return None
    if section := fused_section(optimizer):
        override(config, "optimizer", section)
        return None
    chosen = _as_itself(
        optimizer, state, resolve(config, state.world.first_size)["zero_optimization"]["offload_optimizer"]
    )
    override(config, "optimizer", {"type": "SGD"})
    return chosen


def _as_itself(optimizer: Any, state: State, offload: dict[str, Any]) -> OwnOptimizer:
    if getattr(optimizer, "is_element_wise", False):
        return OnShards(optimizer, state)
    if is_element_wise(optimizer):
        with contextlib.suppress(ValueError):  # some of its settings need more than flat shards hold
            return OnShards(optimizer, state)
    if offload["device"] == "nvme":
        warnings.warn(
            f"{type(optimizer).__name__} steps whole tensors, so its state stays in host memory", stacklevel=2
        )
    return OnOwners(optimizer, state, is_offloaded=offload["device"] != "none")
