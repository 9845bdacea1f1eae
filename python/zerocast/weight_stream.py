"""`engine.iter_weights`: whole weights for an inference server, a bucket at a time, under their Transformers names."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .batches import in_batches
from .bucket_memory import BucketMemory, room_for
from .exports import COMPILED, HIDDEN, _is_a, _is_peft, _is_pretrained
from .placement import placement_of
from .splits import global_shape, split_of
from .state import Slot, State
from .storages import unobserved

BUCKET_BYTES = 256 << 20
Bucket = list[tuple[str, Tensor]]


class Extent(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _extent(source: Tensor) -> Extent:
    """Of its global tensor."""
    return Extent(global_shape(source), source.dtype)


@dataclass
class Piece:
    """Tensors that are read together. With a layer of PEFT's, its adapters are merged into them."""

    named: dict[str, Tensor]
    layer: Any = None

    def sources(self) -> list[Tensor]:
        return [*self.layer.parameters()] if self.layer else [*self.named.values()]

    def size(self) -> int:
        return sum(room_for(_extent(source)) for source in self.sources())


def _is_adapted(module: nn.Module) -> bool:
    return _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _own_tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Those of its state dict."""
    buffers = {name: its for name, its in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {prefix + name: its for name, its in (module._parameters | buffers).items() if its is not None}


def _active_adapters(layer: Any) -> list[str]:
    """Those that the layer's forward adds to its base."""
    if layer.disable_adapters or layer.merged:
        return []
    tables = [getattr(layer, name) for name in layer.adapter_layer_names]
    return [adapter for adapter in layer.active_adapters if any(adapter in table for table in tables)]


def _adapted_pieces(layer: Any, prefix: str, merges: bool) -> Iterator[Piece]:
    base = layer.get_base_layer()
    if merges and any(_active_adapters(its) for its in layer.modules() if _is_adapted(its)):
        if not all(its.is_floating_point() and not hasattr(its, "quant_state") for its in base.parameters()):
            raise ValueError(
                f"iter_weights cannot merge an adapter into {prefix[:-1]}, which is quantized; leave merge_lora out, "
                "and give the server the adapter"
            )
        yield Piece({prefix + name: its for name, its in base.state_dict(keep_vars=True).items()}, layer)
        return
    yield from _pieces(layer.base_layer, prefix, merges)
    for adapter in (active := _active_adapters(layer)):
        for table in (name for name in layer.adapter_layer_names if adapter in getattr(layer, name)):
            part, name = getattr(layer, table)[adapter], prefix + table + f".{adapter}" * (len(active) > 1)
            yield from [Piece({name: part})] if isinstance(part, Tensor) else _pieces(part, f"{name}.", merges)


def _stand_in_for(wrapper: Any) -> nn.Module:
    """What runs in place of a module that PEFT trains whole, or of which it trains some tokens."""
    if _is_a(wrapper, "peft.utils.other", "TrainableTokensWrapper"):
        return wrapper.token_adapter
    active = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    return wrapper.modules_to_save[active[0]] if active and not wrapper.disable_adapters else wrapper.original_module


def _pieces(module: Any, prefix: str, merges: bool, unnamed: nn.Module | None = None) -> Iterator[Piece]:
    """The names start anew at `unnamed`."""
    prefix = "" if module is unnamed else prefix
    if _is_peft(module):
        if module.active_peft_config.is_prompt_learning:
            raise ValueError("iter_weights has no names for a learned prompt; pass module=model.get_base_model()")
        yield from _pieces(module.get_base_model(), prefix, merges, unnamed)
    elif _is_a(module, "peft.tuners.tuners_utils", "BaseTuner"):
        yield from _pieces(module.model, prefix, merges, unnamed)
    elif _is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        yield from _pieces(_stand_in_for(module), prefix, merges)
    elif _is_adapted(module):
        yield from _adapted_pieces(module, prefix, merges)
    else:
        yield from (Piece({name: tensor}) for name, tensor in _own_tensors(module, prefix).items())
        for name, child in module._modules.items():
            if child is not None:
                inner = prefix if name in (COMPILED, *HIDDEN) else f"{prefix}{name}."
                yield from _pieces(child, inner, merges, unnamed)


def _outermost_models(module: nn.Module) -> set[nn.Module]:
    if _is_pretrained(module):
        return {module}
    return {model for child in module.children() for model in _outermost_models(child)}


def _distinct(pieces: Iterator[Piece]) -> list[Piece]:
    """A tied weight comes once, under its first name, as Transformers saves it. An adapter parts it from its twin."""
    firsts: dict[int, Piece] = {}
    for piece in pieces:
        firsts.setdefault(id(piece.layer or piece.sources()[0]), piece)
    names: set[str] = set()
    for name in (name for piece in firsts.values() for name in piece.named):
        if name in names:
            raise ValueError(f"iter_weights would give two tensors the name {name}; choose a part with module=")
        names.add(name)
    return list(firsts.values())


