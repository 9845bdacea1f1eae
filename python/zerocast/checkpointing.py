"""Activation checkpointing: DeepSpeed's calls for model code, and the recomputation that a config asks for."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from .config import loaded, resolve
from .rng_tracker import (
    CudaRNGStatesTracker,
    SameStreams,
    get_cuda_rng_tracker,
    model_parallel_cuda_manual_seed,
    use_mpu,
)
from .world import current

__all__ = [
    "CheckpointFunction",
    "CudaRNGStatesTracker",
    "checkpoint",
    "configure",
    "get_cuda_rng_tracker",
    "is_configured",
    "model_parallel_cuda_manual_seed",
    "non_reentrant_checkpoint",
    "reset",
]

_offloads: bool | None = None


def configure(
    mpu_: Any = None,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """`checkpoint_in_cpu`, or the config's `cpu_checkpointing`, keeps the saved inputs in host memory. `mpu_` tells
    `model_parallel_cuda_manual_seed` this rank's place in its tensor group."""
    global _offloads
    if mpu_ is not None:
        use_mpu(mpu_)
    if partition_activations or contiguous_checkpointing or num_checkpoints or synchronize or profile:
        warnings.warn("of the settings for checkpointing, only checkpoint_in_cpu has an effect here", stacklevel=2)
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        with loaded(deepspeed_config) as config:
            checkpoint_in_cpu = resolve(config, current().first_size)["zerocast"]["recompute"]["offload"]
    _offloads = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _offloads is not None


def reset() -> None:
    """Forgets what `configure` was told."""
    global _offloads
    _offloads = None
    use_mpu(None)


class _Again:
    """The context of each recomputation of one forward pass."""

    def __init__(self, module: nn.Module | None) -> None:
        self.streams, self.buffers = SameStreams(), KeptBuffers(module)

    def __enter__(self) -> None:
        self.streams.__enter__()
        self.buffers.__enter__()

    def __exit__(self, *_: object) -> None:
        self.buffers.__exit__()
        self.streams.__exit__()


def _checkpoint(offloads: bool, function: Callable[..., Any], args: Any, module: nn.Module | None = None) -> Any:
    """The buffers of `module` stay as the first pass left them."""
    options: dict[str, Any] = {}
    if module is not None or get_cuda_rng_tracker().states_:  # torch.compile takes no such context
        options["context_fn"] = lambda: (contextlib.nullcontext(), _Again(module))
    on_host = offloads and any(isinstance(value, Tensor) and value.is_cuda for value in args)
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if on_host else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options)


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Returns `function(*args, **kwargs)`, and keeps only the arguments for backward.

    Backward calls the function again, with the same random numbers.
    """
    return _checkpoint(bool(_offloads), functools.partial(function, **kwargs) if kwargs else function, args)


non_reentrant_checkpoint = checkpoint


class CheckpointFunction:
    @staticmethod
    def apply(function: Callable[..., Any], all_outputs: list[Any], *args: Any) -> Any:
        """Adds all results of `checkpoint` to the list, and returns those that are tensors."""
        outputs = checkpoint(function, *args)
        if isinstance(outputs, Tensor):
            all_outputs.append(outputs)
            return outputs
        all_outputs += outputs
        return tuple(output for output in outputs if isinstance(output, Tensor))


class _Repeats(threading.local):
    depth = 0


_repeats = _Repeats()


def is_recomputing() -> bool:
    """Whether this forward pass repeats an earlier one, in backward or in a pipeline's replay, or only measures."""
    return _repeats.depth > 0 or torch._C._current_graph_task_id() != -1


class KeptBuffers:
    """A second forward pass must not count in running statistics."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __enter__(self) -> None:
        buffers = self.module.buffers() if isinstance(self.module, nn.Module) else ()
        self.values = [(buffer, buffer.clone()) for buffer in buffers]
        _repeats.depth += 1

    def __exit__(self, *_: object) -> None:
        _repeats.depth -= 1
        for buffer, value in self.values:
            buffer.data.copy_(value)


def _as_it_is(value: Any, copies: dict[int, Any]) -> Any:
    """A copy of containers and plain objects, with the same tensors and modules in it."""
    if type(value) in (list, tuple):
        return type(value)(_as_it_is(item, copies) for item in value)
    if type(value) is dict:
        return {key: _as_it_is(item, copies) for key, item in value.items()}
    if callable(value) or isinstance(value, Tensor | ModuleType) or not hasattr(value, "__dict__"):
        return value
    if id(value) not in copies:
        copies[id(value)] = copy.copy(value)
        if copies[id(value)] is not value:
            vars(copies[id(value)]).update(_as_it_is(vars(value), copies))
    return copies[id(value)]


class Replayable:
    """A call may change its arguments, as attention fills a cache. A second call gets them as the first found them."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.kwargs, self.is_first = function, kwargs, True
        self.found = _as_it_is(([None if isinstance(arg, Tensor) else arg for arg in args], kwargs), {})

    def __call__(self, *args: Any) -> Any:
        if self.is_first:
            self.is_first, kwargs, self.kwargs = False, self.kwargs, {}
            return self.function(*args, **kwargs)
        others, kwargs = _as_it_is(self.found, {})
        return self.function(
            *(arg if other is None else other for arg, other in zip(args, others, strict=True)), **kwargs
        )


class Recomputed:
    """Checkpoints a module's forward. It is no closure, so that a copy of the module gets its own."""

    def __init__(self, module: nn.Module, offloads: bool) -> None:
        self.module, self.offloads, self.__wrapped__ = module, offloads, module.forward
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        call = Replayable(self.__wrapped__, args, kwargs)
        return _checkpoint(self.offloads, call, args, self.module)

    def remove(self) -> None:
        self.module.forward = self.__wrapped__
