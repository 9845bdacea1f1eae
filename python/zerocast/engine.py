"""DeepSpeed's engine, on the runtime."""

from __future__ import annotations

import contextlib
import os
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from . import (
    batches,
    checkpoints,
    compilation,
    config,
    generation,
    handlers,
    interrupts,
    stored_optimizer,
    weight_stream,
)
from ._library import (
    ERR_CHECKPOINT,
    Double,
    Figures,
    Handle,
    LoadOptions,
    Memory,
    OffloadOptions,
    SaveOptions,
    StepReport,
    ZerocastError,
    as_plain,
    call,
)
from .absent import complaint
from .checkpointing import Recomputed
from .gathering import UnitHooks, is_in_forward
from .handover import Progress
from .offload import MODEL_WEIGHTS, OffloadDeviceEnum, kinds_of
from .optimizer_state import DESTROYED
from .optimizers import ConfiguredScheduler
from .planning import Planner, unheld_parameters
from .preemption import Preemption, folder_in
from .rendezvous import Place
from .storage_types import StorageTypes
from .storages import uncompiled
from .window import ZeroGrad

COUNTING = -1
GATHER_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"


class Engine(nn.Module):
    """Made by `initialize`. Attributes that it lacks are its module's."""

    def __init__(self, planner: Planner, scheduler: Any) -> None:
        super().__init__()
        state, optimizer = planner.state, planner.optimizer
        self.module: Any = planner.module
        self.config: dict[str, Any] = planner.resolved
        self.optimizer = optimizer
        self.training_dataloader: Any = None
        self.lr_scheduler: Any = (
            ConfiguredScheduler(optimizer) if optimizer and "scheduler" in self.config else scheduler
        )
        self._had_scheduler = self.lr_scheduler is not None  # Lightning takes it away, and steps it itself
        self.device, self.world_size = state.world.device, state.world.size
        self.global_rank, self.local_rank = state.world.rank, state.world.local_rank
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._state, self._planner, self._window, self._report = state, planner, state.window, StepReport()
        self._boundary, self._in_no_sync = COUNTING, False
        self._hooks: list[Any] = []
        self._compile_options: compilation.Options | None = None
        self._optimizer_hooks: list[Any] = []
        self._replaced: dict[str, Any] = {}  # the optimizer's own attributes
        planner.before_move, planner.after_move = self._unwatch_module, self._adopt_plan
        self._progress: Progress | None = None  # while another engine has the model
        self._preemption = Preemption.of(state.world)
        weakref.finalize(self, config.free, planner.config).atexit = False
        self._begin()

    def _begin(self) -> None:
        state = self._state
        self._watch_module()
        self._place_other_tensors()
        state.engine = self
        state.world.farewells.append(self._let_go)
        if self.optimizer:
            self._read_rates()
            self._take_over(self.optimizer)
            state.optimizer_state.take_in_changes()
        if folder := folder_in(self.config):
            self._preemption.watch(state.number, folder, self.config["zerocast"]["checkpoint"]["signal"])

    def _set_aside(self) -> None:
        """Collective. Leaves the model to another engine."""
        self.reload_states()
        progress, awaits_step = self._planner.set_aside(), self._window.awaits_step
        self._end()
        self._progress, self._window.awaits_step = progress, awaits_step

    def _watch_module(self) -> None:
        paths = self._planner.paths
        regions = compilation.find_regions(self._planner) if self.is_compiled else []
        self._window.attach()
        self._hooks += [
            UnitHooks(self.module, self._state, paths, self._planner.layers, regions),
            ZeroGrad(self.module, self._window),
            *generation.watch_generate(self.module),
            *compilation.compile_regions(regions, self._compile_options),
        ]
        self._hooks += [
            Recomputed(self.module.get_submodule(path), self.config["zerocast"]["recompute"]["offload"])
            for unit, path in enumerate(paths)
            if self._state.layer(unit).recomputed
        ]

    def _unwatch_module(self) -> None:
        self._window.detach()
        while self._hooks:
            self._hooks.pop().remove()

    def _adopt_plan(self) -> None:
        self.config = self._planner.resolved
        self._send_boundary()
        self._watch_module()
        if self.optimizer:
            self._read_rates()

    def _take_over(self, optimizer: Any) -> None:
        def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._update_now()
            return loss

        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # or PyTorch's schedulers warn
        ours = {name: getattr(self, name) for name in ("offload_states", "reload_states", "empty_partition_cache")}
        ours |= {"step": types.MethodType(step, optimizer), "zero_grad": ZeroGrad(optimizer, self._window)}
        self._replaced = {name: vars(optimizer).get(name) if name == "step" else None for name in ours}
        vars(optimizer).update(ours, overflow=False)
        self._optimizer_hooks = self._state.optimizer_state.install_hooks()

    def _entries(self) -> checkpoints.Entries:
        return checkpoints.entries_of(self.module)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if hasattr(module := super().__getattr__("module"), name):
                return getattr(module, name)
        raise AttributeError(f"{complaint(f'engine.{name}')}. Nor has {type(module).__name__} such an attribute")

    @property
    def is_compiled(self) -> bool:
        return self._compile_options is not None

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compiles each unit with torch.compile; see docs/compile.md."""
        self._check_alive()
        options = compilation.options_of(backend, compile_kwargs, schedule, compiled_autograd_enabled)
        self._unwatch_module()
        self._compile_options = options
        self._watch_module()

    def iter_weights(
        self,
        bucket_bytes: int = weight_stream.BUCKET_BYTES,
        *,
        merge_lora: bool = False,
        as_published: bool = False,
        module: nn.Module | None = None,
        to_rank: int | None = None,
    ) -> Iterator[weight_stream.Bucket]:
        """Collective, as is each step of the result. Lists of names and whole weights; see docs/rl.md."""
        self._synchronize(Place.WEIGHTS)
        part = self.module if module is None else module
        return weight_stream.iter_weights(self._state, part, bucket_bytes, merge_lora, as_published, to_rank)

    def _place_other_tensors(self) -> None:
        StorageTypes(self.module, self._state.dtype).place_buffers(self.device, self.config)
        parameters = unheld_parameters(self.module)
        for parameter in parameters:
            parameter.data = parameter.data.to(self.device)
        self._broadcast([its for its in parameters if type(its.data) is Tensor and its.layout == torch.strided])
        if self.config["zerocast"]["broadcast_buffers"]:
            self._broadcast(list(self.module.buffers()))

    def _broadcast(self, tensors: list[Tensor]) -> None:
        batches.broadcast(self._state.world, [tensor.data for tensor in tensors], 0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._before_forward((args, kwargs))
        return self.module(*args, **kwargs)

    def _check_alive(self) -> None:
        """Collective if another engine has the model, which then comes back."""
        if progress := self._progress:
            self._planner.resume(progress)
            self._progress, self.config = None, self._planner.resolved
            self._begin()
            self._send_boundary()
        if not self._state.handle:
            raise RuntimeError("this engine has been destroyed; call initialize for a new one")

    def _send_boundary(self) -> None:
        if not self._progress:
            call.set_boundary(self._state.handle, 0 if self._in_no_sync else self._boundary)

    @uncompiled
    def _before_forward(self, inputs: Any) -> Any:
        trains = self.module.training and torch.is_grad_enabled()
        if not self._progress or (self.optimizer and torch.is_grad_enabled()):
            self._check_alive()
        if self._state.weights_are_away:
            raise RuntimeError("offload_states has taken the model's weights away; call reload_states first")
        self._watch_handlers()
        if trains and not self._progress:
            self._preemption.stop_if_agreed()
            if not torch._C._are_functorch_transforms_active():
                self._planner.update_for_pass(is_in_graph=False)
            if self.config["zerocast"]["broadcast_buffers"]:
                self._broadcast(list(self.module.buffers()))
        if self.fp16_enabled() and self.config["fp16"]["auto_cast"]:
            return tree_map_only(Tensor, lambda x: x.half() if x.is_floating_point() else x, inputs)
        return inputs

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Adds the gradient of `loss`, divided by the accumulation steps, and returns the loss so divided."""
        if self._progress and self.optimizer:
            raise RuntimeError(
                "another engine had the model during this forward pass or has taken it since; run forward through "
                "this engine, which takes the model back, and finish backward before the other trains or saves"
            )
        self._check_alive()
        if not (info := self._state.describe()).trains:
            raise RuntimeError("this engine has no optimizer, so it is for evaluation only")
        self._watch_handlers()
        self._preemption.stop_if_agreed()
        steps = info.accumulation_steps
        factor = 1 if scale_wrt_gas else steps
        with self._window.backward() as seed:
            self._window.losses.append((self._state.world.accelerator.read_later(loss.detach()), factor))
            (loss.float() * (seed * factor)).backward(retain_graph=retain_graph)
        return loss / steps if scale_wrt_gas else loss

    def _read_rates(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups, 1) if "scheduler" in self.config else ():
            rate = Double()
            call.get_lr(self._state.handle, number, rate)
            group["lr"] = rate.value

    def _write_groups(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups, 1):
            call.set_lr(self._state.handle, number, group.get("lr") or 0)
            if not self._planner.on_shards:
                betas = group.get("betas", (group.get("momentum", 0), 0))
                call.set_decays(self._state.handle, number, group["weight_decay"], *betas)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. It updates when an accumulation window ends."""
        self._check_alive()
        if self._in_no_sync:
            raise RuntimeError("step cannot be called inside no_sync")
        self._window.catch_up()
        if self.optimizer and self.is_gradient_accumulation_boundary():
            self._update(call.step, lr_kwargs=lr_kwargs)
        else:
            self._planner.update()
            self._call_step(call.step, (), None)
        self._attend_to_signals()

    def _watch_handlers(self) -> None:
        self._preemption.listen()
        if self.device.type != "cpu":
            interrupts.listen()
        handlers.adopt(is_in_forward)

    def _attend_to_signals(self) -> None:
        self._preemption.stop_if_agreed()
        handlers.run_postponed(sys._getframe())

    def _update_now(self) -> None:
        """The optimizer's own step. As in PyTorch it applies whatever gradients there are, and leaves the caller's
        scheduler to the caller. So a stop for a signal waits for the next call, by when that scheduler has stepped."""
        self._preemption.stop_if_agreed()
        self._window.catch_up()
        if self._state.world.rendezvous.meet(
            Place.OPTIMIZER_STEP, lambda: self._window.handed or self._window.unplanned
        ):
            boundary = self._boundary
            self.set_gradient_accumulation_boundary(True)
            try:
                self._update(call.step, steps_scheduler=False)
            finally:
                self.set_gradient_accumulation_boundary(None if boundary == COUNTING else bool(boundary))

    def _update(
        self, function: Any, *results: Any, lr_kwargs: dict[str, Any] | None = None, steps_scheduler: bool = True
    ) -> None:
        def update(_: Optimizer) -> None:
            if self._planner.synchronize(Place.STEP, self.is_gradient_accumulation_boundary):
                while self._window.losses:
                    read, factor = self._window.losses.pop()
                    call.report_loss(self._state.handle, read() * factor)
                if self.optimizer:
                    self._write_groups()
                if self._planner.on_shards:
                    self._planner.on_shards.begin()
            self._call_step(function, results, (lr_kwargs or {}) if steps_scheduler else None)

        # This runs the optimizer's hooks around it.
        (Optimizer.profile_hook_step(update) if self.optimizer else update)(self.optimizer)

    def _call_step(self, function: Any, results: Any, lr_kwargs: dict[str, Any] | None) -> None:
        self._state.release()
        try:
            function(self._state.handle, *results, self._report, self._state.world.stream())
        except ZerocastError as error:
            if error.status == ERR_CHECKPOINT:  # an earlier save's; the step itself is done
                self._count_step(lr_kwargs)
            raise
        self._count_step(lr_kwargs)

    def _count_step(self, lr_kwargs: dict[str, Any] | None) -> None:
        self.micro_steps += 1
        self._window.end_micro_batch()
        if not self._report.boundary:
            return
        self.global_steps, self.skipped_steps = self._report.steps, self._report.skipped_steps
        self.global_samples += self.train_batch_size()
        if not self._report.skipped:
            self._show_update()
        self._window.close()
        self._read_rates()
        self.optimizer.overflow = self._report.skipped
        self.optimizer._opt_called = True  # or PyTorch's schedulers warn of a missing optimizer.step()
        is_callers = self.lr_scheduler is not None and "scheduler" not in self.config
        if is_callers and lr_kwargs is not None and not self._report.skipped:
            self.lr_scheduler.step(**lr_kwargs)

    def _show_update(self) -> None:
        state = self._state
        state.count_change(self._window.handed)
        state.refresh()
        if self._planner.on_shards:
            self._planner.on_shards.finish()
        else:
            state.optimizer_state.show_updated()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """After a backward pass that no step has followed, it drops the window's gradients and starts it again.
        Otherwise the engine has nothing to drop. It never waits for another rank."""
        self.module.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keeps gradients on the rank where the stage and the config let it; the result is the same either way."""
        if self._in_no_sync:
            raise RuntimeError("no_sync cannot be nested")
        self._in_no_sync = True
        self._send_boundary()
        try:
            yield
        finally:
            self._in_no_sync = False
            self._send_boundary()

    def is_gradient_accumulation_boundary(self) -> bool:
        info = self._state.describe()
        if self._boundary == COUNTING and self._state.world.rendezvous.will_restart(self._state.number):
            is_counted = self.config["managed_gradient_accumulation"]
            return not self._in_no_sync and (info.accumulation_steps == 1 or not is_counted)
        return info.window_ends

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary = COUNTING if is_boundary is None else int(is_boundary)
        self._send_boundary()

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
        self._set_batch(micro, steps)

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._set_batch(micro_batch_size, self.gradient_accumulation_steps())

    def _set_batch(self, micro_batch_size: int, steps: int) -> None:
        self._check_alive()
        self._window.catch_up()
        call.set_batch(self._state.handle, micro_batch_size, steps)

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

    def _synchronize(self, place: Place) -> None:
        self._check_alive()
        self._planner.synchronize(place)
        self._state.prepare_for_writes()

    def save_checkpoint(
        self,
        save_dir: str | Path,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Collective. Returns once the checkpoint is durable, unless zerocast.checkpoint.background is set."""
        self._synchronize(Place.SAVE)
        host_state = stored_optimizer.describe(self._planner) | {
            "client_state": client_state or {},
            "micro_steps": self.micro_steps,
            "lr_scheduler": self.lr_scheduler.state_dict() if self._has_own_scheduler() else None,
        }
        options = SaveOptions(folder=os.fsencode(save_dir), tag=None if tag is None else str(tag).encode())
        options.leaves_latest, options.without_frozen = not save_latest, exclude_frozen_parameters
        checkpoints.save(self._state, self.module, self._entries(), host_state, options)
        return True

    def wait_for_checkpoint(self) -> None:
        """Collective. Returns once a save in the background is durable."""
        if not self._progress:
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
        self._synchronize(Place.LOAD)
        if not (loaded := checkpoints.load(self._state, self.module, self._entries(), options)):
            warnings.warn(f"{load_dir} has no file `latest`, so nothing was loaded", stacklevel=2)
            return None, None
        path, host_state, other_buffers = loaded
        # A layer that is frozen here may have state in the checkpoint, which it needs once it is unfrozen.
        trained = set() if options.without_optimizer or self._planner.passes else set(host_state.get("trained", ()))
        if more := [id(s.parameter) for s in self._state.slots if s.group and not s.trainable and s.name in trained]:
            self._planner.move(also_trained=more)
            options.tag = os.fsencode(Path(path).name)
            checkpoints.load(self._state, self.module, self._entries(), options)
        self._restore(host_state, options)
        if other_buffers:
            raise ValueError(f"all else is loaded, but these buffers differ: {', '.join(other_buffers)}")
        return path, host_state.get("client_state", {})

    def _restore(self, host_state: dict[str, Any], options: LoadOptions) -> None:
        state, info = self._state, self._state.describe()
        self._window.close()
        state.count_change(slot.placement for slot in state.slots)
        state.refresh()
        self.global_steps, self.skipped_steps, self.global_samples = info.steps, info.skipped_steps, info.samples
        if not options.without_counters:
            self.micro_steps = host_state.get("micro_steps", 0)
        if not options.without_optimizer:
            with_rates = not options.without_schedule or (self._had_scheduler and self.lr_scheduler is None)
            stored_optimizer.restore(self._planner, host_state, with_rates)
        if self.optimizer and not options.without_schedule:
            if self._has_own_scheduler() and (saved := host_state.get("lr_scheduler")):
                # A warm start takes its place in the schedule from the checkpoint, and its rates from the new run.
                own = self.lr_scheduler.state_dict() if options.without_optimizer else {}
                self.lr_scheduler.load_state_dict(
                    saved | {key: own[key] for key in ("base_lrs", "_last_lr") if key in own}
                )
            self._read_rates()

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self.config["zero_optimization"][GATHER_ON_SAVE]

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """Collective. Only rank 0 gets it. Transformers and Accelerate call it by this name."""
        self._synchronize(Place.SAVE)
        return checkpoints.whole_state_dict(self._state, self._entries(), exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict  # OpenRLHF's name for it

    def save_16bit_model(self, save_dir: str | Path, save_filename: str = "pytorch_model.bin") -> bool:
        """Collective. Rank 0 writes the whole state dict; to a .safetensors file without holding it all."""
        if self.zero_optimization_stage() == 3 and not self.zero_gather_16bit_weights_on_model_save():
            warnings.warn(f"nothing was saved, because zero_optimization.{GATHER_ON_SAVE} is false", stacklevel=2)
            return False
        self._synchronize(Place.SAVE)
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
        self._synchronize(Place.OFFLOAD)
        hides = kinds & MODEL_WEIGHTS and not self._state.weights_are_away
        if hides:
            self._state.hide_weights()
        try:
            call.offload_states(self._state.handle, options)
        except ZerocastError:
            if hides:
                self._state.show_weights()
            raise
        self._return_cached_memory()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Collective."""
        self._check_alive()
        self._state.world.rendezvous.meet(Place.OFFLOAD)
        self._return_cached_memory()
        call.reload_states(self._state.handle, non_blocking)
        if self._state.weights_are_away:
            self._state.show_weights()

    def empty_partition_cache(self) -> None:
        if not self._progress:
            self._state.release()
            call.empty_partition_cache(self._state.handle)
        self._return_cached_memory()

    def _return_cached_memory(self) -> None:
        """PyTorch's allocator and the runtime's each hold on to what the other could use."""
        self._state.world.accelerator.empty_cache()

    def memory(self) -> dict[str, int]:
        """This rank's bytes, under the names of zc_memory."""
        memory = Memory()
        call.engine_memory(self._state.handle, memory)
        return as_plain(memory)

    def figures(self) -> dict[str, Any]:
        """What a monitor sees of this rank; see docs/monitoring.md."""
        figures = Figures()
        call.engine_figures(self._state.handle, figures)
        return as_plain(figures)

    def _let_go(self, keep_weights: bool) -> None:
        state = self._state
        self._unwatch_module()
        if keep_weights and state.weights_are_away:
            self.reload_states()
        for hook in self._optimizer_hooks:
            hook.remove()
        for name, former in self._replaced.items():
            vars(self.optimizer).pop(name, None)
            vars(self.optimizer).update({} if former is None else {name: former})
        state.optimizer_state.forget(DESTROYED)
        self._window.close()
        state.let_go(keep_weights)
        state.world.farewells.remove(self._let_go)
        state.world.rendezvous.leave(state.number)
        self._preemption.forget(state.number)
        state.handle = Handle()  # the caller frees the runtime's engine

    def _keep_sharded_state(self) -> None:
        self.reload_states()
        self._planner.keep_sharded_state()

    def destroy(self) -> None:
        """Collective. Frees the runtime's memory. The module keeps its weights, sharded ones as after zero.Init."""
        self._progress = None
        if self._state.handle:
            with contextlib.suppress(ZerocastError):  # a failed job has lost some shards, and has said so
                self._state.world.rendezvous.meet(Place.DESTROY)
                self._keep_sharded_state()
            self._end()

    def _end(self) -> None:
        handle = self._state.handle
        self._let_go(keep_weights=True)
        call.engine_destroy(handle)
