"""Counts the floating-point operations of matrix products, convolutions and attention, as they run."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_flop_count


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """Several heads of the query may share one of the key."""
    heads = query.shape[:2]
    return int(sdpa_flop_count(query.shape, (*heads, *key.shape[2:]), (*heads, *value.shape[2:])))


def _grouped_product(left: Any, right: Any, *_: Any, **__: Any) -> int:
    """Each row meets one expert's matrix."""
    return 2 * math.prod(left.shape) * right.shape[-1]


# By name, what PyTorch's own table lacks.
FORMULAS = {"_scaled_dot_product_flash_attention_for_cpu": _attention, "_grouped_mm": _grouped_product}


class Counter(TorchDispatchMode):
    """PyTorch's FlopCounterMode replaces some operations by their parts, which would change the step's rounding."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, getattr(func, "overloadpacket", None)
        if packet is None:
            return func(*args, **kwargs)
        formula: Any = FORMULAS.get(packet.__name__) or flop_registry.get(packet)
        if not formula and torch.is_inference_mode_enabled():  # there, `linear` arrives whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if formula:
            self.flops += formula(*args, **kwargs, out_val=result)
        return result
