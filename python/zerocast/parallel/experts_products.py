"""What the experts of one rank compute, on the rows that have come for them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..accelerator import Cpu

# Transformers' ways to run the same products. Any other is a kernel that the user has chosen, and stays.
PLAIN_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm")
PLAIN_PARAMETERS = {f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias")}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ALIGNMENT, MOST_GROUPS = 16, 1023  # of PyTorch's grouped product, in bytes and matrices


class Groups(NamedTuple):
    """Of rows that are sorted by expert."""

    sizes: list[int]
    ends: Tensor  # the running sums of those, on the device
    experts: Tensor  # of each row


def has_common_form(module: Any) -> bool:
    """Whether the attributes of Transformers' experts interface tell all that the module's own forward does."""
    origin = getattr(type(module).forward, "__globals__", {}).get("__name__")
    own = dict(module.named_parameters(recurse=False))
    return (
        origin == "transformers.integrations.moe"
        and module.config._experts_implementation in PLAIN_IMPLEMENTATIONS
        and own.keys() <= PLAIN_PARAMETERS
        and all(parameter.dtype in FLOATS for parameter in own.values())
    )


def as_autocast_would(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def product_in_turn(rows: Tensor, weights: Tensor, biases: Tensor | None, groups: Groups) -> Tensor:
    """`weights` has the shape (experts, inputs, outputs). The plain twin of `grouped_product`."""
    # Unbinding the matrices as they are stored gives their gradient that layout too, which spares it a copy.
    is_stored_so = weights.stride(-1) == 1
    matrices = weights.unbind() if is_stored_so else [matrix.T for matrix in weights.mT.unbind()]
    parts = zip(rows.split(groups.sizes), matrices, strict=True)
    if biases is None:
        return torch.cat([part @ matrix for part, matrix in parts])
    return torch.cat([torch.addmm(bias, *part) for bias, part in zip(biases.unbind(), parts, strict=True)])


def grouped_product(rows: Tensor, weights: Tensor, biases: Tensor | None, groups: Groups) -> Tensor:
    product = functional.grouped_mm(rows.contiguous(), weights, offs=groups.ends)
    if biases is None:
        return product
    # Indexing the biases would add up their gradients in an order that depends on timing.
    is_of_expert = groups.experts[:, None] == torch.arange(len(biases), device=rows.device)
    return torch.addmm(product, is_of_expert.to(biases.dtype), biases)


def can_group(rows: Tensor, weights: Tensor, accelerator: Cpu) -> bool:
    is_aligned = all(length * weights.itemsize % ALIGNMENT == 0 for length in weights.shape[1:])
    return is_aligned and len(rows) > 0 and len(weights) <= MOST_GROUPS and accelerator.has_grouped_products(rows.dtype)


def _project(module: Any, groups: Groups, accelerator: Cpu | None, name: str, rows: Tensor) -> Tensor:
    weights = as_autocast_would(getattr(module, name))
    weights = weights if module.is_transposed else weights.mT
    biases = getattr(module, f"{name}_bias").to(weights.dtype) if module.has_bias else None
    rows = rows.to(weights.dtype)
    product = grouped_product if accelerator and can_group(rows, weights, accelerator) else product_in_turn
    return product(rows, weights, biases, groups)


def run_common_form(module: Any, rows: Tensor, groups: Groups, accelerator: Cpu | None) -> Tensor:
    """Without an accelerator no product is grouped. Every weight gets a gradient, even from no rows at all."""
    project = functools.partial(_project, module, groups, accelerator)
    if module.has_gate:
        inner = module._apply_gate(project("gate_up_proj", rows))
    else:
        inner = module.act_fn(project("up_proj", rows))
    result = project("down_proj", inner)
    has_norm = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm(result, groups.experts) if has_norm else result


def run_own_forward(forward: Any, rows: Tensor, experts: Tensor) -> Tensor:
    """As if each row were a token that has chosen one expert, with a weight of 1."""
    if not (count := len(rows)):
        # A forward may skip idle experts. But this rank must hand in their gradients, and go backward with the others.
        rows, experts = functional.pad(rows, (0, 0, 0, 1)), experts.new_zeros(1)
    return forward(rows, experts[:, None], rows.new_ones((len(rows), 1)))[:count]
