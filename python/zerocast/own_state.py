"""What a rank has besides the runtime's shards. It goes with each snapshot for recovery, as its note."""

from __future__ import annotations

import io
import pickle
import random
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import stored_optimizer
from ._library import bytes_of
from .planning import Registrations
from .rng_tracker import get_cuda_rng_tracker

if TYPE_CHECKING:
    from .engine_saving import EngineSaving


def _tensor_of(data: bytearray, dtype: torch.dtype, shape: torch.Size, is_on_gpu: bool) -> Tensor:
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(shape).to("cuda" if is_on_gpu else "cpu", copy=True)


class Pickler(pickle.Pickler):
    """PyTorch's own way with a tensor takes ten times as long, and names the writer's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        on_host = value.detach().cpu().contiguous()
        return _tensor_of, (bytearray(bytes_of(on_host)), value.dtype, value.shape, value.is_cuda)


def random_state(accelerator: Any) -> dict[str, Any]:
    numpy = sys.modules.get("numpy")
    return {
        "torch": accelerator.random_state(),
        "tracked": get_cuda_rng_tracker().get_states(),
        "python": random.getstate(),
        "numpy": numpy and numpy.random.get_state(),
    }


def set_random_state(accelerator: Any, state: dict[str, Any]) -> None:
    accelerator.set_random_state(state["torch"])
    get_cuda_rng_tracker().set_states(state["tracked"])
    random.setstate(state["python"])
    if state["numpy"]:
        sys.modules["numpy"].random.set_state(state["numpy"])


class OwnState:
    def __init__(self, engine: EngineSaving) -> None:
        self.engine, self.registrations = engine, -1
        self.trainer: Any = None  # what keeps the state of Transformers' Trainer, and then takes the snapshots

    def _find_holders(self) -> None:
        if self.registrations == Registrations.count:
            return
        self.registrations, modules = Registrations.count, dict(self.engine.module.named_modules())
        self.buffers = [
            (path, module, name)
            for path, module in modules.items()
            for name in module._buffers.keys() - module._non_persistent_buffers_set
        ]
        self.extras = {
            path: its for path, its in modules.items() if type(its).get_extra_state is not nn.Module.get_extra_state
        }

    def _scheduler_state(self) -> Any:
        engine = self.engine
        is_scheduled = any("initial_lr" in group for group in engine._planner.groups)
        if is_scheduled and not engine._had_scheduler and engine.lr_scheduler is None and not self.trainer:
            raise ValueError(
                "the optimizer has a scheduler that a recovery could not bring back; pass it to initialize as "
                "lr_scheduler, and the engine steps it"
            )
        return engine.lr_scheduler.state_dict() if engine._has_own_scheduler() else None

    def pack(self) -> bytes:
        engine = self.engine
        self._find_holders()
        state = stored_optimizer.describe(engine._planner) | {
            "buffers": {(path, name): module._buffers.get(name) for path, module, name in self.buffers},
            "extras": {path: module.get_extra_state() for path, module in self.extras.items()},
            "lr_scheduler": self._scheduler_state(),
            "micro_steps": engine.micro_steps,
            "report": engine._report.as_dict() | {"regroups": False},
            "random": random_state(engine._state.world.accelerator),
            "recovery_state": engine.recovery_state,
            "trainer": self.trainer and self.trainer.state(),
        }
        Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(state)
        return stream.getvalue()

    def unpack(self, note: bytes) -> None:
        engine, state = self.engine, pickle.loads(note)
        for (path, name), values in state["buffers"].items():
            buffers = engine.module.get_submodule(path)._buffers
            if (mine := buffers.get(name)) is not None and values is not None and mine.shape == values.shape:
                mine.data.copy_(values)
            else:
                buffers[name] = values
        for path, extra in state["extras"].items():
            engine.module.get_submodule(path).set_extra_state(extra)
        if engine.optimizer:
            stored_optimizer.restore(engine._planner, state, with_rates=True)
        if state["lr_scheduler"]:
            engine.lr_scheduler.load_state_dict(state["lr_scheduler"])
        engine.micro_steps, engine._report = state["micro_steps"], type(engine._report)(**state["report"])
        engine.recovery_state.clear()
        engine.recovery_state.update(state["recovery_state"])
        set_random_state(engine._state.world.accelerator, state["random"])
        if self.trainer:
            self.trainer.kept = state["trainer"]
