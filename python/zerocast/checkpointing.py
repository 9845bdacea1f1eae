"""Activation checkpointing: DeepSpeed's calls for model code, and the recomputation that a config asks for."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from .config import loaded, resolve
from .world import get_world_size

__all__ = ["checkpoint", "configure", "is_configured", "reset"]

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
    """`checkpoint_in_cpu`, or the config's `cpu_checkpointing`, keeps the saved inputs in host memory."""
    global _offloads
    if mpu_ is not None:
        raise ValueError("there is no tensor parallelism; pass None for mpu_")
    if partition_activations or contiguous_checkpointing or num_checkpoints or synchronize or profile:
        warnings.warn("of the settings for checkpointing, only checkpoint_in_cpu has an effect here", stacklevel=2)
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        with loaded(deepspeed_config) as config:
            checkpoint_in_cpu = resolve(config, get_world_size())["zerocast"]["recompute"]["offload"]
    _offloads = bool(checkpoint_in_cpu)


def is_configured() -> bool:
    return _offloads is not None


def reset() -> None:
    """Forgets what `configure` was told."""
    global _offloads
    _offloads = None


def _checkpoint(offloads: bool, function: Callable[..., Any], args: Any, **options: Any) -> Any:
    on_host = offloads and any(isinstance(value, Tensor) and value.is_cuda for value in args)
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if on_host else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Keeps only `args`, and calls `function` again in backward, with the same random numbers."""
    return _checkpoint(bool(_offloads), function, args)


class KeptBuffers:
    """A second forward pass must not count in running statistics."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __enter__(self) -> None:
        buffers = self.module.buffers() if isinstance(self.module, nn.Module) else ()
        self.values = [(buffer, buffer.clone()) for buffer in buffers]

    def __exit__(self, *_: object) -> None:
        for buffer, value in self.values:
            buffer.data.copy_(value)


class Recomputed:
    """Checkpoints a module's forward. It is no closure, so that a copy of the module gets its own."""

    def __init__(self, module: nn.Module, offloads: bool) -> None:
        self.module, self.offloads, self.__wrapped__ = module, offloads, module.forward
        module.forward = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(self.__wrapped__, **kwargs)
        if not torch.is_grad_enabled():
            return bound(*args)
        return _checkpoint(
            self.offloads, bound, args, context_fn=lambda: (contextlib.nullcontext(), KeptBuffers(self.module))
        )

    def remove(self) -> None:
        self.module.forward = self.__wrapped__
