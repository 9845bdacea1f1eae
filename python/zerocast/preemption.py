"""zerocast.checkpoint.on_signal: after a signal to any rank, all finish the step, save, and exit.

Under zerocast.recovery the ranks that have had the signal hand their state over instead, unless all have had it.
"""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from torch.utils.data import get_worker_info
from torch.utils.data._utils import signal_handling

from ._library import ERR_INPUT, ZerocastError, call
from .handlers import Postponing
from .rendezvous import Place

if TYPE_CHECKING:
    from .engine import Engine
    from .world import World

KEY = "zerocast.checkpoint.on_signal"
EXIT_PREEMPTED = 75  # as in base/launcher.h
DELIVERY_S = 0.2  # by when a signal that is meant for all ranks has reached them
_workers: Any = signal_handling


def folder_in(resolved: dict[str, Any]) -> str:
    """The folder, if any. What would keep it from being saved to is refused now, and not when time is short."""
    settings = resolved["zerocast"]["checkpoint"]
    if not settings["on_signal"] and settings["signal"] != "SIGTERM" and resolved["zerocast"]["recovery"] == "off":
        raise ValueError(f"zerocast.checkpoint.signal needs a folder in {KEY}")
    if not settings["on_signal"] or "optimizer" not in resolved:
        return ""
    if threading.current_thread() is not threading.main_thread():
        raise ValueError(f"{KEY} needs initialize to be called in the main thread, where Python handles signals")
    folder = os.path.abspath(settings["on_signal"])
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{KEY} names {folder}, which cannot be made: {error.strerror}") from error
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{KEY} names {folder}, which cannot be written to")
    return folder


def _obey_only_the_parent() -> None:
    """In a data loader's worker. Slurm and timeout(1) signal it too, and its death would fail the last step."""

    def wait(parent: int) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    _set_up_worker()
    threading.Thread(target=wait, args=(os.getppid(),), daemon=True).start()


_set_up_worker = _workers._set_worker_signal_handlers


class Preemption:
    """One for a world. It is the handler of the signals."""

    only_takes_note = True

    def __init__(self, world: World) -> None:
        self.world = world
        self.folders: dict[int, str] = {}  # by the engine's number
        self.former: dict[int, Any] = {}
        self.received = 0
        self.is_left_to_trainer = False
        self.hands_over = False  # all ranks know that some are to leave at the next recovery
        self.must_stay = False  # this rank has tried that

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def of(world: World) -> Preemption:
        return Preemption(world)

    def watch(self, number: int, folder: str, name: str) -> None:
        self.folders[number] = folder
        self.former = dict.fromkeys([signal.SIGTERM, signal.Signals[name]]) | self.former
        self.listen()
        _workers._set_worker_signal_handlers = _obey_only_the_parent

    def listen(self) -> None:
        """A handler that the script installs, before or after initialize, runs once the checkpoint is saved."""
        if self.folders and threading.current_thread() is threading.main_thread():
            for number in self.former:
                if signal.getsignal(number) is not self:
                    self.former[number] = signal.signal(number, self)

    def forget(self, number: int) -> None:
        if (
            self.folders.pop(number, None) is not None
            and not self.folders
            and threading.current_thread() is threading.main_thread()
        ):
            while self.former:
                its, former = self.former.popitem()
                if signal.getsignal(its) is self:
                    signal.signal(its, former or signal.SIG_DFL)
            _workers._set_worker_signal_handlers = _set_up_worker
            self.is_left_to_trainer = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        former = self.former.get(number)
        if os.getpid() == self.world.pid:
            self.world.rendezvous.is_signalled, self.received = True, number
        elif callable(former):
            former(number, frame)
        elif former != signal.SIG_IGN and not get_worker_info():  # such as a pool's, which is ended by SIGTERM
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def stop_if_agreed(self) -> None:
        """Collective, once a step has agreed on it."""
        if not self.world.rendezvous.must_stop or not self.folders or self.is_left_to_trainer:
            return
        if self.world.recovers and self._agree_on_handing_over():
            return
        if not any(self.folders.values()):
            self.exit()
        if trainer := calling_trainer():
            self.is_left_to_trainer = True
            trainer.add_callback(_callback_for(trainer, self))
            return
        members: Any = self.world.rendezvous.members
        taken: list[str] = []
        for number, folder in self.folders.items():
            its = os.path.join(folder, f"engine-{taken.count(folder) + 1}") if folder in taken else folder
            taken.append(folder)
            self._save(members[number].engine, its)
        self.exit()

    def _agree_on_handing_over(self) -> bool:
        rendezvous = self.world.rendezvous
        time.sleep(DELIVERY_S)
        leaves = rendezvous.is_signalled
        some_stay, some_must_stay = self.world.largest([not leaves, self.must_stay])
        if not some_stay or some_must_stay:
            return False
        if leaves:
            call.hand_over(self.world.handle)
        self.hands_over, rendezvous.must_stop = True, False
        return True

    def _save(self, engine: Engine, folder: str) -> None:
        try:
            engine.save_checkpoint(folder)
        except ZerocastError as error:
            if error.status != ERR_INPUT:
                raise
            # Another run has that tag, and neither's work may be lost.
            engine.save_checkpoint(
                folder, f"global_step{engine.global_steps}-{self.world.largest([time.time_ns()])[0]}"
            )
        self.report(engine, folder)

    def report(self, engine: Engine, folder: str) -> None:
        engine.wait_for_checkpoint()
        self.world.rendezvous.meet(Place.SAVE)
        if self.world.rank == 0:
            print(f"zerocast: after a signal, step {engine.global_steps} is saved in {folder}", file=sys.stderr)

    def exit(self) -> NoReturn:
        self.world.rendezvous.is_signalled = self.world.rendezvous.must_stop = self.is_left_to_trainer = False
        number, self.received = self.received, 0
        former = self.former.get(number)
        former = former.handler if isinstance(former, Postponing) else former
        if callable(former) and former is not signal.default_int_handler:
            former(number, sys._getframe())
        sys.exit(EXIT_PREEMPTED)


def calling_trainer() -> Any:
    """Reading a frame's locals keeps them alive for as long as it runs, so the script's own are left alone."""
    module: Any = sys.modules.get("transformers.trainer")
    frame = sys._getframe() if module else None
    while frame and not (frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), module.Trainer)):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _callback_for(trainer: Any, preemption: Preemption) -> Any:
    """Only Transformers' Trainer can save its place in the data, its schedule and its random state."""
    engine, arguments = trainer.model_wrapped, trainer.args
    folder = preemption.folders.get(engine._state.number) or next(iter(preemption.folders.values()))
    usual = {"output_dir": arguments.output_dir, "save_only_model": arguments.save_only_model}

    class SaveAndExit(sys.modules["transformers"].TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            vars(arguments).update(output_dir=folder, save_only_model=False)
            control.should_save = True
            control.should_evaluate &= control.should_training_stop

        def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            vars(arguments).update(usual)
            trainer.remove_callback(self)
            preemption.report(engine, os.path.join(folder, f"checkpoint-{state.global_step}"))
            if not control.should_training_stop:  # or the script ends by itself, with its own last save
                preemption.exit()

    return SaveAndExit()
