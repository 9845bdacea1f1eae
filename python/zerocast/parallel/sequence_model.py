"""The forward pass of a Transformers model that is split over sequence ranks.

A model takes either *slices*, as after DeepSpeed's registration, or *whole batches*, which it cuts itself. Then its
results are the same on all ranks of the group, and the engine averages their gradients. That is right for whatever
all ranks compute alike, so only a slice's gradient is multiplied by the ranks, where the slices were joined.
"""

from __future__ import annotations

import re
import sys
import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..mesh import Axis
from ..storages import uncompiled
from . import sequence_attention, sequence_routers, wrapped_models
from .collectives import sum_over
from .same_batch import SameBatch
from .sequence_attention import Pass, WholeMask
from .sequence_exchange import Slices, check_heads, lengths_of
from .sequence_groups import Registration
from .wrapped_models import (
    Forward,
    argument_names,
    count_labels,
    decoder_of,
    predicts_next_token,
    pretrained_in,
    replaced,
    shifted,
    takes_shift_labels,
)

LAYERS_ACROSS_TOKENS = (nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase)
SPLIT_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
MODE = "_zerocast_sequence_mode"
POOLED_HEADS = ("ForSequenceClassification", "ForQuestionAnswering", "ForMultipleChoice")
# The inputs that a loader's adapter has made, with their Slices. They are slices whatever model gets them, and when.
adapted = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Mode:
    groups: Registration
    takes_slices: bool


@dataclass
class _Call:
    """What the model's call has decided for its decoder."""

    axis: Axis | None  # None if this pass is not split
    takes_slices: bool
    given: dict[str, Any]
    slices: Slices | None = None  # if the adapter has told them
    keeps_slices: bool = False  # of a whole batch, for a loss that is summed over the ranks


class _Thread(threading.local):
    call: _Call | None = None


_thread = _Thread()


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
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


def _has_cache(given: dict[str, Any]) -> bool:
    return given.get("cache") is not None or given.get("past_key_values") is not None


def _decide(mode: Mode | None, module: nn.Module, given: dict[str, Any]) -> _Call:
    tokens = tokens_in(given)
    if isinstance(tokens, Tensor) and tokens in adapted:
        if mode and not mode.takes_slices:
            raise ValueError(
                "with sequence_parallel_size alone the model cuts whole batches itself; drop the loader's adapter, or "
                "call UlyssesSPAttentionHF.register_with_transformers before initialize"
            )
        return _Call(adapted[tokens].axis, True, given, adapted[tokens])
    if not mode or tokens is None:
        return _Call(None, False, given)
    if not mode.takes_slices:
        wants_cache = _has_cache(given) or (given.get("use_cache") and not module.training)
        return _Call(None if wants_cache or tokens.shape[1] < mode.groups.size else mode.groups.axis, False, given)
    # Trainer evaluates on whole batches, which have their labels unshifted. Generation comes with a cache.
    is_whole = given.get("labels") is not None and given.get("shift_labels") is None
    generates = _has_cache(given) and not torch.is_grad_enabled()
    is_off = generates or (not module.training and (mode.groups.disable_in_eval or is_whole))
    return _Call(None if is_off else mode.groups.axis, True, given)


