"""Lets a script's own signal handlers call an engine, as to save.

Python runs a handler between any two lines, ours too, and within the runtime's waits. One that comes during a call of
ours is postponed until that call is over, or until the rank waits for another that is in its handler already.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

Handler = Callable[[int, FrameType | None], object]
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
RETRY_S = 0.05
LONGEST_DELAY_S = 30  # a handler that ends a job, or prints its stack, must also run when the job hangs

_PACKAGE = os.path.dirname(__file__) + os.sep
_AROUND_THE_SCRIPT = (_PACKAGE + "launch.py", _PACKAGE + "standin")


class Postponed(threading.Thread):
    """Raises the signal again and again, so that it is not lost on a script that makes no further call."""

    def __init__(self, number: int, handler: Handler) -> None:
        super().__init__(name="zerocast-signal", daemon=True)
        self.number, self.handler, self.due = number, handler, time.monotonic() + LONGEST_DELAY_S
        self.is_over = False

    def run(self) -> None:
        while True:
            time.sleep(RETRY_S)
            if self.is_over or not isinstance(signal.getsignal(self.number), Postponing):
                return
            signal.pthread_kill(threading.main_thread().ident or 0, self.number)


_postponed: dict[int, Postponed] = {}
_running: list[int] = []
os.register_at_fork(after_in_child=_postponed.clear)


def is_running() -> bool:
    return bool(_running)


def _is_within_a_call(frame: FrameType | None) -> bool:
    while frame:
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE) and not file.startswith(_AROUND_THE_SCRIPT):
            return True
        frame = frame.f_back
    return False


def _run(number: int, handler: Handler, frame: FrameType | None) -> None:
    if waiting := _postponed.get(number):
        waiting.is_over = True
        waiting.join()
        del _postponed[number]
    _running.append(number)
    try:
        handler(number, frame)
    finally:
        _running.pop()


class Postponing:
    def __init__(self, handler: Handler, is_busy: Callable[[], bool]) -> None:
        self.handler, self.is_busy = handler, is_busy

    def __call__(self, number: int, frame: FrameType | None) -> None:
        waiting = _postponed.get(number)
        if signal.getsignal(number) is not self:  # a later handler passes the signal on
            self.handler(number, frame)
        elif waiting and waiting.is_over:
            return
        elif not (_is_within_a_call(frame) or self.is_busy()) or (waiting and time.monotonic() > waiting.due):
            _run(number, self.handler, frame)
        elif not waiting and _postponed.setdefault(number, fresh := Postponed(number, self.handler)) is fresh:
            fresh.start()


def adopt(is_busy: Callable[[], bool]) -> None:
    """Those that the script has installed by now. `is_busy` tells of calls that the stack does not show."""
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            handler = signal.getsignal(number)
            is_ours = isinstance(handler, Postponing) or getattr(handler, "only_takes_note", False)
            if callable(handler) and not is_ours and handler is not signal.default_int_handler:
                signal.signal(number, Postponing(handler, is_busy))


def run_postponed(frame: FrameType) -> bool:
    """False if there was none to run."""
    if not _postponed or _running or threading.current_thread() is not threading.main_thread():
        return False
    for number in list(_postponed):
        if waiting := _postponed.get(number):
            _run(number, waiting.handler, frame)
    return True
