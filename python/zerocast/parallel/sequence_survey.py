"""Finds what mixes tokens in a Transformers model, and so how it can be split over sequence ranks."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from .sequence_exchange import check_heads
from .wrapped_models import argument_names, decoder_of

RECURRENT = re.compile("Mamba|Recurrent|DeltaNet|DeltaRule|LinearAttention|Rwkv|LSTM")
ATTENTION = re.compile("Attention|Attn|Indexer|Fourier")
TOKEN_BY_TOKEN = re.compile("Norm|MLP|Mlp|FeedForward|FFN?$|Mo[eE]|Intermediate|Output|Linear|Activation|Connection")
TOWERS = re.compile("vision|visual|image|audio")
ACROSS_TOKENS = (nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm, nn.GroupNorm, nn.ZeroPad2d)
EXCHANGED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "conv"}


def _reads_other_tokens(module: nn.Module) -> bool:
    """Otherwise than by attention. A router with a capacity counts the tokens before each."""
    return (
        isinstance(module, ACROSS_TOKENS)
        or getattr(module, "trigram_input", False)
        or hasattr(module, "expert_capacity")
        or "ngram" in type(module).__name__.lower()
    )


def _is_recurrent(module: nn.Module) -> bool:
    has_decay = "A_log" in module._parameters  # as every state-space layer calls it
    return has_decay or isinstance(module, nn.RNNBase | nn.RNNCellBase) or bool(RECURRENT.search(type(module).__name__))


def _attends(module: nn.Module) -> bool:
    return any(ATTENTION.search(type(its).__name__) for its in module.modules())


def _mixes_tokens(module: nn.Module) -> bool:
    return _attends(module) or any(map(_reads_other_tokens, module.modules()))


def is_convolution(part: nn.Module) -> bool:
    """Or whatever else mixes tokens without attention."""
    return _mixes_tokens(part) and not _attends(part)


def takes_slices(part: nn.Module) -> bool:
    """An unknown part does not, since the whole sequence is always right."""
    is_known = TOKEN_BY_TOKEN.search(type(part).__name__) or type(part).__module__.startswith("torch.nn.")
    return bool(is_known) and not _mixes_tokens(part)


def parts_of(layer: nn.Module) -> Iterator[nn.Module]:
    for child in layer.children():
        yield from parts_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


def layers_in(module: nn.Module) -> Iterator[nn.Module]:
    """The members of a list that have both a part that mixes tokens, and one with weights that can take a slice."""
    for name, child in module.named_children():
        parts = list(parts_of(child)) if isinstance(module, nn.ModuleList) else []
        if any(map(_mixes_tokens, parts)) and any(takes_slices(its) and list(its.parameters()) for its in parts):
            yield from layers_in(child) if isinstance(child, nn.ModuleList) else [child]
        elif not TOWERS.search(name):
            yield from layers_in(child)


def _other_layer_types(config: Any) -> list[str]:
    return sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - EXCHANGED_LAYER_TYPES)


def obstacle_to_exchange(model: Any, decoder: nn.Module) -> str | None:
    """Why the decoder cannot run on a slice from end to end, with Ulysses' exchange in its attention."""
    if getattr(model.config, "is_encoder_decoder", False):
        return "it has an encoder and a decoder"
    if others := _other_layer_types(model.config):
        return f"it has {' and '.join(others)} layers"
    parts = (part for layer in layers_in(decoder) for part in parts_of(layer))
    served = {its for part in filter(is_convolution, parts) for its in part.modules()}
    for path, part in decoder.named_modules():
        if _reads_other_tokens(part) and part not in served:
            return f"{path} reads the neighbours of each token"
    if getattr(model, "_is_stateful", False):
        return "its layers carry a state"
    if not model._can_set_attn_implementation():
        return "its attention does not go through Transformers' AttentionInterface"
    if "position_ids" not in argument_names(decoder):
        return "it takes no position_ids"
    if isinstance(getattr(decoder, "pooler", None), nn.Linear):
        return "it pools the sequence itself"
    return None


def check_config(config: Any, ranks: int) -> None:
    if "linear_attention" in _other_layer_types(config):
        raise ValueError(
            f"{config.model_type} cannot be split over sequence ranks: its linear_attention layers are recurrent"
        )
    if isinstance(heads := getattr(config.get_text_config(), "num_attention_heads", None), int):
        check_heads(heads, ranks, f"of {config.model_type}")


def stacks_of(model: Any, ranks: int) -> list[nn.Module]:
    """The decoder, and the encoder if it reads text."""
    check_config(model.config, ranks)
    stacks = [decoder_of(model)]
    if getattr(model.config, "is_encoder_decoder", False) and model.main_input_name == "input_ids":
        stacks.append(model.get_encoder())
    for path, part in (its for stack in stacks for its in stack.named_modules()):
        if path and _is_recurrent(part):
            raise ValueError(f"{type(model).__name__} cannot be split over sequence ranks: {path} is recurrent")
    return list(dict.fromkeys(stacks))
