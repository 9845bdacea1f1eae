"""An engine's hold on its module and its optimizer: taking them, lending them to another, and letting go."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import (
    batches,
    compilation,
    config,
    generation,
)
from ._library import (
    Double,
    Handle,
    RecoveryNeeded,
    StepReport,
    ZerocastError,
    call,
)
from .absent import complaint
from .checkpointing import Recomputed
from .engine_settings import EngineSettings
from .gathering import UnitHooks
from .handover import Progress
from .lr_schedules import ConfiguredScheduler
from .offload import OffloadDeviceEnum
from .optimizer_state import DESTROYED
from .parallel.same_batch import BatchHooks
from .planning import Planner, unheld_parameters
from .preemption import Preemption, folder_in
from .profiling.step import StepProfiler
from .rendezvous import Place
from .storage_types import StorageTypes
from .window import ZeroGrad
from .work import Work

COUNTING = -1  # for a boundary that the script has not set


class EngineLife(EngineSettings, nn.Module):
    def __init__(self, planner: Planner, scheduler: Any) -> None:
        super().__init__()
        state, optimizer = planner.state, planner.optimizer
        self.module: Any = planner.module
        self.config: dict[str, Any] = planner.resolved
        self.optimizer = optimizer
        self.training_dataloader: Any = None
        self._configured_scheduler = ConfiguredScheduler(self) if optimizer and "scheduler" in self.config else None
        self.lr_scheduler: Any = self._configured_scheduler or scheduler
        self.collate_fn: Any = None
        self.mpu: Any = None
        self.recovery_state: dict[str, Any] = {}
        self._offloaded: dict[int, OffloadDeviceEnum] = {}  # where offload_states has put each kind
        self._had_scheduler = self.lr_scheduler is not None  # Lightning takes it away, and steps it itself
        self._recovers: bool = self.config["zerocast"]["recovery"] != "off"
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._state, self._planner, self._window, self._report = state, planner, state.window, StepReport()
        self._show_place()
        self._boundary, self._in_no_sync = COUNTING, False
        self._hooks: list[Any] = []
        self._compile_options: compilation.Options | None = None
        self._optimizer_hooks: list[Any] = []
        self._replaced: dict[str, Any] = {}  # the optimizer's own attributes
        planner.before_move, planner.after_move = self._unwatch_module, self._adopt_plan
        self._progress: Progress | None = None  # while another engine has the model
        self._preemption, self._work = Preemption.of(state.world), Work(self.module, state)
        self.flops_profiler = StepProfiler(self) if self.config["flops_profiler"]["enabled"] else None
        self._begin()

    def _show_place(self) -> None:
        world = self._state.world
        self.device, self.world_size = world.device, world.size
        self.global_rank, self.local_rank = world.rank, world.local_rank
        self.mesh = mesh = self._state.mesh
        self.dp_world_size, self.mp_world_size = mesh.data.size, mesh.tensor.size
        self.sequence_parallel_size, self.seq_dp_world_size = mesh.sequence.size, mesh.data.size * mesh.sequence.size

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if hasattr(module := super().__getattr__("module"), name):
                return getattr(module, name)
        raise AttributeError(f"{complaint(f'engine.{name}')}. Nor has {type(module).__name__} such an attribute")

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
        state.world.recovers |= self._recovers
        if (folder := folder_in(self.config)) or self._recovers:
            self._preemption.watch(state.number, folder, self.config["zerocast"]["checkpoint"]["signal"])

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
        if self.mesh.tensor.size > 1:
            self._hooks.append(BatchHooks(self.module, self._planner.same_batch))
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
        """Compiles each unit. `backend` and `compile_kwargs` go to `torch.compile`; see docs/compile.md."""
        self._check_alive()
        options = compilation.options_of(backend, compile_kwargs, schedule, compiled_autograd_enabled)
        self._unwatch_module()
        self._compile_options = options
        self._watch_module()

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
        vars(optimizer).update(ours, overflow=False, dynamic_loss_scale=self.dynamic_loss_scale())
        self._show_loss_scale()
        self._optimizer_hooks = self._state.optimizer_state.install_hooks()

    def _read_rates(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups, 1) if "scheduler" in self.config else ():
            rate = Double()
            call.get_lr(self._state.handle, number, rate)
            group["lr"] = rate.value

    def _show_loss_scale(self) -> None:
        self.optimizer.cur_scale = self.optimizer.loss_scale = self._loss_scale()

    def _send_boundary(self) -> None:
        if not self._progress:
            call.set_boundary(self._state.handle, 0 if self._in_no_sync else self._boundary)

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

    def _check_alive(self) -> None:
        """Collective if another engine has the model, which then comes back."""
        if progress := self._progress:
            self._planner.resume(progress)
            self._frees_config.detach()
            self._progress, self.config = None, self._planner.resolved
            self._begin()
            self._send_boundary()
        if not self._state.handle:
            raise RuntimeError("this engine has been destroyed; call initialize for a new one")

    def _check_joined(self) -> None:
        if self._state.world.is_new:
            raise RecoveryNeeded("this rank is new, and has yet to join the job with engine.recover()")

    def _synchronize(self, place: Place) -> None:
        self._check_alive()
        self._planner.synchronize(place)
        self._state.prepare_for_writes()

    def _set_aside(self) -> None:
        """Collective. Leaves the model to another engine."""
        self.reload_states()
        window, self._progress = self._window, self._planner.set_aside()
        unfinished = window.awaits_step, window.has_own_backward, window.passes
        self._end()
        window.awaits_step, window.has_own_backward, window.passes = unfinished
        self._frees_config = weakref.finalize(self, config.free, self._planner.config)

    def _let_go(self, keep_weights: bool) -> None:
        state = self._state
        self._unwatch_module()
        if self.flops_profiler:
            self.flops_profiler.end_profile()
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
        state.world.recovers &= not self._recovers
        if not self._progress:
            config.free(self._planner.config)
        state.handle = Handle()  # the caller frees the runtime's engine

    def _keep_sharded_state(self) -> None:
        self.reload_states()
        self._planner.keep_sharded_state()

    def destroy(self) -> None:
        """Collective. Frees the engine's memory. The model keeps its weights; see docs/pytorch.md#ending-an-engine."""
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
