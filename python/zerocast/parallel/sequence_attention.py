"""Ulysses within Transformers' attention and masks.

In a split pass, the model's call for a mask gives a `WholeMask`. Attention exchanges its inputs when it is handed one.
So recomputation needs no state from outside a layer's arguments, and other models, such as a vision tower, run as ever.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..mesh import Axis
from ..storages import uncompiled
from .sequence_exchange import Slices
from .sequence_pieces import Pieces

CAUSAL, SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
MASK_FUNCTIONS = (
    CAUSAL,
    SLIDING,
    "create_chunked_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
)
PADDING = "create_recurrent_attention_mask"  # for convolutions, which get the joined sequence
LONE = "_zerocast_sequence_groups"  # on the attention of a layer that is outside any model
OVERLAYS = ("or_mask_function", "and_mask_function", "block_sequence_ids")


class CannotExchange(ValueError):
    """What only a pass can show. A decoder then runs it again, with its attention on the joined sequence."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot be split over sequence ranks: {reason}")
        self.reason = reason


class MaskWasRead(AttributeError):
    """Has the effect of `CannotExchange`, and is an AttributeError so that `hasattr` still works."""

    reason = "its layers compute with the attention mask themselves"


@dataclass(slots=True)
class Pass:
    """One split call of a decoder, with the mask and the positions of the whole sequence, if it was given them."""

    name: str
    slices: Slices
    mask: Any
    positions: Tensor | None
    has_attended: bool = False

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.name} cannot be split over sequence ranks: {reason}")

    def give_up(self, reason: str) -> NoReturn:
        raise CannotExchange(self.name, reason)


class _Thread(threading.local):
    running: Pass | None = None


thread = _Thread()


@dataclass(slots=True, eq=False)
class WholeMask:
    of: Pass
    mask: Any  # what the attention function takes, or Pieces

    def __getattr__(self, name: str) -> NoReturn:
        raise MaskWasRead(f"under sequence parallelism only the attention function may read the mask, not .{name}")

    def _refuse(self, *_: Any) -> NoReturn:
        self.of.give_up(MaskWasRead.reason)

    __getitem__ = __add__ = __radd__ = __invert__ = _refuse


def _whole_mask(name: str, create: Callable[..., Any], running: Pass, given: dict[str, Any]) -> Any:
    config, embeds, slices = given["config"], given["inputs_embeds"], running.slices
    if name != PADDING and running.mask is not None and len(running.mask.shape) == 4:
        return running.mask
    positions = None if given.get("position_ids") is None else running.positions
    if positions is not None and positions.dim() == 3:  # multimodal rotary positions, with those of the text first
        positions = positions[0]
    is_plain = name in (CAUSAL, SLIDING) and all(given.get(overlay) is None for overlay in OVERLAYS)
    if is_plain and config._attn_implementation == "sdpa" and getattr(config, "is_causal", True):
        window = config.sliding_window if name == SLIDING else None
        if pieces := Pieces.find(slices.total, running.mask, positions, window, embeds.device):
            return pieces
    # Only the shape, the type and the device of the embeddings are read.
    whole = {"inputs_embeds": embeds.new_empty(()).expand(len(embeds), slices.total, 1), "attention_mask": running.mask}
    if "position_ids" in given:
        whole["position_ids"] = positions
    if given.get("block_sequence_ids") is not None:
        whole["block_sequence_ids"] = slices.join(given["block_sequence_ids"])
    return create(**given | whole)


