"""DeepSpeed's engine, on the runtime."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from ctypes import byref, c_bool, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from . import checkpoints
from ._library import (
    ERR_CHECKPOINT,
    Figures,
    LoadOptions,
    Memory,
    OffloadOptions,
    SaveOptions,
    StepReport,
    ZerocastError,
    as_plain,
    call,
    raw,
)
from .absent import complaint
from .checkpointing import Recomputed
from .homes import Stash, move_in, shelf_for
from .offload import MODEL_WEIGHTS, OffloadDeviceEnum, kinds_of
from .optimizers import ConfiguredScheduler, OnShards
from .state import Slot, State, return_freed_memory
from .units import Gatherer
from .world import all_gather

BUFFER_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COUNTING = -1
GATHER_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"


class Engine(nn.Module):
    """Made by `initialize`. Attributes that it lacks are its module's."""

    def __init__(
        self,
        module: nn.Module,
        state: State,
        paths: list[str],
        optimizer: Any,
        scheduler: Any,
        on_shards: OnShards | None,
    ) -> None:
        super().__init__()
        self.module = module
        self.config: dict[str, Any] = json.loads(state.describe().config)
        self.optimizer = optimizer
        self.training_dataloader: Any = None
        self.lr_scheduler: Any = (
            ConfiguredScheduler(optimizer) if optimizer and "scheduler" in self.config else scheduler
        )
        self.device, self.world_size = state.world.device, state.world.size
        self.global_rank, self.local_rank = state.world.rank, state.world.local_rank
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._state, self._on_shards, self._report = state, on_shards, StepReport()
        self._boundary, self._in_backward, self._in_no_sync, self._has_gradients = COUNTING, False, False, False

        self._losses: list[Tensor] = []
        self._hooks: list[Any] = []
        self._watch_module(paths)
        self._place_buffers()
        if optimizer:
            self._read_rates()
            optimizer.overflow = False
            for name in ("offload_states", "reload_states", "empty_partition_cache"):
                setattr(optimizer, name, getattr(self, name))
        state.world.farewells.append(self._let_go)

    def _watch_module(self, paths: list[str]) -> None:
        self._gatherer = Gatherer(self.module, paths, self._state)
        groups = self.optimizer.param_groups if self.optimizer else ()
        trained = {parameter for group in groups for parameter in group["params"]}
        self._hooks += self._gatherer.hooks + [
            slot.parameter.register_post_accumulate_grad_hook(
                functools.partial(self._hand_in, slot, slot.parameter in trained)
            )
            for slot in self._state.slots
            if slot.parameter.requires_grad
        ]
        self._hooks += [
            Recomputed(self.module.get_submodule(path), self.config["zerocast"]["recompute"]["offload"])
            for unit, path in enumerate(paths)
            if self._state.layer(unit).recomputed
        ]

    def _entries(self) -> checkpoints.Entries:
        return checkpoints.entries_of(self.module)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if hasattr(module := super().__getattr__("module"), name):
                return getattr(module, name)
        raise AttributeError(f"{complaint(f'engine.{name}')}. Nor has {type(module).__name__} such an attribute")

    def compile(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(complaint("engine.compile"))

    def _place_buffers(self) -> None:
        # Rounding a buffer, such as rotary frequencies, changes the model. But batch norm's kernels take one type.
        asked = BUFFER_DTYPES.get(self.config["data_types"].get("buffer_dtype"))
        for module in self.module.modules():
            dtype = asked or (self._state.dtype if hasattr(module, "running_mean") else None)
            whole_numbers = [value for value in module.parameters(recurse=False) if not value.is_floating_point()]
            for tensor in (*module.buffers(recurse=False), *whole_numbers):
                tensor.data = tensor.data.to(self.device, dtype if tensor.is_floating_point() else None)
        self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        for buffer in self.module.buffers() if self.world_size > 1 else ():
            values = buffer.detach().to("cpu", copy=True).contiguous()
            self._state.world.broadcast(values, 0)
            buffer.data.copy_(values)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._before_forward((args, kwargs))
        return self.module(*args, **kwargs)

    def _before_forward(self, inputs: Any) -> Any:
        if not self._state.handle:
            raise RuntimeError(
                "this engine has been destroyed. Transformers' Trainer does that to the engine of an earlier evaluate "
                "or train, and yet keeps it; set trainer.model_wrapped = trainer.model before train"
            )
        if self._state.weights_are_away:
            raise RuntimeError("offload_states has taken the model's weights away; call reload_states first")
        if self.config["zerocast"]["broadcast_buffers"] and self.module.training and torch.is_grad_enabled():
            self._broadcast_buffers()
        if self.fp16_enabled() and self.config["fp16"]["auto_cast"]:
            return tree_map_only(Tensor, lambda x: x.half() if x.is_floating_point() else x, inputs)
        return inputs

    def _hand_in(self, slot: Slot, trained: bool, parameter: Tensor) -> None:
        grad, parameter.grad = parameter.grad, None
        if not self._in_backward:
            raise RuntimeError(
                "call engine.backward(loss), not loss.backward(): the engine scales and averages the loss"
            )
        if trained and grad is not None:
            slot.hand_in(grad)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Adds the gradient of `loss`, divided by the accumulation steps, and returns the loss so divided."""
        if not self._state.describe().trains:
            raise RuntimeError("this engine has no optimizer, so it is for evaluation only")
        steps = self.gradient_accumulation_steps()
        seed = raw.zc_backward_seed(self._state.handle) * (1 if scale_wrt_gas else steps)
        self._in_backward = self._has_gradients = True
        self._losses.append(loss.detach().float() * (1 if scale_wrt_gas else steps))
        try:
            (loss.float() * seed).backward(retain_graph=retain_graph)
        finally:
            self._in_backward = False
            self._gatherer.end_backward()
        call.end_backward(self._state.handle, self._state.world.stream())
        return loss / steps if scale_wrt_gas else loss

    def _read_rates(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups, 1) if "scheduler" in self.config else ():
            rate = c_double()
            call.get_lr(self._state.handle, number, byref(rate))
            group["lr"] = rate.value

    def _write_groups(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups, 1):
            call.set_lr(self._state.handle, number, c_double(group.get("lr", 0)))
            if not self._on_shards:
                betas = group.get("betas", (group.get("momentum", 0), 0))
                call.set_decays(self._state.handle, number, *map(c_double, (group["weight_decay"], *betas)))

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. It updates when an accumulation window ends."""
        if self._in_no_sync:
            raise RuntimeError("step cannot be called inside no_sync")
        # Reading a loss waits for the device, as the end of a window does anyway.
        while self._losses and self.is_gradient_accumulation_boundary():
            call.report_loss(self._state.handle, c_double(self._losses.pop().item()))
        self._step_with(call.step, lr_kwargs=lr_kwargs)

    def _step_with(self, function: Any, *results: Any, lr_kwargs: dict[str, Any] | None = None) -> None:
        if self.optimizer:
            self._write_groups()
        try:
            function(self._state.handle, *results, byref(self._report), self._state.world.stream())
        except ZerocastError as error:
            if error.status == ERR_CHECKPOINT:  # an earlier save's; the step itself is done
                self._count_step(lr_kwargs)
            raise
        self._count_step(lr_kwargs)

    def _count_step(self, lr_kwargs: dict[str, Any] | None) -> None:
        self.micro_steps += 1
        if not self._report.boundary:
            return
        self.global_steps, self.skipped_steps = self._report.steps, self._report.skipped_steps
        self.global_samples += self.train_batch_size()
        self._has_gradients = False
        self._read_rates()
        if self.optimizer:
            self.optimizer.overflow = self._report.skipped
            self.optimizer._opt_called = True  # or PyTorch's schedulers warn of a missing optimizer.step()
        if self.lr_scheduler is not None and "scheduler" not in self.config and not self._report.skipped:
            self.lr_scheduler.step(**(lr_kwargs or {}))

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Collective. Drops the window's gradients, and starts it again. A step has done so already."""
        if self._has_gradients:
            call.zero_grads(self._state.handle, self._state.world.stream())
            self._losses.clear()
        self._has_gradients = False

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keeps gradients on the rank where the stage and the config let it; the result is the same either way."""
        if self._in_no_sync:
            raise RuntimeError("no_sync cannot be nested")
        self._in_no_sync = True
        call.set_boundary(self._state.handle, 0)
        try:
            yield
        finally:
            self._in_no_sync = False
            call.set_boundary(self._state.handle, self._boundary)

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._state.describe().window_ends

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary = COUNTING if is_boundary is None else int(is_boundary)
        call.set_boundary(self._state.handle, self._boundary)

    def train_batch_size(self) -> int:
        return self._state.describe().batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._state.describe().micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._state.describe().accumulation_steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        micro, replicas = self.train_micro_batch_size_per_gpu(), self._state.describe().replicas
        steps, rest = divmod(train_batch_size, micro * replicas)
        if rest:
            raise ValueError(f"a batch of {train_batch_size} is no multiple of {micro} samples x {replicas} ranks")
        call.set_batch(self._state.handle, c_int64(micro), c_int64(steps))

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        call.set_batch(self._state.handle, c_int64(micro_batch_size), c_int64(self.gradient_accumulation_steps()))

    def zero_optimization_stage(self) -> int:
        return self.config["zero_optimization"]["stage"]

    def gradient_clipping(self) -> float:
        return self.config["gradient_clipping"]

    def fp16_enabled(self) -> bool:
        return self._state.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._state.dtype == torch.bfloat16

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        return self._report.grad_norm if self._report.steps else None

    def was_step_applied(self) -> bool:
        return self._report.boundary and not self._report.skipped

    def _has_own_scheduler(self) -> bool:
        return "scheduler" not in self.config and hasattr(self.lr_scheduler, "state_dict")

    def save_checkpoint(
        self,
        save_dir: str | Path,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. Returns once the checkpoint is durable, unless zerocast.checkpoint.background is set."""
        groups = self.optimizer.param_groups if self.optimizer else []
        host_state = {
            "client_state": client_state or {},
            "micro_steps": self.micro_steps,
            "param_groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
            "lr_scheduler": self.lr_scheduler.state_dict() if self._has_own_scheduler() else None,
        }
        if self._on_shards:
            parts, slots = all_gather(self._on_shards.tensor_states()), self._state.slots
            host_state["on_shards"] = {slots[index].name: state for part in parts for index, state in part.items()}
        options = SaveOptions(folder=os.fsencode(save_dir), tag=None if tag is None else str(tag).encode())
        options.leaves_latest, options.without_frozen = not save_latest, exclude_frozen_parameters
        checkpoints.save(self._state, self.module, self._entries(), host_state, options)
        return True

    def wait_for_checkpoint(self) -> None:
        """Collective. Returns once a save in the background is durable."""
        call.await_checkpoint(self._state.handle)

    def load_checkpoint(
        self,
        load_dir: str | Path,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Collective. Returns the checkpoint's path and the client's state, or two Nones if there is no `latest`."""
        options = LoadOptions(folder=os.fsencode(load_dir), tag=None if tag is None else str(tag).encode())
        options.lenient, options.without_counters = not load_module_strict, load_module_only
        options.without_optimizer = load_module_only or not load_optimizer_states or not self.optimizer
        options.without_schedule = load_module_only or not load_lr_scheduler_states
        call.end_backward(self._state.handle, self._state.world.stream())  # see Slot.write
        if not (loaded := checkpoints.load(self._state, self.module, self._entries(), options)):
            warnings.warn(f"{load_dir} has no file `latest`, so nothing was loaded", stacklevel=2)
            return None, None
        path, host_state = loaded
        self._restore(host_state, options)
        return path, host_state.get("client_state", {})

    def _restore(self, host_state: dict[str, Any], options: LoadOptions) -> None:
        info, self._has_gradients = self._state.describe(), False
        self.global_steps, self.skipped_steps, self.global_samples = info.steps, info.skipped_steps, info.samples
        if not options.without_counters:
            self.micro_steps = host_state.get("micro_steps", 0)
        if self._on_shards and not options.without_optimizer:
            states = host_state.get("on_shards", {})
            self._on_shards.restore(
                {slot.index: states[slot.name] for slot in self._state.slots if slot.name in states}
            )
        if self.optimizer and not options.without_schedule:
            groups, saved_groups = self.optimizer.param_groups, host_state.get("param_groups", ())
            if len(saved_groups) < len(groups):  # DeepSpeed drops the empty ones
                groups = [group for group in groups if group["params"]]
            for group, saved in zip(groups, saved_groups, strict=False):
                group.update({key: saved[key] for key in saved if key == "lr" or not options.without_optimizer})
            if self._has_own_scheduler() and host_state.get("lr_scheduler"):
                self.lr_scheduler.load_state_dict(host_state["lr_scheduler"])
            self._read_rates()

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self.config["zero_optimization"][GATHER_ON_SAVE]

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Collective. Only rank 0 gets it. Transformers and Accelerate call it by this name."""
        return checkpoints.whole_state_dict(self._state, self._entries(), exclude_frozen_parameters)

    def save_16bit_model(self, save_dir: str | Path, save_filename: str = "pytorch_model.bin") -> bool:
        """Collective. Rank 0 writes the whole state dict; to a .safetensors file without holding it all."""
        if self.zero_optimization_stage() == 3 and not self.zero_gather_16bit_weights_on_model_save():
            warnings.warn(f"nothing was saved, because zero_optimization.{GATHER_ON_SAVE} is false", stacklevel=2)
            return False
        checkpoints.save_whole_weights(self._state, self._entries(), Path(save_dir) / save_filename)
        return True

    def offload_states(
        self,
        include: Iterable[Any] | None = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Collective. Gives back the memory of these kinds of state, by default all, until `reload_states`."""
        kinds, target = kinds_of(include), OffloadDeviceEnum(device)
        if not kinds or target == OffloadDeviceEnum.none:
            return
        to_disk = target == OffloadDeviceEnum.nvme
        options = OffloadOptions(include=kinds, to_disk=to_disk, pin_memory=pin_memory, non_blocking=non_blocking)
        call.offload_states(self._state.handle, byref(options))
        if kinds & MODEL_WEIGHTS:
            self._state.hide_weights()
        self._return_cached_memory()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Collective."""
        self._return_cached_memory()
        call.reload_states(self._state.handle, c_bool(non_blocking))
        if self._state.weights_are_away:
            self._state.show_weights()

    def empty_partition_cache(self) -> None:
        call.empty_partition_cache(self._state.handle)
        self._return_cached_memory()

    def _return_cached_memory(self) -> None:
        """PyTorch's allocator and the runtime's each hold on to what the other could use."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        else:
            return_freed_memory()

    def memory(self) -> dict[str, int]:
        """This rank's bytes, under the names of zc_memory."""
        memory = Memory()
        call.engine_memory(self._state.handle, byref(memory))
        return as_plain(memory)

    def figures(self) -> dict[str, Any]:
        """What a monitor sees of this rank; see docs/monitoring.md."""
        figures = Figures()
        call.engine_figures(self._state.handle, byref(figures))
        return as_plain(figures)

    def _let_go(self, keep_weights: bool) -> None:
        for hook in self._hooks:
            hook.remove()
        if keep_weights and self._state.weights_are_away:
            self.reload_states()
        self._state.let_go(keep_weights)
        self._state.world.farewells.remove(self._let_go)
        self._state.handle = c_void_p()  # the caller frees the runtime's engine

    def _stash_shards(self) -> dict[Tensor, Stash]:
        state = self._state
        if state.weights_are_away:
            self.reload_states()
        shelf = shelf_for(self.config["zero_optimization"]["offload_param"], state.world)
        sharded = [slot for slot in state.slots if not slot.resident]
        return {slot.parameter: Stash(state.world, slot.read().to(state.dtype), shelf, 0) for slot in sharded}

    def destroy(self) -> None:
        """Collective. Frees the runtime's memory. The module keeps its weights, sharded ones as after zero.Init."""
        if handle := self._state.handle:
            stashes = {}
            with contextlib.suppress(ZerocastError):  # a failed job has lost some shards, and has said so
                stashes = self._stash_shards()
            self._let_go(keep_weights=True)
            for parameter, stash in stashes.items():
                move_in(parameter, stash)
            call.engine_destroy(byref(handle))
