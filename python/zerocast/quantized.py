"""Shards for a model that bitsandbytes has quantized.

Transformers leaves `zero.Init` out for such a model, and has every rank load all of it. So its loader is wrapped, and
each parameter is sharded as soon as it has been read and quantized.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from . import world, zero
from .allocator import return_freed_memory
from .distributed import order_collectives
from .initial_shards import InitialShard, SpillFile
from .parameters import real_data
from .placement import Placement, placement_of
from .storage_types import is_packed, is_stored
from .storages import unobserved

KINDS = ("Params4bit", "Int8Params")
RUN = 1 << 17  # elements that are quantized at a time
LOSSY = ("zero_quantized_weights", "zero_quantized_nontrainable_weights")


def _adopt(module: nn.Module, weight: Any) -> list[nn.Parameter]:
    if type(weight).__name__ not in KINDS or "bitsandbytes" not in sys.modules:
        return []
    from .quantized_layers import adopt  # which imports bitsandbytes

    return adopt(module, weight)


def prepare(root: nn.Module, section: dict[str, Any]) -> None:
    """Before the first plan, for a model that has been loaded in any way. The section is `zero_optimization`."""
    for module in root.modules():
        weight = module._parameters.get("weight")
        # An engine must hold a 4-bit layer that is split. So it always does, and one checkpoint fits every mesh.
        if section["stage"] == 3 or type(weight).__name__ == "Params4bit":
            _adopt(module, weight)
    if section["stage"] < 3:
        return
    packed = next((name for name, its in root.named_parameters() if is_packed(its) and is_stored(its, its.dtype)), None)
    if packed and (key := next(filter(section.get, LOSSY), None)):
        raise ValueError(f"zero_optimization.{key} would round {packed}, which is quantized already; remove the key")


def _shard(file: SpillFile | None, module: nn.Module, name: str, parameter: Any) -> None:
    """All ranks have read the same values, so each keeps its slice, and nothing travels."""
    if parameter is None or parameter.is_meta or placement_of(parameter):
        return
    for its in _adopt(module, parameter) or [parameter] * (type(parameter) is nn.Parameter):
        if is_stored(its, its.dtype):
            placement = Placement(its, name)
            with unobserved():
                placement.label()
                home = InitialShard(world.current(), file).write(real_data(its))
                placement.drop()
                placement.move_out(home)
    return_freed_memory()


def _quantize_in_runs(quantize: Callable[..., Any], weights: Tensor, block: int, *args: Any) -> Any:
    """On a CPU, bitsandbytes needs 40 times the size of its result. Runs of whole blocks give the same bits."""
    runs = weights.reshape(-1).split(RUN) if weights.is_cpu and RUN % block == 0 else [weights]
    results = [quantize(run, block, *args) for run in runs]
    return results[0] if len(results) == 1 else tuple(map(torch.cat, zip(*results, strict=True)))


@contextlib.contextmanager
def _sharding(loader: Any) -> Iterator[None]:
    world.init_distributed()
    order_collectives(world.current())
    file, safe_open = zero._choose_spill_file(loader.deepspeed_config(), None), loader.safe_open

    def open_unmapped(*args: Any, **options: Any) -> Any:
        """The pages of a mapped file would stay with the process until the load ends."""
        return safe_open(*args, **options | {"backend": "pread"} if "backend" in options else options)

    operator = torch.ops.bitsandbytes.quantize_4bit
    with (
        mock.patch.object(operator, "default", functools.partial(_quantize_in_runs, operator.default)),
        nn.modules.module.register_module_parameter_registration_hook(functools.partial(_shard, file)),
        mock.patch.object(loader, "safe_open", open_unmapped),
        mock.patch.object(loader, "caching_allocator_warmup", lambda *_: None),  # it reserves room for all
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # those threads read ahead without a limit
    ):
        yield


def _is_in_zero_init() -> bool:
    hooks = nn.modules.module._global_parameter_registration_hooks.values()
    return any(getattr(hook, "func", hook).__module__ == zero.__name__ for hook in hooks)


@functools.cache
def _wrap(loader: Any) -> None:
    load: Callable[..., Any] = loader.PreTrainedModel._load_pretrained_model

    @functools.wraps(load)
    def load_into_shards(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_quantized = any(type(its).__name__ in KINDS for its in model.parameters())
        # A real DeepSpeed in the same process has its own ways.
        is_ours = hasattr(sys.modules.get("deepspeed"), "__zerocast__") and loader.is_deepspeed_zero3_enabled()
        with _sharding(loader) if is_quantized and (is_ours or _is_in_zero_init()) else contextlib.nullcontext():
            return load(model, *args, **kwargs)

    if isinstance(inspect.getattr_static(loader.PreTrainedModel, load.__name__), staticmethod):
        loader.PreTrainedModel._load_pretrained_model = staticmethod(load_into_shards)


def _watch(_module: nn.Module, _name: str, parameter: Any) -> None:
    """Transformers builds the quantized layers just before it loads them, whenever it was imported."""
    if type(parameter).__name__ in KINDS and (loader := sys.modules.get("transformers.modeling_utils")):
        _wrap(loader)


nn.modules.module.register_module_parameter_registration_hook(_watch)
