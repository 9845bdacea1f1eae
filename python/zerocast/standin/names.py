"""Each of DeepSpeed's import paths that the stand-in has, with what is found there."""

from __future__ import annotations

import functools
import logging
import os
import sys
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import checkpointing, comm, offload, pipe, startup, utils, zero, zero_to_fp32
from ..accelerator import find as find_accelerator
from ..engine import Engine
from ..ops import adagrad, adam
from .accelerator import get_accelerator


def _let_trainer_start_again() -> None:
    """At `train`, Transformers' Trainer destroys the engine of an earlier `evaluate` or `train`, and then would use it.
    It makes a new engine only if its `_wrap_model` gives it the bare model."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    wrap_model = getattr(trainer, "_wrap_model", None)
    if not trainer or not wrap_model or hasattr(wrap_model, "drops_ended_engines"):
        return

    @functools.wraps(wrap_model)
    def without_ended_engine(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        has_ended = isinstance(model, Engine) and not model._state.handle
        return wrap_model(self, self.model if has_ended else model, *args, **kwargs)

    without_ended_engine.drops_ended_engines = True  # type: ignore[attr-defined]
    trainer._wrap_model = without_ended_engine


def initialize(*args: Any, **kwargs: Any) -> Any:
    """Trainers expect a second run in one folder to replace the first one's checkpoints."""
    for key in ("config", "config_params"):
        if isinstance(config := kwargs.get(key), dict):
            ours = config.get("zerocast") or {}
            kwargs[key] = config | {"zerocast": ours | {"checkpoint": {"overwrite": True} | ours.get("checkpoint", {})}}
    _let_trainer_start_again()
    return startup.initialize(*args, **kwargs)


def is_initialized() -> bool:
    """Accelerate asks this as it sets itself up. Without a GPU it has by then taken each rank for a job of its own, and
    would give all ranks the same samples; so it is told here what it is part of."""
    if (accelerate := sys.modules.get("accelerate.state")) and find_accelerator().kind == "cpu":
        state = accelerate.PartialState._shared_state
        if state and state["backend"] is None and "num_processes" not in state:
            state.update(backend="gloo", distributed_type=accelerate.DistributedType.MULTI_CPU)
    return comm.is_initialized()


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    """Tied weights stay tied."""
    clones: dict[object, torch.Tensor] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        if (place := (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())) not in clones:
            clones[place] = tensor.detach().to(device, copy=True)
        return clones[place]

    return tree_map_only(torch.Tensor, clone, item)


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


_offload = {"OffloadDeviceEnum": offload.OffloadDeviceEnum, "OffloadStateTypeEnum": offload.OffloadStateTypeEnum}

# A package stands before its members.
MODULES: dict[str, dict[str, Any]] = {
    "deepspeed": {
        "__zerocast__": True,
        "__version__": metadata.version("deepspeed"),
        "DeepSpeedEngine": Engine,
        "PipelineEngine": pipe.PipelineEngine,
        "PipelineModule": pipe.PipelineModule,
        "add_config_arguments": startup.add_config_arguments,
        "get_accelerator": get_accelerator,
        "init_distributed": comm.init_distributed,
        "initialize": initialize,
    },
    "deepspeed.accelerator": {"get_accelerator": get_accelerator},
    "deepspeed.checkpoint": {},
    "deepspeed.checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
    "deepspeed.checkpointing": _public(checkpointing),
    "deepspeed.comm": _public(comm) | {"is_initialized": is_initialized},
    "deepspeed.launcher": {},
    # Accelerate copies the whole environment there, secrets too. Our `deepspeed` command sends it over ssh instead.
    "deepspeed.launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": os.devnull},
    "deepspeed.ops": {},
    "deepspeed.ops.adagrad": _public(adagrad),
    "deepspeed.ops.adam": _public(adam),
    "deepspeed.pipe": _public(pipe),
    "deepspeed.runtime": {},
    "deepspeed.runtime.engine": {"DeepSpeedEngine": Engine},
    # The classes of DeepSpeed's schedulers, of which there are none: a config names them instead.
    "deepspeed.runtime.lr_schedules": {"VALID_LR_SCHEDULES": []},
    "deepspeed.runtime.zero": _public(zero),
    "deepspeed.runtime.zero.offload_config": _offload,
    # Transformers swaps the wrapper so that zero.Init will not cast `arange`. Ours casts no new tensor.
    "deepspeed.runtime.zero.partition_parameters": _public(zero) | {"zero_wrapper_for_fp_tensor_constructor": None},
    "deepspeed.utils": _public(utils) | {"logger": logging.getLogger("DeepSpeed")},
    "deepspeed.utils.zero_to_fp32": _public(zero_to_fp32),
    "deepspeed.zero": _public(zero),
}
