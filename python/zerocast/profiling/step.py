"""The profile of one step that a config's `flops_profiler` asks for."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

from .flops_profiler import FlopsProfiler


class StepProfiler(FlopsProfiler):
    """It sums the step's training passes on rank 0, and prints when the step ends."""

    def __init__(self, engine: Any) -> None:
        self.settings = engine.config["flops_profiler"]
        super().__init__(engine.module, engine, self.settings["recompute_fwd_factor"])

    def is_due(self) -> bool:
        engine = self.ds_engine
        if engine.global_rank or engine.global_steps != self.settings["profile_step"] or not engine.module.training:
            return False
        if engine.is_compiled:
            warnings.warn("flops_profiler cannot see into a compiled model; profile it uncompiled", stacklevel=2)
        return not engine.is_compiled

    def _counts_now(self) -> bool:
        return bool(self._running)

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """It also counts a pipeline's layers that are functions."""
        if not self.started:
            self.start_profile()
            self._began = time.perf_counter()
        self._push(self.model)
        try:
            yield
        finally:
            self._leave_all()

    def end_step(self) -> None:
        if not self.started:
            return
        self._accelerator.synchronize()
        self._step_seconds = time.perf_counter() - self._began
        keys = ("profile_step", "module_depth", "top_modules", "detailed", "output_file")
        try:
            self.print_model_profile(*map(self.settings.get, keys))
        except OSError as error:  # only this rank would stop, and a report is not worth the run
            warnings.warn(f"flops_profiler.output_file cannot be written: {error}", stacklevel=2)
        self.end_profile()
