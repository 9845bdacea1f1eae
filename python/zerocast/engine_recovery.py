"""An engine's way back from the loss of a rank. See docs/recovery.md."""

from __future__ import annotations

import ctypes
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from . import mending
from ._library import RecoveryNeeded, ZerocastError, call
from .engine_saving import EngineSaving
from .loading import ReshufflingSampler
from .mesh import Mesh
from .parallel import groups
from .world import all_gather

VERDICT_S = 2  # by when the runtime knows of a loss that has made torch.distributed fail


class Recovery(NamedTuple):
    """What `engine.recover()` returns."""

    steps: int  # the state is as this step left it
    repeated_steps: int  # that had ended since
    checkpoint: str | None  # that was loaded, because too much was lost for the memory
    client_state: dict[str, Any] | None  # of that checkpoint


class EngineRecovery(EngineSaving):
    _fallback: str | None = None  # a checkpoint of which only the runtime's part is loaded yet

    def _check_members(self) -> None:
        """Before a window. Ranks join and leave between two."""
        self._check_joined()
        if self._report.regroups or self._preemption.hands_over:
            raise RecoveryNeeded("ranks have asked to join or leave; call engine.recover()")

    def recover(self) -> Recovery:
        """Collective over the ranks that are left, and the new ones. Call it after `RecoveryNeeded`.

        It brings back the state of a recent step, and returns a tuple with `steps`, `repeated_steps`, `checkpoint` and
        `client_state`. The job's ranks may have other numbers then, and `torch.distributed` has new groups. On a rank
        that has handed its state over, it exits with status 75. See docs/recovery.md#in-pytorch.
        """
        self._check_alive()
        if not self._recovers:
            raise ValueError("zerocast.recovery is off; set it to shrink or replace")
        repeated_steps = 0
        while True:
            size = self.world_size
            outcome = self._rebuild()
            repeated_steps += outcome.repeated_steps
            try:
                self._take_place(size)
                return Recovery(outcome.steps, repeated_steps, *self._take_state(outcome))
            except RecoveryNeeded:
                continue
            except RuntimeError:
                if not self._is_loss():
                    raise

    def _is_loss(self) -> bool:
        time.sleep(VERDICT_S)
        try:
            call.world_check(self._state.world.handle)
        except ZerocastError as verdict:
            return isinstance(verdict, RecoveryNeeded)
        return False

    def _rebuild(self) -> Any:
        """The runtime's part."""
        state, rendezvous, outcome = self._state, self._state.world.rendezvous, call.Recovery()
        state.world.watchdog.stand_down()
        self._unwatch_module()
        self._window.close()
        self._window.seed, self._planner.same_batch.pending, self._work.tokens, self._work.pairs = 0, None, 0, 0
        self._planner.edited_bytes.clear()
        rendezvous.start_afresh()
        mending.retire_groups()
        state.abandon_weights()
        try:
            call.recover(state.handle, outcome)
        finally:
            if not state.handle:
                self._let_go(keep_weights=False)
        if outcome.has_left:
            self._preemption.exit()
        self._preemption.hands_over, self._preemption.must_stay = False, outcome.must_stay
        self._offloaded, self._report.regroups = {}, False
        self._fallback = os.fsdecode(outcome.checkpoint) if outcome.checkpoint else self._fallback
        return outcome

    def _take_place(self, former_size: int) -> None:
        state, world = self._state, self._state.world
        world.take_place()
        self._show_place()
        keeps_size = not world.largest([world.size != former_size])[0]
        for axis in [its() for its in world.axes] if keeps_size else ():
            if axis:
                axis.follow_rank()
        state.mesh = Mesh.of(world, self._planner.config)
        groups.use(state.mesh)
        self._show_place()
        mending.make_groups(world, keeps_size)
        state.find_weights()
        self._adopt_plan()
        self._share_out_data()

    def _share_out_data(self) -> None:
        """The loader that `initialize` has made."""
        if isinstance(sampler := getattr(self.training_dataloader, "sampler", None), ReshufflingSampler):
            sampler.share_among(self.mesh.data.size, self.mesh.data.index)

    def _take_state(self, outcome: Any) -> tuple[str | None, dict[str, Any] | None]:
        if outcome.note_bytes:
            info = self._state.describe()
            self.global_steps, self.skipped_steps, self.global_samples = info.steps, info.skipped_steps, info.samples
            self._own_state.unpack(ctypes.string_at(outcome.note, outcome.note_bytes))
            if self.optimizer:
                self._read_rates()
                self._show_loss_scale()
            self._fallback = None
            return None, None
        if not (path := next(filter(None, all_gather(self._fallback)), None)):
            raise ZerocastError("all the ranks that knew which checkpoint the job had fallen back to are lost")
        self._fallback = path
        loaded = self.load_checkpoint(Path(path).parent, Path(path).name)
        self._fallback = None
        return loaded