def _for_whole_sequences(name: str, create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not (running := thread.running) or kwargs.get("encoder_hidden_states") is not None:
            return create(*args, **kwargs)
        given = dict(zip(("config", "inputs_embeds", "attention_mask", "cache")[: len(args)], args, strict=True))
        mask = uncompiled(_whole_mask)(name, create, running, given | kwargs)
        return mask if name == PADDING else WholeMask(running, mask)

    wrapper.is_ours = True  # type: ignore[attr-defined]
    return wrapper


class _Share:
    """An attention module, as it looks with a share of its heads."""

    def __init__(self, module: nn.Module, **fields: Any) -> None:
        vars(self).update(fields, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _at_true_positions(module: Any, query: Tensor, slices: Slices) -> Tensor:
    """Llama 4 scales its queries by their places, which it has counted from the start of the slice."""
    places = torch.arange(1, slices.length + 1, device=query.device)
    taken, due = (
        1 + module.attn_scale * torch.log1p(its // module.floor_scale) for its in (places, places + slices.start)
    )
    return (query * (due / taken)[:, None]).to(query.dtype)


@uncompiled
def _attend_to_whole(
    core: Callable[..., Any], module: Any, inputs: list[Tensor], whole: WholeMask, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, None]:
    running, slices, axis = whole.of, whole.of.slices, whole.of.slices.axis
    running.has_attended = True
    if kwargs.get("position_bias") is not None or kwargs.get("indices") is not None:
        running.give_up("its attention takes a bias or a choice of keys that was computed from one slice")
    if any(its.shape[2] != slices.length for its in inputs):
        running.give_up("its attention has other keys than one for each token")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        inputs[0] = _at_true_positions(module, inputs[0], slices)
    query, key, value = (its.transpose(1, 2) for its in slices.to_heads(*(its.transpose(1, 2) for its in inputs)))

    def own_heads(tensor: Tensor) -> Tensor:
        return tensor.narrow(0, axis.index * query.shape[1], query.shape[1])

    fields: dict[str, Any] = {"num_key_value_groups": query.shape[1] // key.shape[1]}
    if isinstance(sinks := getattr(module, "sinks", None), Tensor):
        fields["sinks"] = own_heads(sinks)
    if kwargs.get("s_aux") is not None:
        kwargs["s_aux"] = own_heads(kwargs["s_aux"])
    if kwargs.get("position_ids") is not None:  # flash attention finds packed documents by them
        positions = running.positions
        kwargs["position_ids"] = positions[0] if positions is not None and positions.dim() == 3 else positions
    share = _Share(module, **fields)

    def attention(*tensors: Any, **options: Any) -> Tensor:
        return core(share, *tensors, *args, **kwargs | options)[0]

    if isinstance(whole.mask, Pieces):
        return slices.to_tokens(whole.mask.attend(attention, query, key, value)), None
    return slices.to_tokens(attention(query, key, value, whole.mask)), None


@uncompiled
def _mask_of_lone_layer(module: nn.Module, axis: Axis, length: int, mask: Any, positions: Any) -> WholeMask:
    """Without a decoder around it, as in a pipeline, a layer knows nothing of the other slices, so all are equal."""
    running = Pass(type(module).__name__, slices := Slices(axis, (length,) * axis.size), mask, None)
    if mask is not None and mask.shape[-1] != slices.total:
        running.refuse(f"its mask covers {mask.shape[-1]} tokens, and must cover all {slices.total}")
    running.positions = None if positions is None else slices.join(positions, -1)
    return WholeMask(running, mask)


def _attend(
    core: Any,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(attention_mask, WholeMask):
        return _attend_to_whole(core, module, [query, key, value], attention_mask, args, kwargs)
    if (running := thread.running) and not getattr(module, "is_cross_attention", False):
        running.give_up(f"{type(module).__name__} gets no mask from Transformers' masking_utils")
    if (groups := vars(module).get(LONE)) and (module.training or not groups.disable_in_eval):
        whole = _mask_of_lone_layer(module, groups.axis, query.shape[2], attention_mask, kwargs.get("position_ids"))
        return _attend_to_whole(core, module, [query, key, value], whole, args, kwargs)
    return core(module, query, key, value, attention_mask, *args, **kwargs)


def attention_in(module: nn.Module) -> list[Any]:
    """Transformers' attention modules."""
    return [
        its for its in module.modules() if hasattr(its, "is_causal") and hasattr(vars(its).get("config"), "sub_configs")
    ]


def intercept(decoder: nn.Module) -> None:
    """Changes Transformers' functions for the whole process. Outside a split pass they do what they did."""
    interface = sys.modules["transformers.modeling_utils"].AttentionInterface
    if not hasattr(interface, "get_interface"):
        raise RuntimeError("sequence parallelism needs Transformers 5; upgrade it")
    if not hasattr(find := interface.get_interface, "is_ours"):

        def get_interface(self: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
            return functools.partial(_attend, find(self, *args, **kwargs))

        get_interface.is_ours = True  # type: ignore[attr-defined]
        interface.get_interface = get_interface
    for names in (vars(sys.modules[kind.__module__]) for kind in type(decoder).__mro__):
        for name in (*MASK_FUNCTIONS, PADDING):
            if name in names and not hasattr(names[name], "is_ours"):
                names[name] = _for_whole_sequences(name, names[name])
