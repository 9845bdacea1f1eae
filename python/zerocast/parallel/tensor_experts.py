"""Experts under tensor parallelism alone: each rank has a slice of every one."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from . import tensor_layers as layers
from .tensor_cuts import Cuts
from .tensor_rules import (
    SECTION,
    base_of,
)


def plan_experts(cuts: Cuts, path: str, outer: nn.Module) -> None:
    """Transformers' plans leave experts to expert parallelism. Without that, each is cut as an MLP is, by the layout
    that it declares. Any other kind stays whole."""
    module: Any = base_of(outer)
    weights = dict(module.named_parameters())
    up = "gate_up_proj" if module.has_gate else "up_proj"
    known = {up, "down_proj"} | ({f"{up}_bias", "down_proj_bias"} if module.has_bias else set())
    if weights.keys() != known or getattr(module, "has_post_expert_norm", False) or "forward" in vars(module):
        return
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    width = weights["down_proj"].shape[inputs]
    wrappers = [its for its in outer.modules() if "base_layer" in its._modules]
    if width % cuts.axis.size or any(type(its).__name__ != "ParamWrapper" for its in wrappers):
        return
    sections = (width, width) if module.has_gate and getattr(module, "is_concatenated", True) else ()
    dims = {up: (outputs, sections), "down_proj": (inputs, ()), f"{up}_bias": (1, sections)}
    for name in dims.keys() & known:
        cuts.cut(f"{path}.{name}", weights[name], *dims[name])
    views: dict[str, layers.View] = {"down_proj_bias": functools.partial(layers.on_first_rank, cuts.axis)}
    cuts.others.append((module, layers.Experts(cuts.axis), views if module.has_bias else {}))
    plan_adapters_of_experts(cuts, path, outer)


def plan_adapters_of_experts(cuts: Cuts, path: str, outer: Any) -> None:
    while "base_layer" in outer._modules:
        if type(outer).__name__ != "ParamWrapper":
            raise ValueError(f"{SECTION}: {path} has an adapter of the kind {type(outer).__name__}, and not LoRA")
        _, split = cuts.parameters[outer.get_param()]
        cuts_outputs = (split.dim == 1) == outer._did_swap_in_out_features
        cut, whole = (outer.lora_B, outer.lora_A) if cuts_outputs else (outer.lora_A, outer.lora_B)
        for matrix in cut.values():
            cuts.cut(f"an adapter of {path}", matrix.weight, int(not cuts_outputs), split.sections)
        cuts.partial += whole.parameters()
        outer = outer.base_layer
