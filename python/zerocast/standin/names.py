"""Each of DeepSpeed's import paths that the stand-in has, with what is found there."""

from __future__ import annotations

import functools
import os
import re
import sys
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import (
    checkpointing,
    comm,
    errors,
    loading,
    lr_schedules,
    memory_reports,
    offload,
    pipe,
    startup,
    torch_autocast,
    utils,
    zero,
    zero_to_fp32,
)
from ..accelerator import find as find_accelerator
from ..engine import Engine
from ..engine_offload import get_state_devices
from ..lazy import Lazy
from ..ops import adagrad, adam, lamb
from ..parallel import degrees, groups, sequence_names, whole
from ..profiling import flops_profiler
from . import on_a_mesh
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
            config, ours = on_a_mesh.with_true_batch(config, kwargs.get("mpu")), config.get("zerocast") or {}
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
        # Asking a lazy tensor for its address would keep a second copy of it whole.
        address = (id(tensor.source), tensor.view_of) if isinstance(tensor, Lazy) else tensor.data_ptr()
        if (place := (address, tensor.dtype, tensor.shape, tensor.stride())) not in clones:
            clones[place] = tensor.detach().to(device, copy=True)
        return clones[place]

    return tree_map_only(torch.Tensor, clone, item)


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _named(module: ModuleType, pattern: str) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if re.search(pattern, name)}


_logging = {"log_dist": utils.log_dist, "logger": utils.logger}
_offload = {"OffloadDeviceEnum": offload.OffloadDeviceEnum, "OffloadStateTypeEnum": offload.OffloadStateTypeEnum}

# A package stands before its members.
MODULES: dict[str, dict[str, Any]] = {
    "deepspeed": {
        "__zerocast__": True,
        "__version__": metadata.version("deepspeed"),
        **_logging,
        "DeepSpeedConfigError": errors.DeepSpeedConfigError,
        "DeepSpeedEngine": Engine,
        "PipelineEngine": pipe.PipelineEngine,
        "PipelineModule": pipe.PipelineModule,
        "add_config_arguments": startup.add_config_arguments,
        "get_accelerator": get_accelerator,
        "init_distributed": comm.init_distributed,
        "initialize": initialize,
        "tp_model_init": degrees.tp_model_init,
    },
    "deepspeed.accelerator": {"get_accelerator": get_accelerator},
    "deepspeed.checkpoint": {},
    "deepspeed.checkpoint.utils": {"clone_tensors_for_torch_save": clone_tensors_for_torch_save},
    "deepspeed.checkpointing": _public(checkpointing),
    "deepspeed.comm": _public(comm) | {"is_initialized": is_initialized},
    "deepspeed.launcher": {},
    # Accelerate copies the whole environment there, secrets too. Our `deepspeed` command sends it over ssh instead.
    "deepspeed.launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": os.devnull},
    "deepspeed.module_inject": {},
    "deepspeed.module_inject.layers": {"GatherReplacedLayerParams": whole.GatherReplacedLayerParams},
    "deepspeed.ops": {},
    "deepspeed.ops.adagrad": _public(adagrad),
    "deepspeed.ops.adam": _public(adam),
    "deepspeed.ops.lamb": _public(lamb),
    "deepspeed.pipe": _public(pipe),
    "deepspeed.profiling": {},
    "deepspeed.profiling.flops_profiler": _public(flops_profiler),
    "deepspeed.profiling.flops_profiler.profiler": _public(flops_profiler),
    "deepspeed.runtime": {},
    "deepspeed.runtime.activation_checkpointing": {},
    "deepspeed.runtime.activation_checkpointing.checkpointing": _public(checkpointing),
    "deepspeed.runtime.config": {"DeepSpeedConfigError": errors.DeepSpeedConfigError},
    "deepspeed.runtime.dataloader": {"DeepSpeedDataLoader": loading.Loader, "RepeatingLoader": utils.RepeatingLoader},
    "deepspeed.runtime.engine": {"DeepSpeedEngine": Engine},
    "deepspeed.runtime.lr_schedules": _public(lr_schedules),
    "deepspeed.runtime.pipe": _public(pipe),
    "deepspeed.runtime.pipe.engine": {"PipelineEngine": pipe.PipelineEngine},
    "deepspeed.runtime.pipe.module": _public(pipe) | {"PipelineError": errors.PipelineError},
    "deepspeed.runtime.torch_autocast": _public(torch_autocast),
    "deepspeed.runtime.utils": {"see_memory_usage": utils.see_memory_usage},
    "deepspeed.runtime.zero": _public(zero),
    "deepspeed.runtime.zero.offload_config": _offload,
    # Transformers swaps the wrapper so that zero.Init will not cast `arange`. Ours casts no new tensor.
    "deepspeed.runtime.zero.partition_parameters": _public(zero) | {"zero_wrapper_for_fp_tensor_constructor": None},
    "deepspeed.runtime.zero.offload_states": {"get_state_devices": get_state_devices},
    "deepspeed.runtime.zero.stage3": _named(memory_reports, "^estimate_zero3") | _named(zero, "^unwrap_model"),
    "deepspeed.runtime.zero.stage_1_and_2": _named(memory_reports, "^estimate_zero2"),
    "deepspeed.runtime.zero.tiling": {"TiledLinear": zero.TiledLinear},
    "deepspeed.runtime.zero.utils": {
        "ZeRORuntimeException": errors.ZeRORuntimeException,
        "is_zero_param": zero.is_zero_param,
    },
    **sequence_names.MODULES,
    "deepspeed.utils": _public(utils) | _logging,
    "deepspeed.utils.groups": _public(groups) | sequence_names.GROUPS,
    "deepspeed.utils.logging": _logging,
    "deepspeed.utils.zero_to_fp32": _public(zero_to_fp32),
    "deepspeed.zero": _public(zero) | {"Init": on_a_mesh.Init},
}
