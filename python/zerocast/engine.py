"""DeepSpeed's engine, on the runtime. This file has the training loop's calls, and the bases have the rest."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from . import (
    handlers,
    interrupts,
)
from ._library import (
    ERR_CHECKPOINT,
    ZerocastError,
    call,
)
from .engine_life import COUNTING
from .engine_offload import EngineOffload
from .engine_recovery import EngineRecovery
from .gathering import is_in_forward
from .loading import ROUTES, Loader, ReshufflingSampler
from .parallel.loss_terms import refuse_slices
from .plain_backward import Scaled
from .rendezvous import Place
from .storages import uncompiled


class Engine(EngineRecovery, EngineOffload):
    """The module that `initialize` returns. `DeepSpeedEngine` is another name for this class.

    `module` is the model, `device` this rank's device, and `global_steps` the number of accumulation windows that have
    ended. `mesh` has this rank's groups; see docs/parallelism.md#the-mesh. An attribute that the engine lacks is looked
    up on the model.
    """

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> Loader:
        """Returns a `DataLoader` of this rank's share of `dataset`, in micro-batches of the config's size.

        By default it shuffles anew for each epoch, except in a pipeline. A `data_sampler` replaces both the sharing and
        the shuffling. An `IterableDataset` is refused.
        """
        if route not in ROUTES:
            raise ValueError(f"route is {route!r}; it must be one of {', '.join(ROUTES)}")
        if isinstance(dataset, IterableDataset):
            raise ValueError("an IterableDataset has no indices to share out; give each rank its own DataLoader")
        info = self._state.describe()
        if data_sampler is None:
            shuffles = route == "train" and not self._planner.passes
            data_sampler = ReshufflingSampler(dataset, info.replicas, info.replica, shuffle=shuffles)
        return Loader(
            dataset,
            batch_size or info.micro_batch_size,
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type != "cpu",
            drop_last=self.dataloader_drop_last(),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the model and returns its result. As with any module, write `engine(...)` to call it."""
        args, kwargs = self._before_forward((args, kwargs))
        if not self.torch_autocast_enabled() and not self.flops_profiler:
            return self.module(*args, **kwargs)
        with self._around_forward(torch.is_grad_enabled()):
            return self.module(*args, **kwargs)

    def _around_forward(self, trains: bool) -> contextlib.ExitStack:
        """It returns contexts that are entered already."""
        with contextlib.ExitStack() as contexts:
            if self.torch_autocast_enabled():
                # The cache would keep a whole copy of every sharded weight until the end of the pass.
                caches = self.zero_optimization_stage() < 3
                contexts.enter_context(torch.autocast(self.device.type, self.torch_autocast_dtype(), True, caches))
            if trains and self.flops_profiler and self.flops_profiler.is_due():
                contexts.enter_context(self.flops_profiler.forward())
            return contexts.pop_all()

    @uncompiled
    def _before_forward(self, inputs: Any) -> Any:
        trains = self.module.training and torch.is_grad_enabled()
        if not self._progress or (self.optimizer and torch.is_grad_enabled()):
            self._check_alive()
        if self._state.weights_are_away:
            raise RuntimeError("offload_states has taken the model's weights away; call reload_states first")
        self._watch_handlers()
        self._check_joined()
        if trains and not self._progress:
            self._count_work(inputs)
            self._preemption.stop_if_agreed()
            self._check_members()
            if not torch._C._are_functorch_transforms_active():
                self._planner.update_for_pass(is_in_graph=False)
            if self.config["zerocast"]["broadcast_buffers"] and self._is_in_common_micro_batch():
                self._broadcast(list(self.module.buffers()))
        if self.fp16_enabled() and self.config["fp16"]["auto_cast"]:
            return tree_map_only(Tensor, lambda x: x.half() if x.is_floating_point() else x, inputs)
        return inputs

    def _is_in_common_micro_batch(self) -> bool:
        """After a recovery, the last one of a window may be missing on other ranks."""
        mean = self._state.mean_micro_batches()
        return mean.is_integer() or self._state.counts().micro_batches < int(mean)

    def _count_work(self, inputs: Any) -> None:
        self._work.count(*inputs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Adds the gradients of a scalar `loss` to those of the accumulation window.

        It divides the loss by the accumulation steps and applies fp16's loss scale, so the script does neither. It
        returns the divided loss. See docs/pytorch.md#gradients.
        """
        if loss.numel() != 1:
            raise ValueError(f"engine.backward takes a scalar, not {list(loss.shape)}; call tensor.backward(gradient)")
        self._before_backward([loss])
        steps = self._state.mean_micro_batches()
        factor = 1 if scale_wrt_gas else steps
        with self._window.backward() as seed:
            self._note_loss(loss, factor)
            (loss.float() * (seed * factor)).backward(retain_graph=retain_graph)
        return loss / steps if scale_wrt_gas else loss

    def micro_batches(self) -> Iterator[int]:
        """Yields the numbers of this rank's micro-batches in a window, among those of all ranks, counted from 0.

        A loop that chooses its data by them trains alike on any number of ranks; see docs/recovery.md#in-pytorch. On a
        rank that gets none, it ends the window itself.
        """
        self._check_members()
        info = self._state.describe()
        yield from range(info.replica, info.batch_size // info.micro_batch_size, info.replicas)
        if not info.accumulation_steps:
            self.step()

    def set_total_steps(self, steps: int) -> None:
        """Says how many steps the run has, so that `zerocast top` can show the time left.

        It is not needed under Transformers' Trainer, or if the config's scheduler has `total_num_steps`.
        """
        if steps < 1:
            raise ValueError(f"a run has at least 1 step, not {steps}")
        self._work.total_steps = steps

    def _check_trains(self) -> None:
        if not self._planner.optimizer:
            raise RuntimeError("this engine has no optimizer, so it is for evaluation only")
        if self._progress:
            raise RuntimeError(
                "another engine had the model during this forward pass, or has taken it since; run forward through "
                "this engine, which takes the model back, and finish backward before the other trains or saves"
            )
        self._check_alive()

    def _before_backward(self, losses: Iterable[Any]) -> None:
        self._check_trains()
        refuse_slices(losses, self._state)
        self._watch_handlers()
        self._preemption.stop_if_agreed()

    def _note_loss(self, loss: Tensor, factor: float) -> None:
        self._window.losses.append((self._state.world.accelerator.read_later(loss.detach()), factor))

    def scale(self, loss: Tensor) -> Tensor:
        """Applies fp16's loss scale, for `engine.scale(loss).backward()`. Without fp16 it returns the loss itself."""
        self._check_trains()
        return Scaled.apply(loss.float(), self._window, self._loss_scale()) if self._scales_loss() else loss

    def allreduce_gradients(self, bucket_size: int | None = None) -> None:
        """Starts the reduction of gradients that the script has assigned. Backward starts that of all others."""
        self._check_trains()
        self._window.catch_up()

    def coalesce_grad_reduction(self) -> contextlib.AbstractContextManager[None]:
        """As `no_sync`, which works at every stage here."""
        return self.no_sync()

    def _write_groups(self) -> None:
        for number, group in enumerate(self.optimizer.param_groups, 1):
            call.set_lr(self._state.handle, number, group.get("lr") or 0)
            if not self._planner.own_optimizer:
                betas = group.get("betas", (group.get("momentum", 0), 0))
                call.set_decays(self._state.handle, number, group["weight_decay"], *betas)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. Call it after every one.

        At the end of an accumulation window it is collective: it clips the gradients, updates the weights, steps the
        scheduler and clears the gradients. If a gradient has an Inf or NaN, all ranks skip the update.
        """
        if self._progress and not self._window.awaits_step:
            self._check_trains()
        self._check_alive()
        if self._in_no_sync:
            raise RuntimeError("step cannot be called inside no_sync")
        self._check_members()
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
        self._check_members()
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
                self._work.report()
                if self.optimizer:
                    self._write_groups()
                if self._planner.own_optimizer:
                    self._planner.own_optimizer.begin()
            self._call_step(function, results, (lr_kwargs or {}) if steps_scheduler else None)

        # This runs the optimizer's hooks around it.
        (Optimizer.profile_hook_step(update) if self.optimizer else update)(self.optimizer)

    def _call_step(self, function: Any, results: Any, lr_kwargs: dict[str, Any] | None) -> None:
        self._state.release()
        try:
            try:
                function(self._state.handle, *results, self._report, self._state.world.stream())
            finally:
                if self._planner.own_optimizer:
                    self._planner.own_optimizer.end_calls()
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
        self._count_samples()
        if self.flops_profiler:
            self.flops_profiler.end_step()
        if not self._report.skipped:
            self._show_update()
        self._window.close()
        configured = self._configured_scheduler
        if configured and self.lr_scheduler is not configured and not self._report.skipped:
            configured.step(configured.last_batch_iteration - 1)  # the caller has taken it away, and steps it
        self._read_rates()
        self.optimizer.overflow = self._report.skipped
        self._show_loss_scale()
        self.optimizer._opt_called = True  # or PyTorch's schedulers warn of a missing optimizer.step()
        is_callers = self.lr_scheduler is not None and self.lr_scheduler is not self._configured_scheduler
        if is_callers and lr_kwargs is not None and not self._report.skipped:
            self.lr_scheduler.step(**lr_kwargs)
        if self._recovers and not self._own_state.trainer:
            self._take_snapshot()

    def _count_samples(self) -> None:
        """The runtime has added a whole batch, but a window that the script ends may have any length."""
        info = self._state.describe()
        self.global_samples = info.samples
        if self._planner.passes or (self._boundary == COUNTING and self.managed_gradient_accumulation()):
            return
        if missing := info.accumulation_steps - self._state.world.rendezvous.micro_batches:
            self.global_samples -= missing * info.micro_batch_size * info.replicas
            self._state.set_counts(samples=self.global_samples)

    def _show_update(self) -> None:
        state = self._state
        state.count_change(self._window.handed)
        state.refresh(self._planner.found_changes)
        if self._planner.own_optimizer:
            self._planner.own_optimizer.finish()
        else:
            state.optimizer_state.show_updated()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the window's gradients and starts it again, if a backward pass has run since the last `step`.

        Otherwise it does nothing, so an ordinary loop does not need it. It never waits for another rank.
        """
        self.module.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context in which gradients stay on this rank, where the stage and the config allow that.

        It can save traffic, and changes no result. `step` cannot be called within it.
        """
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
        """Whether the next `step` ends an accumulation window, and so updates the weights."""
        info = self._state.describe()
        if self._boundary == COUNTING and self._state.world.rendezvous.will_restart(self._state.number):
            is_counted = self.config["managed_gradient_accumulation"]
            return not self._in_no_sync and (info.accumulation_steps == 1 or not is_counted)
        return info.window_ends

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        self._boundary = COUNTING if is_boundary is None else int(is_boundary)
        self._send_boundary()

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
