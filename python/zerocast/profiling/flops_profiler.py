"""The parameters, operations and time of each module in a forward pass."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..accelerator import find
from . import report
from .report import duration_to_string, flops_to_string, macs_to_string, number_to_string, params_to_string

__all__ = [
    "FlopsProfiler",
    "duration_to_string",
    "flops_to_string",
    "get_model_profile",
    "macs_to_string",
    "number_to_string",
    "params_to_string",
]


class FlopsProfiler:
    """It sums the forward passes between `start_profile` and `stop_profile`, without those of recomputation."""

    def __init__(self, model: nn.Module, ds_engine: Any = None, recompute_fwd_factor: float = 0.0) -> None:
        self.model, self.ds_engine, self.recompute_fwd_factor = model, ds_engine, recompute_fwd_factor
        self.started = False
        self._accelerator = find()
        self._hooks: list[Any] = []
        self._running: list[nn.Module] = []  # the innermost last
        self._ignored: Collection[type] = ()
        self._since = 0.0  # when a module was last charged
        self._step_seconds = 0.0  # known only for the config's profile
        self.reset_profile()

    def start_profile(self, ignore_list: Collection[type] | None = None) -> None:
        from .counter import Counter  # it imports much of PyTorch that most scripts never need

        self.stop_profile()
        self.reset_profile()
        self.started, self._ignored, self._counter = True, ignore_list or (), Counter()
        for module in self.model.modules():
            self._hooks.append(module.register_forward_pre_hook(self._enter))
            self._hooks.append(module.register_forward_hook(self._leave, always_call=True))

    def stop_profile(self) -> None:
        self._leave_all()
        while self._hooks:
            self._hooks.pop().remove()

    def reset_profile(self) -> None:
        # Each module's own, without those of the modules that it calls.
        self._flops: dict[nn.Module, int] = defaultdict(int)
        self._seconds: dict[nn.Module, float] = defaultdict(float)

    def end_profile(self) -> None:
        self.stop_profile()
        self.reset_profile()
        self.started = False

    def _charge_innermost(self) -> None:
        self._accelerator.synchronize()
        now = time.perf_counter()
        if self._running and not any(type(module) in self._ignored for module in self._running):
            self._flops[self._running[-1]] += self._counter.flops
            self._seconds[self._running[-1]] += now - self._since
        self._counter.flops, self._since = 0, now

    def _counts_now(self) -> bool:
        return torch._C._current_graph_task_id() < 0  # not within backward

    def _push(self, module: nn.Module) -> None:
        self._charge_innermost()
        if not self._running:
            self._counter.__enter__()
        self._running.append(module)

    def _enter(self, module: nn.Module, *_: Any) -> None:
        if self._counts_now():
            self._push(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._running and self._running[-1] is module:
            self._charge_innermost()
            self._running.pop()
            if not self._running:
                self._counter.__exit__(None, None, None)

    def _leave_all(self) -> None:
        """PyTorch calls no hook after a KeyboardInterrupt."""
        while self._running:
            self._leave(self._running[-1])

    def get_total_flops(self, as_string: bool = False) -> Any:
        flops = sum(self._flops.values())
        return number_to_string(flops) if as_string else flops

    def get_total_macs(self, as_string: bool = False) -> Any:
        macs = self.get_total_flops() // 2
        return macs_to_string(macs) if as_string else macs

    def get_total_duration(self, as_string: bool = False) -> Any:
        seconds = sum(self._seconds.values())
        return duration_to_string(seconds) if as_string else seconds

    def get_total_params(self, as_string: bool = False) -> Any:
        count = sum(parameter.numel() for parameter in self.model.parameters())
        return params_to_string(count) if as_string else count

    def _rows(self) -> list[report.Row]:
        if not self.started:
            raise RuntimeError("there is no profile; print it after start_profile, and before end_profile")
        return [
            report.Row(
                name.rpartition(".")[2],
                type(module).__name__,
                name.count(".") + bool(name),
                sum(parameter.numel() for parameter in module.parameters()),
                sum(self._flops.get(its, 0) for its in module.modules()) // 2,
                sum(self._seconds.get(its, 0) for its in module.modules()),
            )
            for name, module in self.model.named_modules()
        ]

    def _summary(self) -> Iterator[tuple[str, str]]:
        flops, seconds = self.get_total_flops(), self.get_total_duration()
        if self.ds_engine:
            yield "Ranks", str(self.ds_engine.world_size)
            mesh = self.ds_engine.mesh
            for axis in (its for its in (mesh.sequence, mesh.expert, mesh.tensor) if its.size > 1):
                yield f"{axis.name.capitalize()} ranks, of which this one's share is shown", str(axis.size)
            yield "Samples in a micro-batch", str(self.ds_engine.train_micro_batch_size_per_gpu())
        yield "Parameters", self.get_total_params(as_string=True)
        yield "Forward MACs", self.get_total_macs(as_string=True)
        yield "Forward flops", self.get_total_flops(as_string=True)
        yield "Forward time", self.get_total_duration(as_string=True)
        yield "Forward rate", report.rate(flops, seconds)
        if self._step_seconds:
            yield "Step time", duration_to_string(self._step_seconds)
            passes = 3 + self.recompute_fwd_factor  # backward costs two
            yield f"Step rate, at {passes:g} times forward's flops", report.rate(passes * flops, self._step_seconds)

    def print_model_profile(
        self,
        profile_step: int = 1,
        module_depth: int = -1,
        top_modules: int = 1,
        detailed: bool = True,
        output_file: str | None = None,
    ) -> None:
        rows = self._rows()
        lines = [f"Flops profile of this rank, at step {profile_step}", "", *report.table(self._summary())]
        lines += ["", *report.by_depth(rows, module_depth, top_modules)]
        lines += ["", *report.by_module(rows)] if detailed else []
        if output_file:
            Path(output_file).parent.mkdir(parents=True, exist_ok=True)
            Path(output_file).write_text("\n".join([*lines, ""]), encoding="utf-8")
        else:
            print(*lines, sep="\n", flush=True)

    def print_model_aggregated_profile(self, module_depth: int = -1, top_modules: int = 1) -> None:
        print(*report.by_depth(self._rows(), module_depth, top_modules), sep="\n", flush=True)


def get_model_profile(
    model: Any,
    input_shape: tuple[int, ...] | None = None,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: str | None = None,
    ignore_modules: Collection[type] | None = None,
    mode: str = "forward",
) -> tuple[Any, Any, Any]:
    """The flops, MACs and parameters of one call. As in DeepSpeed, the model is left in evaluation mode."""
    if mode not in ("forward", "generate"):
        raise ValueError(f"get_model_profile: mode is {mode!r}; it must be 'forward' or 'generate'")
    if input_shape is not None:
        like = next(model.parameters(), torch.empty(0))
        args = [torch.zeros(input_shape, dtype=like.dtype, device=like.device)]
    if not args and not kwargs:
        raise ValueError("get_model_profile needs input_shape, args or kwargs")
    model.eval()
    call, profiler = model.generate if mode == "generate" else model, FlopsProfiler(model)
    for _ in range(warm_up):
        call(*args, **kwargs or {})
    with contextlib.ExitStack() as ending:
        ending.callback(profiler.end_profile)
        profiler.start_profile(ignore_modules)
        call(*args, **kwargs or {})
        if print_profile:
            profiler.print_model_profile(warm_up, module_depth, top_modules, detailed, output_file)
        totals = profiler.get_total_flops, profiler.get_total_macs, profiler.get_total_params
        return totals[0](as_string), totals[1](as_string), totals[2](as_string)
