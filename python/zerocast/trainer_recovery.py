"""Lets Transformers' Trainer go on after a recovery, with no change to the script.

Its loop over an epoch is wrapped. After `engine.recover()` that loop is entered again as on a resume, which skips the
batches that are done. Its own counters and its scheduler go with each snapshot.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._library import RecoveryNeeded
from .own_state import random_state, set_random_state
from .preemption import calling_trainer
from .world import all_gather

if TYPE_CHECKING:
    from .engine import Engine

COUNTERS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
# What `_run_epoch` must take, and what is called on the Trainer besides.
ARGUMENTS = {"epoch", "num_update_steps_per_epoch", "resume_from_checkpoint", "steps_trained_in_current_epoch"}
FROM_MEMORY = "the memory of the other ranks"


def check(resolved: dict[str, Any]) -> None:
    mode = resolved["zerocast"]["recovery"]
    if mode == "off" or not (trainer := calling_trainer()) or "optimizer" not in resolved:
        return
    if mode == "shrink":
        raise ValueError("Trainer cannot share its data out anew, so zerocast.recovery must be replace, not shrink")
    if not hasattr(trainer, "_run_epoch") or ARGUMENTS - {*inspect.signature(type(trainer)._run_epoch).parameters}:
        raise ValueError("zerocast.recovery needs the Trainer of Transformers 5.27, whose loop it can enter again")
    if trainer.args.ignore_data_skip:
        raise ValueError("with ignore_data_skip, Trainer would begin its epoch anew after each recovery; turn it off")


def take_over(engine: Engine) -> None:
    if trainer := calling_trainer():
        engine._own_state.trainer = TrainerRecovery(trainer, engine)


class TrainerRecovery:
    def __init__(self, trainer: Any, engine: Engine) -> None:
        self.trainer, self.engine, self.world = trainer, engine, engine._state.world
        self.has_begun = False
        self.is_ahead = False  # the state is of a later epoch than the Trainer's loop has come to
        self.kept: dict[str, Any] | None = None  # what `state` gave for the snapshot that was last brought back
        self.restore_random: Callable[[], None] | None = None
        trainer.args.eval_on_start &= not self.world.is_new
        trainer._run_epoch = self.run_epoch
        trainer.add_callback(self._callback())

    def _callback(self) -> Any:
        recovery = self

        class Snapshots(sys.modules["transformers"].TrainerCallback):  # type: ignore[misc]
            def on_step_end(self, *_: Any, **__: Any) -> None:
                recovery.engine._take_snapshot()

            def on_epoch_end(self, *_: Any, **__: Any) -> None:
                recovery.load_random_state()

            def on_train_end(self, *_: Any, **__: Any) -> None:
                recovery.trainer.remove_callback(self)
                del recovery.trainer._run_epoch

        return Snapshots()

    def state(self) -> dict[str, Any] | None:
        """The history grows with the run, so only its length is kept."""
        trainer = self.trainer
        if not self.has_begun:
            return None
        return {
            "state": vars(trainer.state) | {"log_history": len(trainer.state.log_history)},
            "control": vars(trainer.control),
            "counters": {name: getattr(trainer, name) for name in COUNTERS},
            "scheduler": trainer.lr_scheduler.state_dict(),
            "learning_rate": trainer._get_learning_rate(),
        }

    def load_random_state(self, *_: Any) -> None:
        """Trainer calls it once it has skipped batches, which may have drawn numbers."""
        vars(self.trainer).pop("_load_rng_state", None)
        restore, self.restore_random = self.restore_random, None
        if restore:
            restore()

    def _load_from_checkpoint(self, folder: str) -> None:
        trainer = self.trainer
        stored = type(trainer.state).load_from_json(os.path.join(folder, "trainer_state.json"))
        own = ("is_local_process_zero", "is_world_process_zero")
        vars(trainer.state).update({name: its for name, its in vars(stored).items() if name not in own})
        trainer._load_optimizer_and_scheduler(folder)
        trainer._tr_loss.zero_()
        trainer._globalstep_last_logged, trainer.control.should_training_stop = stored.global_step, False
        trainer._load_rng_state(folder)
        self.engine._take_snapshot()

    def _load_from_memory(self, kept: dict[str, Any] | None, arguments: dict[str, Any]) -> None:
        """The snapshot is from before the step's logging, evaluation and save, so those come again."""
        trainer, history = self.trainer, max(all_gather(self.trainer.state.log_history), key=len)
        if not kept:
            return
        vars(trainer.state).update(kept["state"], log_history=history[: kept["state"]["log_history"]])
        vars(trainer.control).update(kept["control"])
        vars(trainer).update(kept["counters"])
        trainer.lr_scheduler.load_state_dict(kept["scheduler"])
        self._log_save_evaluate(arguments)

    def _log_save_evaluate(self, arguments: dict[str, Any]) -> None:
        self.trainer._maybe_log_save_evaluate(
            self.trainer._tr_loss,
            self.engine.get_global_grad_norm(),
            *(arguments[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")),
            learning_rate=self.kept and self.kept["learning_rate"],
        )

    def _recover(self, arguments: dict[str, Any]) -> None:
        trainer, accelerator = self.trainer, self.world.accelerator
        self.restore_random = None
        vars(trainer).pop("_load_rng_state", None)
        recovery = self.engine.recover()
        if self.world.rank != trainer.args.process_index:
            raise RuntimeError(
                f"this process was started as rank {trainer.args.process_index}, and has Trainer's data for that, but "
                f"the job has lost rank {self.world.rank}; start it with the launcher's flags of the lost node"
            )
        # Accelerate takes the end of the loader that was last begun for the end of a window.
        trainer.accelerator.gradient_state.dataloader_references = [None]
        if recovery.checkpoint:
            self._load_from_checkpoint(os.path.dirname(recovery.checkpoint))
        else:
            self._load_from_memory(self.kept, arguments)
        self.restore_random = functools.partial(set_random_state, accelerator, random_state(accelerator))

    def _go_on(self, arguments: dict[str, Any]) -> None:
        """From the step that the Trainer has, to the end of the epoch that it has asked for."""
        trainer, run = self.trainer, functools.partial(type(self.trainer)._run_epoch, self.trainer)
        per_epoch = arguments["num_update_steps_per_epoch"]
        # A step that ends an epoch belongs to that, since what follows the epoch is still to do.
        epoch = max(0, trainer.state.global_step - 1) // per_epoch
        self.is_ahead = epoch > arguments["epoch"] and not trainer.control.should_training_stop
        if trainer.control.should_training_stop:
            trainer.control = trainer.callback_handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._log_save_evaluate(arguments)
        if self.is_ahead or trainer.control.should_training_stop:
            return
        batches = (trainer.state.global_step - epoch * per_epoch) * trainer.args.gradient_accumulation_steps
        trainer._load_rng_state = self.load_random_state
        resume = {"resume_from_checkpoint": FROM_MEMORY, "steps_trained_in_current_epoch": batches}
        run(**arguments | resume | {"epoch": epoch, "epochs_trained": epoch})
        if epoch < arguments["epoch"] and not trainer.control.should_training_stop:
            run(**arguments | {"resume_from_checkpoint": None})

    def run_epoch(self, **arguments: Any) -> None:
        needs_recovery, has_recovered = self.world.is_new, self.is_ahead
        while True:
            try:
                if needs_recovery:
                    self.has_begun = has_recovered = True
                    self._recover(arguments)
                if has_recovered:
                    return self._go_on(arguments)
                if not self.has_begun:
                    self.has_begun = True
                    self.engine._take_snapshot()
                return type(self.trainer)._run_epoch(self.trainer, **arguments)
            except RecoveryNeeded:
                needs_recovery = True