def _merged(piece: Piece, wholes: list[Tensor]) -> Bucket:
    """PEFT merges a copy of the layer that holds the whole tensors, so that all its variants come out right."""
    memo: dict[int, Any] = {
        id(source): nn.Parameter(whole, requires_grad=False)
        for source, whole in zip(piece.sources(), wholes, strict=True)
    }
    layer = copy.deepcopy(piece.layer, memo)
    for inner in [its for its in layer.modules() if _is_adapted(its) and _active_adapters(its)]:
        inner.merge()
    return list(zip(piece.named, layer.get_base_layer().state_dict().values(), strict=True))


def _read(state: State, pieces: list[Piece], memory: BucketMemory | None) -> Bucket:
    """Collective. One call of the runtime's reads all that it holds of them. A rank without memory gets none."""
    sources = [source for piece in pieces for source in piece.sources()]
    homes = [getattr(placement_of(source), "home", None) for source in sources]
    slots = [home if isinstance(home, Slot) and home.state is state else None for home in homes]
    held = [slot for slot in slots if slot]
    with unobserved():
        device = state.world.device
        copies: list[Any] = [None] * len(held)
        if memory:
            copies = memory.take([Extent(its.global_shape, its.dtype) for its in held])
        parts = [
            torch.empty(slot.shape, dtype=slot.dtype, device=device) if slot.split else its
            for slot, its in zip(held, copies, strict=True)
        ]
        state.read_weights_into(held, parts)
        for slot, part, its in zip(held, parts, copies, strict=True):
            if slot.split:
                whole = slot.split.gather(part)
                if its is not None:
                    its.copy_(whole)
    if not memory:
        return []
    stored = iter(copies)
    bucket: Bucket = []
    with torch.no_grad():
        wholes = (
            next(stored) if slot else source.detach().to(state.world.device, copy=True)
            for source, slot in zip(sources, slots, strict=True)
        )
        for piece in pieces:
            its = [next(wholes) for _ in piece.sources()]
            bucket += _merged(piece, its) if piece.layer else zip(piece.named, its, strict=True)
    return bucket


def _as_published(model: Any, bucket: Bucket) -> Bucket:
    """Transformers 5 renames and fuses some tensors as it loads, such as experts. A server expects the files' form."""
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # an earlier one converts nothing
        return bucket
    steps = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model, add_legacy=False)
    if split := next((step for step in steps if len(step.target_patterns) > 1), None):
        raise ValueError(
            f"iter_weights cannot join {', '.join(split.target_patterns)}, which may lie in different buckets; leave "
            "as_published out"
        )
    return [(name, its.contiguous()) for name, its in revert_weight_conversion(model, dict(bucket)).items()]


def iter_weights(
    state: State, module: nn.Module, bucket_bytes: int, merge_lora: bool, as_published: bool, to_rank: int | None
) -> Iterator[Bucket]:
    """The arguments are checked at once. Each step of the result is collective."""
    if bucket_bytes < 1:
        raise ValueError(f"iter_weights: bucket_bytes must be above 0, not {bucket_bytes}")
    if to_rank is not None and not 0 <= to_rank < state.world.size:
        raise ValueError(f"iter_weights: to_rank is {to_rank}, but the job has {state.world.size} ranks")
    state.check_readable("the model")
    model = models.pop() if len(models := _outermost_models(module)) == 1 else None
    if as_published and model is None:
        raise ValueError("iter_weights: as_published needs one model of Transformers; choose it with module=")
    if as_published:
        _as_published(model, [])
    pieces = _distinct(_pieces(module, "", merge_lora, model))
    for name, source in (pair for piece in pieces for pair in piece.named.items()):
        if split_of(source) and getattr(getattr(placement_of(source), "home", None), "state", None) is not state:
            raise ValueError(f"{name} is split, and is not this engine's; call iter_weights on the engine that has it")
    slots, steps = state.slots, state.describe().steps
    # The caller's last bucket, the next one and the buffer that it passes through then take two `bucket_bytes` in all.
    limit = bucket_bytes * 2 // 3
    memory = BucketMemory(state.world.device, min(limit, sum(map(Piece.size, pieces))))

    def read(batch: list[Piece]) -> Bucket:
        if state.slots is not slots or state.describe().steps != steps:
            raise RuntimeError("the engine has stepped or ended since iter_weights was called; call it again")
        bucket = _read(state, batch, memory if to_rank in (None, state.world.rank) else None)
        return _as_published(model, bucket) if as_published else bucket

    return map(read, in_batches(pieces, limit, Piece.size))  # unlike a generator, it keeps no bucket