class _Model(Forward):
    mode: Mode | None = None

    def _check_slices(self, given: dict[str, Any]) -> None:
        name = type(self.module).__name__
        if name.endswith(POOLED_HEADS):
            raise ValueError(
                f"the head of {name} needs the whole sequence; give whole batches, with sequence_parallel_size in the "
                "config and no registration"
            )
        if given.get("labels") is None or not predicts_next_token(self.module):
            return
        if given.get("shift_labels") is None:
            raise ValueError(
                "labels cannot be shifted within a slice, whose last token has its label on the next rank; take "
                "batches from UlyssesSPDataLoaderAdapter, or pass shift_labels too"
            )
        if not takes_shift_labels(self.module) and type(self.module).forward.__module__.startswith("transformers."):
            raise ValueError(
                f"{name} ignores shift_labels; call it without labels, and compute the loss from its logits"
            )

    def _keeps_slices(self, given: dict[str, Any]) -> bool:
        keeps_some = isinstance(kept := given.get("logits_to_keep"), Tensor) or kept
        is_plain = given.get("return_dict") is not False and not keeps_some and not given.get("fused_lm_head")
        return given.get("labels") is not None and is_plain and takes_shift_labels(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if wrapped_models.thread.runs_head_alone:
            return self.__wrapped__(*args, **kwargs)
        call = _decide(self.mode, self.module, given := self.by_name(args, kwargs))
        with replaced(_thread, "call", call):
            if call.axis and call.takes_slices:
                self._check_slices(given)
            elif call.axis and self._keeps_slices(given):
                call.keeps_slices = True
                return self._with_summed_loss(call.axis, given)
            return self.__wrapped__(*args, **kwargs)

    def _with_summed_loss(self, axis: Axis, given: dict[str, Any]) -> Any:
        targets = shifted(given["labels"]) if given.get("shift_labels") is None else given["shift_labels"]
        count = count_labels(targets) if given.get("num_items_in_batch") is None else given["num_items_in_batch"]
        mine = Slices(axis, lengths_of(targets.shape[1], axis.size)).cut(targets).contiguous()
        output = self.__wrapped__(**given | {"labels": mine, "shift_labels": mine, "num_items_in_batch": count})
        for name in ("loss", "aux_loss"):
            if isinstance(output.get(name), Tensor):
                output[name] = _scale_gradient(sum_over(output[name], axis), axis.size)
        return output


def _with_furthest_position(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Dynamic and long rotary embeddings choose their frequencies by the largest position that they are given."""
    if not (running := sequence_attention.thread.running):
        return None
    mine = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
    last = mine.new_full((), running.slices.total - 1) if running.positions is None else running.positions.max()
    longer = torch.cat([mine, last.expand(*mine.shape[:-1], 1)], -1)
    return (
        (args, kwargs | {"position_ids": longer})
        if "position_ids" in kwargs
        else ((args[0], longer, *args[2:]), kwargs)
    )


def _without_furthest_position(module: nn.Module, args: Any, output: Any) -> Any:
    return tree_map_only(Tensor, lambda its: its[..., :-1, :], output) if sequence_attention.thread.running else None


class _Decoder(Forward):
    mode: Mode | None = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.name = type(module).__name__
        self.same_batch: SameBatch | None = None
        # These count positions in their own way, from the padding.
        self.needs_positions = any(
            hasattr(its, "create_position_ids_from_input_ids") or "LearnedPositional" in type(its).__name__
            for its in module.modules()
        )
        for part in module.modules():
            if any(kind in str(getattr(part, "rope_type", "")) for kind in ("dynamic", "longrope")):
                part.register_forward_pre_hook(_with_furthest_position, with_kwargs=True)
                part.register_forward_hook(_without_furthest_position)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self.by_name(args, kwargs)
        call = _thread.call or _decide(self.mode, self.module, given)
        if not call.axis:
            return self.__wrapped__(*args, **kwargs)
        if given.get("output_attentions") or _has_cache(given):
            raise ValueError("sequence parallelism has no attention weights and no cache; leave them out of this call")
        running, mine = (self._from_slices if call.takes_slices else self._from_whole)(call.axis, call, given)
        if mine.get("position_ids") is None:
            if self.needs_positions:
                running.refuse("it needs position_ids in each batch")
            slices, device = running.slices, tokens_in(given).device
            mine["position_ids"] = torch.arange(slices.start, slices.start + slices.length, device=device)[None]
        if isinstance(running.mask, dict):  # one for each type of layer
            mine["attention_mask"] = {kind: WholeMask(running, mask) for kind, mask in running.mask.items()}
        with replaced(sequence_attention.thread, "running", running):
            output = self.__wrapped__(**mine | {"use_cache": False, "return_dict": True})
        if not running.has_attended:
            running.refuse("its attention does not go through Transformers' AttentionInterface")
        self._finish(output, call, running.slices)
        return output.to_tuple() if given.get("return_dict") is False else output

    @uncompiled
    def _from_slices(self, axis: Axis, call: _Call, given: dict[str, Any]) -> tuple[Pass, dict[str, Any]]:
        # A multimodal model around the decoder has made masks and positions as if the slice were the sequence.
        mask, positions = call.given.get("attention_mask"), given.get("position_ids")
        positions = None if call.given.get("position_ids") is None else positions
        tokens = tokens_in(given)
        slices = call.slices or _ask_for_slices(axis, tokens, mask is not None, positions is not None)
        running = Pass(self.name, slices, mask, None)
        if call.given.get("pixel_values") is not None:
            running.refuse("images need whole batches, with sequence_parallel_size in the config and no registration")
        if isinstance(mask, Tensor) and mask.dim() == 2:
            running.mask = slices.join(mask.to(tokens.device, torch.uint8)).bool()
        elif mask is not None and (isinstance(mask, dict) or mask.shape[-1] != slices.total):
            running.refuse("attention_mask must be [batch, slice], or have four dimensions and cover the sequence")
        running.positions = None if positions is None else slices.join(positions, -1)
        return running, given | {"attention_mask": mask, "position_ids": positions}

    @uncompiled
    def _from_whole(self, axis: Axis, call: _Call, given: dict[str, Any]) -> tuple[Pass, dict[str, Any]]:
        tokens, mask = tokens_in(given), given.get("attention_mask")
        if not self.same_batch or self.same_batch.axis != axis:
            self.same_batch = SameBatch(axis, splits_itself=False)
        self.same_batch.compare([tokens_in(call.given), call.given.get("position_ids")])
        slices = Slices(axis, lengths_of(tokens.shape[1], axis.size))
        if isinstance(mask, Tensor) and mask.dim() == 2:
            mask = mask.to(tokens.device, torch.bool)
        return Pass(self.name, slices, mask, given.get("position_ids")), cut_inputs(given, slices.start, slices.length)

    def _finish(self, output: Any, call: _Call, slices: Slices) -> None:
        routed, rows, ranks = output.get("router_logits"), len(output["last_hidden_state"]), slices.axis.size
        if call.takes_slices or call.keeps_slices:
            if routed:
                sequence_routers.note(routed, slices, 1 if call.takes_slices else 1 / ranks)
            return

        def whole(mine: Tensor) -> Tensor:
            return slices.join(_scale_gradient(mine, ranks), -2)

        for name in ("last_hidden_state", "hidden_states"):
            if name in output:
                output[name] = tree_map_only(Tensor, whole, output[name])
        if routed:
            output["router_logits"] = tuple(whole(its.view(rows, slices.length, -1)).flatten(0, 1) for its in routed)


def _ask_for_slices(axis: Axis, tokens: Tensor, has_mask: bool, has_positions: bool) -> Slices:
    """Collective. For slices that the script has cut."""
    mine = torch.tensor([tokens.shape[1], len(tokens), has_mask, has_positions], device=tokens.device)
    heard = axis.all_gather(mine).tolist()
    for rank, facts in zip(axis.ranks, heard, strict=True):
        if facts[1:] != heard[0][1:]:
            raise ValueError(
                f"ranks {axis.ranks[0]} and {rank} of one sequence group must have slices of one batch, but they have "
                f"{heard[0][1]} and {facts[1]} rows, or only one of them has attention_mask or position_ids"
            )
    return Slices(axis, tuple(facts[0] for facts in heard))


def check_config(config: Any, ranks: int) -> None:
    text, name = config.get_text_config(), config.model_type
    if others := sorted(set(getattr(text, "layer_types", None) or ()) - SPLIT_LAYER_TYPES):
        raise ValueError(
            f"{name} cannot be split over sequence ranks: its {' and '.join(others)} layers are recurrent, or choose "
            "their keys, so each would see only its slice"
        )
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(f"{name} cannot be split over sequence ranks: it has an encoder and a decoder")
    if isinstance(heads := getattr(text, "num_attention_heads", None), int):
        check_heads(heads, ranks, f"of {name}")


def _checked_decoder(model: Any, ranks: int) -> nn.Module:
    check_config(model.config, ranks)
    decoder = decoder_of(model)
    refusal = f"{type(model).__name__} cannot be split over sequence ranks"
    for path, part in decoder.named_modules():
        if isinstance(part, LAYERS_ACROSS_TOKENS):
            raise ValueError(f"{refusal}: {path} is a recurrent or convolutional layer, which would see only its slice")
        if getattr(part, "trigram_input", False) or re.search("ngram", type(part).__name__, re.IGNORECASE):
            raise ValueError(f"{refusal}: {path} reads the neighbours of each token, which may be in another slice")
    if getattr(model, "_is_stateful", False):
        raise ValueError(f"{refusal}: it has recurrent layers, which would each see only their slice")
    if not model._can_set_attn_implementation():
        raise ValueError(f"{refusal}: its attention does not go through Transformers' AttentionInterface")
    if "position_ids" not in argument_names(decoder):
        raise ValueError(f"{refusal}: it takes no position_ids")
    if getattr(decoder, "pooler", None) is not None:
        raise ValueError(f"{refusal}: its pooler would read each slice; make it with add_pooling_layer=False")
    return decoder


def mode_of(module: nn.Module) -> Mode | None:
    return vars(module).get(MODE)


def takes_whole_batches(module: nn.Module) -> bool:
    return bool((mode := mode_of(module)) and not mode.takes_slices)


def split(module: nn.Module, mode: Mode | None, ranks: int) -> None:
    """Without a mode, only the inputs of a loader's adapter are split."""
    models = pretrained_in(module)
    is_prompted = any(its.is_prompt_learning for its in getattr(module, "peft_config", {}).values())
    if is_prompted and mode and mode.takes_slices:
        raise ValueError(
            "PEFT would put its prompt before every slice; give whole batches, with sequence_parallel_size in the "
            "config and no registration"
        )
    for model, decoder in [(model, _checked_decoder(model, ranks)) for model in models]:
        sequence_attention.intercept(decoder)
        sequence_routers.intercept(model)
        _Decoder.on(decoder).mode = _Model.on(model).mode = vars(model)[MODE] = mode
    for attention in () if models or not mode else sequence_attention.attention_in(module):
        check_config(attention.config, ranks)
        sequence_attention.intercept(attention)
        vars(attention)[sequence_attention.LONE] = mode and mode.groups
    vars(module)[MODE] = mode


def undo(module: nn.Module) -> None:
    for part in module.modules():
        vars(part).pop(sequence_attention.LONE, None)
        vars(part).pop(MODE, None)
        for wrapper in (_Model.of(part), _Decoder.of(part)):
            if wrapper:
                wrapper.mode = None


def split_models_that_get_slices() -> None:
    """A second model, such as a teacher, may be given an adapter's batch without having been registered."""
    library = sys.modules.get("transformers.modeling_utils")
    if not library or "__call__" in vars(library.PreTrainedModel):
        return

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not _thread.call and not (_Model.of(self) or _Decoder.of(self)):
            tokens = args[0] if args else tokens_in(kwargs)
            if isinstance(tokens, Tensor) and tokens in adapted:
                split(self, None, adapted[tokens].axis.size)
        return nn.Module.__call__(self, *args, **kwargs)

    library.PreTrainedModel.__call__ = call
