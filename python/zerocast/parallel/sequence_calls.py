"""Decides whether a call of a model is split over sequence ranks, and how."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..mesh import Axis
from .sequence_exchange import Slices
from .sequence_groups import Registration

# The inputs that a loader's adapter has made, with their Slices. They are slices whatever model gets them, and when.
adapted = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Mode:
    groups: Registration
    takes_slices: bool


@dataclass
class Call:
    """What the model's call has decided for its decoder."""

    axis: Axis | None  # None if this pass is not split
    takes_slices: bool
    given: dict[str, Any]
    slices: Slices | None = None  # if the adapter has told them
    keeps_slices: bool = False  # of a whole batch, for a loss that is summed over the ranks


class _Thread(threading.local):
    call: Call | None = None


thread = _Thread()


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    return _ScaleGradient.apply(x, factor) if x.requires_grad else x


def tokens_in(given: Any) -> Any:
    return given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]


def cut_inputs(given: dict[str, Any], start: int, length: int) -> dict[str, Any]:
    """Whatever has a value for each token is cut. The rest, such as flash attention's offsets, stays whole."""
    shape = tokens_in(given).shape[:2]

    def cut(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or (name == "attention_mask" and value.dim() == 4):
            return value
        if name == "position_ids":
            return value.narrow(-1, start, length)
        return value.narrow(1, start, length).contiguous() if value.shape[:2] == shape else value

    return {name: cut(name, value) for name, value in given.items()}


def has_cache(given: dict[str, Any]) -> bool:
    return given.get("cache") is not None or given.get("past_key_values") is not None


def decide(mode: Mode | None, module: nn.Module, given: dict[str, Any]) -> Call:
    tokens = tokens_in(given)
    if tokens is None and mode and getattr(module.config, "is_encoder_decoder", False):  # it reads sound or images
        tokens = given.get("labels") if given.get("decoder_input_ids") is None else given["decoder_input_ids"]
    if isinstance(tokens, Tensor) and tokens in adapted:
        if mode and not mode.takes_slices:
            raise ValueError(
                "with sequence_parallel_size alone the model cuts whole batches itself; drop the loader's adapter, or "
                "call UlyssesSPAttentionHF.register_with_transformers before initialize"
            )
        return Call(adapted[tokens].axis, True, given, adapted[tokens])
    if not mode or tokens is None:
        return Call(None, False, given)
    if not mode.takes_slices:
        wants_cache = has_cache(given) or (given.get("use_cache") and not module.training)
        return Call(None if wants_cache or tokens.shape[1] < mode.groups.size else mode.groups.axis, False, given)
    # Trainer evaluates on whole batches, which have their labels unshifted. Generation comes with a cache.
    is_whole = given.get("labels") is not None and given.get("shift_labels") is None
    generates = has_cache(given) and not torch.is_grad_enabled()
    is_off = generates or (not module.training and (mode.groups.disable_in_eval or is_whole))
    return Call(None if is_off else mode.groups.axis, True, given)
