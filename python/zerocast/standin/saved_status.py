"""TRL's fused losses read `ds_status` in backward, from the weight that their forward saved.

Autograd gives DeepSpeed the parameter itself there. We save weights through hooks, and what passes through those comes
back as a new plain tensor, without attributes. So the attribute has to be one of the class.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..parameters import ZeroParamStatus
from ..storages import owner_of


class SavedStatus:
    """Only the values of a stage-3 parameter have it, and only during backward. They are whole by then."""

    def __get__(self, tensor: Tensor | None, kind: Any = None) -> Any:
        if tensor is None:
            return self
        if "ds_status" in vars(tensor):
            return vars(tensor)["ds_status"]
        is_in_backward = torch._C._current_graph_task_id() != -1
        if is_in_backward and hasattr(getattr(owner_of(tensor), "parameter", None), "ds_id"):
            return ZeroParamStatus.AVAILABLE
        raise AttributeError(f"'{type(tensor).__name__}' object has no attribute 'ds_status'")

    def __set__(self, tensor: Tensor, status: Any) -> None:
        """torch.compile lists the attributes of Tensor, and fails on one that cannot be set."""
        vars(tensor)["ds_status"] = status


def install() -> None:
    Tensor.ds_status = SavedStatus()  # type: ignore[attr-defined]
