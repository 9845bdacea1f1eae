"""DeepSpeed's names for what can be offloaded between phases, and for where it goes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any


class OffloadStateTypeEnum(str, enum.Enum):
    """In the order of zc_state_kind's bits."""

    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


def kinds_of(include: Iterable[Any] | None) -> int:
    every: list[Any] = list(OffloadStateTypeEnum)
    chosen: Any = every if include is None else [include] if isinstance(include, str) else include
    return sum({1 << every.index(OffloadStateTypeEnum(kind)) for kind in chosen})


MODEL_WEIGHTS = kinds_of([OffloadStateTypeEnum.lp_params])
