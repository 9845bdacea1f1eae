"""DeepSpeed's calls around the config's `torch_autocast`."""

from __future__ import annotations

from typing import Any

import torch

__all__ = ["get_default_autocast_lower_precision_modules", "init_autocast_params"]


def get_default_autocast_lower_precision_modules() -> list[str]:
    """DeepSpeed's default for `torch_autocast.lower_precision_safe_modules`, which scripts extend."""
    kinds = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    return [f"{kind.__module__}.{kind.__name__}" for kind in kinds]


def init_autocast_params(engine: Any, dtype: torch.dtype, torch_autocast_lower_precision_safe_modules: Any) -> None:
    raise NotImplementedError(
        "init_autocast_params cannot make some modules' weights and gradients travel in 16 bits; enable bf16, or set "
        "communication_data_type for all gradients. torch_autocast in the config needs no call"
    )
