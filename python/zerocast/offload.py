"""DeepSpeed's names for what can be offloaded between phases, and for where it goes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

from ._library import call


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


KINDS: dict[OffloadStateTypeEnum, int] = {
    OffloadStateTypeEnum.optim_states: call.OPTIMIZER_STATES,
    OffloadStateTypeEnum.hp_params: call.MASTER_WEIGHTS,
    OffloadStateTypeEnum.lp_params: call.MODEL_WEIGHTS,
    OffloadStateTypeEnum.lp_grads: call.GRADIENTS,
    OffloadStateTypeEnum.contiguous_grad_buffer: call.GRADIENT_BUFFERS,
}
MODEL_WEIGHTS: int = call.MODEL_WEIGHTS


def kinds_of(include: Iterable[Any] | None) -> int:
    chosen: Any = KINDS if include is None else [include] if isinstance(include, str) else include
    return sum({KINDS[OffloadStateTypeEnum(kind)] for kind in chosen})
