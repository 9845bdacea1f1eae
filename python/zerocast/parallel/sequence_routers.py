"""The load-balancing loss of a mixture of experts. It is a product of two means over all tokens, so the mean of the
slices' losses is not the loss of the sequence."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .collectives import copy_to, sum_over
from .sequence_exchange import Slices

NAME = "load_balancing_loss_func"
ARGUMENTS = ["gate_logits", "num_experts", "top_k", "attention_mask"]
_sliced = WeakIdKeyDictionary()


def note(router_logits: Sequence[Tensor], slices: Slices, share: float) -> None:
    """These are of one slice. Their loss is to be `share` times that of the whole sequence."""
    _sliced[router_logits[0]] = slices, share


def _loss(gate_logits: Sequence[Tensor], num_experts: int, top_k: int = 2, attention_mask: Any = None) -> Tensor:
    slices, share = _sliced[gate_logits[0]]
    if attention_mask is None:
        counted = gate_logits[0].new_ones(len(gate_logits[0]), dtype=torch.float32)
    else:
        is_whole = attention_mask.numel() > len(gate_logits[0])
        counted = (slices.cut(attention_mask) if is_whole else attention_mask).flatten().float()
    chosen, wanted = counted.new_zeros(num_experts), counted.new_zeros(num_experts)
    for logits in gate_logits:
        odds = logits.softmax(-1)
        chosen.index_add_(0, odds.topk(top_k).indices.flatten(), counted.repeat_interleave(top_k))
        wanted = wanted + (odds * counted[:, None]).sum(0)
    mine = torch.cat([chosen, wanted, counted.sum(0, keepdim=True) * len(gate_logits)])
    # Each rank weights its loss by its count of labels, so backward sums those weights too.
    chosen, wanted, tokens = copy_to(sum_over(mine, slices.axis), slices.axis).split(num_experts)
    return (chosen.detach() * wanted).sum() * (num_experts * share) / tokens.detach()[0] ** 2


def _over_slices(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def wrapper(gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(gate_logits, tuple) or not gate_logits or gate_logits[0] not in _sliced:
            return plain(gate_logits, *args, **kwargs)
        if list(inspect.signature(plain).parameters) != ARGUMENTS:
            raise ValueError(f"the router loss of {plain.__module__} cannot be split over sequence ranks; turn it off")
        return _loss(gate_logits, *args, **kwargs)

    wrapper.is_ours = True  # type: ignore[attr-defined]
    return wrapper


def intercept(model: nn.Module) -> None:
    files = [sys.modules[kind.__module__] for kind in type(model).__mro__]
    if files := [file for file in files if hasattr(file, NAME)]:
        files.append(importlib.import_module("transformers.models.mixtral.modeling_mixtral"))  # TRL takes it for all
    for file in files:
        if not hasattr(getattr(file, NAME), "is_ours"):
            setattr(file, NAME, _over_slices(getattr(file, NAME)))
