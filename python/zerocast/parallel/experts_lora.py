"""PEFT's LoRA on stacked experts, from `target_parameters`. Each expert's adapter stays with that expert."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from ..mesh import Axis
from ..splits import Split, mark_split, split_of, split_parameter


def adapters_in(block: nn.Module, stacked: set[nn.Parameter]) -> list[Any]:
    """PEFT's wrappers, one for each of those parameters that has adapters."""
    wrappers: list[Any] = [its for its in block.modules() if "parameter_name" in vars(its) and hasattr(its, "lora_A")]
    return [wrapper for wrapper in wrappers if wrapper.get_param() in stacked]


def weights_of(wrapper: Any) -> list[nn.Parameter]:
    return [*wrapper.lora_A.parameters(), *wrapper.lora_B.parameters()]


def _delta_weight(wrapper: Any, adapter_name: str, *_: Any, **__: Any) -> Tensor:
    left, right, scaling = wrapper.get_delta_factors(adapter_name)
    return scaling * (left @ right)


def _refuse_new_adapters(wrapper: Any, _: Any) -> None:
    for name in wrapper.active_adapters:
        if name in wrapper.lora_A and not split_of(wrapper.lora_A[name].weight):
            raise RuntimeError(
                f"the adapter {name!r} of {wrapper.parameter_name} came after the experts were split; add it before "
                "initialize"
            )


def split_adapters(wrapper: Any, count: int, axis: Axis, path: str) -> None:
    """Collective. A's rows go by expert and then by rank, and B's columns by rank and then by expert."""
    for name in wrapper.lora_A:
        first, second, rank = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.r[name]
        splits = {"A": (first, Split(axis, 0)), "B": (second, Split(axis, 1, (count,) * rank if rank > 1 else ()))}
        is_share = len(first) < count * rank  # split before, or made for a model that was
        for letter, (weight, split) in splits.items():
            if is_share:
                mark_split(weight, split)
            else:
                split_parameter(weight, split, f"lora_{letter} of {path}.{wrapper.parameter_name}")
    wrapper.num_experts = count // axis.size
    if wrapper.num_experts == 1:  # PEFT would take that for a plain matrix, which may be stored the other way round
        wrapper.get_delta_weight = functools.partial(_delta_weight, wrapper)
    if _refuse_new_adapters not in wrapper._forward_pre_hooks.values():
        wrapper.register_forward_pre_hook(_refuse_new_adapters)
