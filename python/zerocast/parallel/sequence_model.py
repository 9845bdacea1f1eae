"""The forward pass of a Transformers model that is split over sequence ranks.

A model takes either *slices*, as after DeepSpeed's registration, or *whole batches*, which it cuts itself. Then its
results are the same on all ranks of the group, and the engine averages their gradients. That is right for whatever
all ranks compute alike, so only a slice's gradient is multiplied by the ranks, where the slices were joined.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..mesh import Axis
from . import sequence_attention, sequence_routers, sequence_survey, wrapped_models
from .collectives import sum_over
from .sequence_calls import Mode, adapted, decide, scale_gradient, thread, tokens_in
from .sequence_decoder import Decoder
from .sequence_exchange import Slices, lengths_of
from .wrapped_models import (
    Forward,
    count_labels,
    predicts_next_token,
    pretrained_in,
    replaced,
    shifted,
    takes_shift_labels,
)

MODE = "_zerocast_sequence_mode"
POOLED_HEADS = ("ForSequenceClassification", "ForQuestionAnswering", "ForMultipleChoice")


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
        call = decide(self.mode, self.module, given := self.by_name(args, kwargs))
        with replaced(thread, "call", call):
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
                output[name] = scale_gradient(sum_over(output[name], axis), axis.size)
        return output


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
    for model, stacks in [(model, sequence_survey.stacks_of(model, ranks)) for model in models]:
        has_encoder = getattr(model.config, "is_encoder_decoder", False)
        if has_encoder and not (mode and not mode.takes_slices):
            raise ValueError(
                f"{type(model).__name__} has two sequences, of which the adapter would cut one; give whole batches, "
                "with sequence_parallel_size in the config and no registration"
            )
        for stack in stacks:
            sequence_attention.intercept(stack)
            Decoder.on(stack).prepare(model)
            # `generate` calls an encoder alone, with each rank's own prompt.
            Decoder.on(stack).mode = None if has_encoder else mode
        sequence_routers.intercept(model)
        _Model.on(model).mode = vars(model)[MODE] = mode
    for attention in () if models or not mode else sequence_attention.attention_in(module):
        sequence_survey.check_config(attention.config, ranks)
        sequence_attention.intercept(attention)
        vars(attention)[sequence_attention.LONE] = mode and mode.groups
    vars(module)[MODE] = mode


def undo(module: nn.Module) -> None:
    for part in module.modules():
        vars(part).pop(sequence_attention.LONE, None)
        vars(part).pop(MODE, None)
        for wrapper in (_Model.of(part), Decoder.of(part)):
            if wrapper:
                wrapper.mode = None


def split_models_that_get_slices() -> None:
    """A second model, such as a teacher, may be given an adapter's batch without having been registered."""
    library = sys.modules.get("transformers.modeling_utils")
    if not library or "__call__" in vars(library.PreTrainedModel):
        return

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and not thread.call and not (_Model.of(self) or Decoder.of(self)):
            tokens = args[0] if args else tokens_in(kwargs)
            if isinstance(tokens, Tensor) and tokens in adapted:
                split(self, None, adapted[tokens].axis.size)
        return nn.Module.__call__(self, *args, **kwargs)

    library.PreTrainedModel.__call__ = call
