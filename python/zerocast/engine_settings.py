"""What an engine tells of its config and its run."""

from __future__ import annotations

import math
from typing import Any

import torch

from ._library import (
    Figures,
    Memory,
    StepReport,
    as_plain,
    call,
)
from .mesh import process_group_of
from .planning import Planner
from .state import State
from .storage_types import BUFFER_DTYPES

GATHER_ON_SAVE = "stage3_gather_16bit_weights_on_model_save"


class EngineSettings:
    config: dict[str, Any]
    optimizer: Any
    _state: State
    _planner: Planner
    _report: StepReport

    def train_batch_size(self) -> int:
        return self._state.describe().batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._state.describe().micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._state.describe().accumulation_steps

    def _most_micro_batches(self) -> int:
        return math.ceil(self._state.mean_micro_batches())

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def managed_gradient_accumulation(self) -> bool:
        return self.config["managed_gradient_accumulation"]

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_stage(self) -> int:
        return self.config["zero_optimization"]["stage"]

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_cpu_offload(self) -> bool:
        return self.config["zero_optimization"]["offload_optimizer"]["device"] == "cpu"

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Accelerate asks this under tensor parallelism at any stage, and saves no weights if it is false."""
        is_implied = self.zero_optimization_stage() < 3 and self._state.mesh.tensor.size > 1
        return is_implied or self.config["zero_optimization"][GATHER_ON_SAVE]

    def autotp_size(self) -> int:
        """0 unless the engine has split the model over tensor ranks."""
        size = self._state.mesh.tensor.size
        return 0 if self._planner.degrees.splits_itself or size == 1 else size

    # Groups of torch.distributed. Asking for one is collective the first time.

    @property
    def data_parallel_group(self) -> Any:
        return self._state.mesh.data.process_group()

    @property
    def seq_data_parallel_group(self) -> Any:
        mesh = self._state.mesh
        return process_group_of(self._state.world, mesh.data.size * mesh.sequence.size, mesh.tensor.size)

    def get_sequence_parallel_group(self) -> Any:
        return self._state.mesh.sequence.process_group()

    seq_parallel_group = property(get_sequence_parallel_group)

    def gradient_clipping(self) -> float:
        return self.config["gradient_clipping"]

    def steps_per_print(self) -> int:
        return self.config["steps_per_print"]

    def wall_clock_breakdown(self) -> bool:
        return self.config["wall_clock_breakdown"]

    def dataloader_drop_last(self) -> bool:
        return self.config["dataloader_drop_last"]

    def scheduler_name(self) -> str | None:
        return self.config.get("scheduler", {}).get("type")

    def scheduler_params(self) -> dict[str, Any] | None:
        return self.config.get("scheduler", {}).get("params")

    def fp16_enabled(self) -> bool:
        return self._state.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._state.dtype == torch.bfloat16

    def torch_autocast_enabled(self) -> bool:
        return self.config["torch_autocast"]["enabled"]

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return BUFFER_DTYPES[self.config["torch_autocast"]["dtype"]] if self.torch_autocast_enabled() else None

    def _scales_loss(self) -> bool:
        return self.fp16_enabled() or self.torch_autocast_dtype() == torch.float16

    def _loss_scale(self) -> float:
        return self._state.counts().loss_scale

    def loss_scale(self) -> float:
        """The config's, where 0 is dynamic. `optimizer.cur_scale` has the present one."""
        return self.config["fp16"]["loss_scale"]

    def dynamic_loss_scale(self) -> bool:
        return self._scales_loss() and not self.loss_scale()

    def get_lr(self) -> list[float]:
        """The present learning rate of each parameter group."""
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        return [group.get("betas", group.get("momentum", 0.0)) for group in self._planner.groups]

    def get_global_grad_norm(self) -> float | None:
        """The norm of all gradients at the end of the last window, before clipping. It is None before the first."""
        return self._report.grad_norm if self._report.steps else None

    def was_step_applied(self) -> bool:
        return self._report.boundary and not self._report.skipped

    def memory(self) -> dict[str, int]:
        """The engine's bytes on this rank, in a dict with `parameters`, `gradients`, `optimizer` and `buffers`."""
        memory = Memory()
        call.engine_memory(self._state.handle, memory)
        return as_plain(memory)

    def figures(self) -> dict[str, Any]:
        """A dict of this rank's losses, times and counters; see docs/monitoring.md#the-figures."""
        figures = Figures()
        call.engine_figures(self._state.handle, figures)
        return as_plain(figures)
