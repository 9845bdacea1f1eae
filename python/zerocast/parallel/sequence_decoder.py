"""The forward pass of the part of a Transformers model that runs the layers, split over sequence ranks."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..mesh import Axis
from ..storages import uncompiled
from . import sequence_attention, sequence_joined, sequence_routers, sequence_survey
from .same_batch import SameBatch
from .sequence_attention import CannotExchange, MaskWasRead, Pass, WholeMask
from .sequence_calls import Call, Mode, cut_inputs, decide, has_cache, scale_gradient, thread, tokens_in
from .sequence_exchange import Slices, lengths_of
from .wrapped_models import Forward, argument_names, replaced

MEDIA = ("pixel_values", "pixel_values_videos", "input_features")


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


class Decoder(Forward):
    mode: Mode | None = None
    is_prepared = has_hooks = joins_attention = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.name = type(module).__name__
        self.same_batch: SameBatch | None = None
        takes_any = inspect.getfullargspec(inspect.unwrap(type(module).forward)).varkw
        self.options = {"return_dict": True}
        if takes_any or "use_cache" in argument_names(module):
            self.options["use_cache"] = False
        # These count positions in their own way, from the padding.
        self.needs_positions = any(
            hasattr(its, "create_position_ids_from_input_ids") or "LearnedPositional" in type(its).__name__
            for its in module.modules()
        )
        for part in module.modules():
            if any(kind in str(getattr(part, "rope_type", "")) for kind in ("dynamic", "longrope")):
                part.register_forward_pre_hook(_with_furthest_position, with_kwargs=True)
                part.register_forward_hook(_without_furthest_position)

    def prepare(self, model: Any) -> None:
        """Its hooks stay, and do nothing in a pass that is not split."""
        if self.is_prepared:
            return
        if obstacle := sequence_survey.obstacle_to_exchange(model, self.module):
            self._join_attention(obstacle)
        else:
            for layer in sequence_survey.layers_in(self.module):
                if any(map(sequence_survey.is_convolution, sequence_survey.parts_of(layer))):
                    sequence_joined.Layer.on(layer)
                    self.has_hooks = True
            if isinstance(pooler := getattr(self.module, "pooler", None), nn.Module):
                pooler.register_forward_pre_hook(sequence_joined.before_pooler)
                self.has_hooks = True
        self.is_prepared = True

    def _join_attention(self, obstacle: str) -> None:
        if not (layers := list(sequence_survey.layers_in(self.module))):
            raise ValueError(
                f"{self.name} cannot be split over sequence ranks: {obstacle}, and no layer of it has a norm or an MLP "
                "that could take a slice"
            )
        for layer in layers:
            sequence_joined.Layer.on(layer)
        self.has_hooks = self.joins_attention = True
        warnings.warn(
            f"each sequence rank computes the attention of {self.name} on whole sequences, which saves neither time "
            f"nor memory there, since {obstacle}",
            stacklevel=2,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self.by_name(args, kwargs)
        call = thread.call or decide(self.mode, self.module, given)
        if not call.axis:
            with self._running(None):
                return self.__wrapped__(*args, **kwargs)
        if given.get("output_attentions") or has_cache(given):
            raise ValueError("sequence parallelism has no attention weights and no cache; leave them out of this call")
        if not self.joins_attention:
            try:
                output = self._with_exchange(call.axis, call, given)
            except (CannotExchange, MaskWasRead) as failure:
                self._join_attention(failure.reason)
        if self.joins_attention:
            output = self._with_joined_attention(call.axis, call, given)
        return output.to_tuple() if given.get("return_dict") is False else output

    def _running(self, axis: Axis | None, slices: Slices | None = None) -> contextlib.AbstractContextManager[None]:
        if not self.has_hooks:
            return contextlib.nullcontext()
        return replaced(sequence_joined.thread, "run", sequence_joined.Run(axis, slices))

    def _with_exchange(self, axis: Axis, call: Call, given: dict[str, Any]) -> Any:
        running, mine = (self._from_slices if call.takes_slices else self._from_whole)(axis, call, given)
        if mine.get("position_ids") is None:
            if self.needs_positions:
                running.give_up("a batch had no position_ids")
            slices, device = running.slices, tokens_in(given).device
            mine["position_ids"] = torch.arange(slices.start, slices.start + slices.length, device=device)[None]
        if isinstance(running.mask, dict):  # one for each type of layer
            mine["attention_mask"] = {kind: WholeMask(running, mask) for kind, mask in running.mask.items()}
        with replaced(sequence_attention.thread, "running", running), self._running(axis, running.slices):
            output = self.__wrapped__(**mine | self.options)
        if not running.has_attended:
            running.give_up("its attention does not go through Transformers' AttentionInterface")
        self._finish(output, call, running.slices)
        return output

    @uncompiled
    def _with_joined_attention(self, axis: Axis, call: Call, given: dict[str, Any]) -> Any:
        """The decoder runs on whole sequences, and each of its layers on a slice."""
        if call.takes_slices:
            slices, given = self._join_inputs(axis, call, given)
        else:
            self._compare(axis, [tokens_in(call.given), call.given.get("position_ids"), given.get("input_ids")])
            slices = Slices(axis, lengths_of(tokens_in(given).shape[1], axis.size))
        run = sequence_joined.Run(axis)
        with replaced(sequence_joined.thread, "run", run):
            output = self.__wrapped__(**given | self.options)
        if slices.total >= axis.size and all(its.total < slices.total for its in run.cuts):
            raise ValueError(f"{self.name} cannot be split over sequence ranks: no layer got [batch, tokens, width]")
        self._even_out(output, call, slices, run.cuts[0] if run.cuts else slices)
        return output

    def _join_inputs(self, axis: Axis, call: Call, given: dict[str, Any]) -> tuple[Slices, dict[str, Any]]:
        running, mine = self._from_slices(axis, call, given)
        mask, shape = mine["attention_mask"], tokens_in(given).shape[:2]
        known = {"attention_mask": None if mask is None else running.mask.to(mask.dtype)}
        known["position_ids"] = running.positions

        def whole(name: str, value: Any) -> Any:
            if name in known:
                return known[name]
            is_slice = isinstance(value, Tensor) and value.shape[:2] == shape
            return running.slices.join_for_parts(value) if is_slice else value

        return running.slices, {name: whole(name, value) for name, value in given.items()}

    def _even_out(self, output: Any, call: Call, slices: Slices, inner: Slices) -> None:
        """The first layer's input and the routers' logits may have been recorded as slices. The rest is whole."""
        rows, wants_slices = len(output["last_hidden_state"]), call.takes_slices or call.keeps_slices

        def from_whole(tensor: Tensor) -> Tensor:
            return slices.cut(tensor).clone() if wants_slices else tensor

        def from_either(tensor: Tensor) -> Tensor:
            if tensor.dim() == 2:
                return from_either(tensor.view(rows, -1, tensor.shape[1])).flatten(0, 1)
            if tensor.shape[1] != inner.length:
                return from_whole(tensor)
            return tensor if wants_slices and inner == slices else from_whole(inner.join_for_parts(tensor))

        if states := output.get("hidden_states"):
            output["hidden_states"] = (from_either(states[0]), *tree_map_only(Tensor, from_whole, states[1:]))
        if routed := output.get("router_logits"):
            output["router_logits"] = tree_map_only(Tensor, from_either, routed)
        output["last_hidden_state"] = from_whole(output["last_hidden_state"])
        if wants_slices:
            self._finish(output, call, slices)

    def _compare(self, axis: Axis, inputs: list[Any]) -> None:
        if not self.same_batch or self.same_batch.axis != axis:
            self.same_batch = SameBatch(axis, splits_itself=False)
        self.same_batch.compare(inputs)

    @uncompiled
    def _from_slices(self, axis: Axis, call: Call, given: dict[str, Any]) -> tuple[Pass, dict[str, Any]]:
        # A multimodal model around the decoder has made masks and positions as if the slice were the sequence.
        mask, positions = call.given.get("attention_mask"), given.get("position_ids")
        positions = None if call.given.get("position_ids") is None else positions
        tokens = tokens_in(given)
        slices = call.slices or _ask_for_slices(axis, tokens, mask is not None, positions is not None)
        running = Pass(self.name, slices, mask, None)
        if any(call.given.get(name) is not None for name in MEDIA):
            running.refuse(
                "images and sound need whole batches, with sequence_parallel_size in the config and no registration"
            )
        if isinstance(mask, Tensor) and mask.dim() == 2:
            running.mask = slices.join(mask.to(tokens.device, torch.uint8)).bool()
        elif mask is not None and (isinstance(mask, dict) or mask.shape[-1] != slices.total):
            running.refuse("attention_mask must be [batch, slice], or have four dimensions and cover the sequence")
        running.positions = None if positions is None else slices.join(positions, -1)
        return running, given | {"attention_mask": mask, "position_ids": positions}

    @uncompiled
    def _from_whole(self, axis: Axis, call: Call, given: dict[str, Any]) -> tuple[Pass, dict[str, Any]]:
        tokens, mask = tokens_in(given), given.get("attention_mask")
        self._compare(axis, [tokens_in(call.given), call.given.get("position_ids")])
        slices = Slices(axis, lengths_of(tokens.shape[1], axis.size))
        if isinstance(mask, Tensor) and mask.dim() == 2:
            mask = mask.to(tokens.device, torch.bool)
        return Pass(self.name, slices, mask, given.get("position_ids")), cut_inputs(given, slices.start, slices.length)

    def _finish(self, output: Any, call: Call, slices: Slices) -> None:
        routed, rows, ranks = output.get("router_logits"), len(output["last_hidden_state"]), slices.axis.size
        if call.takes_slices or call.keeps_slices:
            if routed:
                sequence_routers.note(routed, slices, 1 if call.takes_slices else 1 / ranks)
            return

        def whole(mine: Tensor) -> Tensor:
            return slices.join(scale_gradient(mine, ranks), -2)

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
