"""An engine's calls that give memory back between the phases of a job."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ._library import (
    OffloadOptions,
    ZerocastError,
    call,
)
from .engine_life import EngineLife
from .offload import KINDS, MODEL_WEIGHTS, OffloadDeviceEnum, OffloadStateTypeEnum, kinds_of
from .rendezvous import Place


class EngineOffload(EngineLife):
    def offload_states(
        self,
        include: Iterable[Any] | None = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Collective. Moves the engine's state out of the device's memory, until `reload_states`.

        `include` lists the kinds of state to move, by default all, and `device` is "cpu" or "nvme". See
        docs/offload.md#lending-memory-between-phases.
        """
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
        if kinds & KINDS[OffloadStateTypeEnum.optim_states] and (owned := self._state.optimizer_state.owned):
            owned.park()
        self._offloaded = {kind: target for kind in KINDS.values() if kind & kinds} | self._offloaded
        self._return_cached_memory()

    def reload_states(self, non_blocking: bool = False) -> None:
        """Collective. Brings back all that `offload_states` has moved."""
        self._check_alive()
        self._state.world.rendezvous.meet(Place.OFFLOAD)
        self._return_cached_memory()
        call.reload_states(self._state.handle, non_blocking)
        self._offloaded = {}
        if self._state.weights_are_away:
            self._state.show_weights()

    def empty_partition_cache(self) -> None:
        """Frees the memory in which stage 3 gathers weights, until a weight is next used."""
        if not self._progress:
            self._state.release()
            call.empty_partition_cache(self._state.handle)
        self._return_cached_memory()

    def _return_cached_memory(self) -> None:
        """PyTorch's allocator and the runtime's each hold on to what the other could use."""
        self._state.world.accelerator.empty_cache()


def get_state_devices(model: EngineOffload, state: Any) -> set[torch.device]:
    """Where this kind of an engine's state is now. What is on disk is on no device."""
    kind, zero = OffloadStateTypeEnum(state), model.config["zero_optimization"]
    offload = zero["offload_param" if kind == OffloadStateTypeEnum.lp_params else "offload_optimizer"]
    tier = "none" if kind == OffloadStateTypeEnum.contiguous_grad_buffer else offload["device"]
    if kind == OffloadStateTypeEnum.lp_params and zero["stage"] < 3:
        tier = "none"
    away = model._offloaded.get(KINDS[kind])
    if "nvme" in (tier, away):
        return set()
    if away or tier == "cpu":
        return {torch.device("cpu")} | ({model.device} if not away and offload.get("ratio", 1) < 1 else set())
    return {model.device}
