"""Lets Ctrl-C end a wait in the runtime, whichever thread is in it.

Python runs signal handlers on the main thread alone. On a GPU that thread sleeps while autograd's runs backward, so
there the signal is read from Python's wake-up descriptor.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Generator

from ._library import held_exceptions

_pipe: tuple[int, ...] = ()


def listen() -> None:
    """Before a pass. Signals until now have been handled. An event loop that has the descriptor keeps it."""
    global _pipe
    if threading.current_thread() is not threading.main_thread():
        return
    _pipe = _pipe or os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    if (former := signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)) not in (-1, _pipe[1]):
        signal.set_wakeup_fd(former)
    _signals()


def _signals() -> bytes:
    with contextlib.suppress(BlockingIOError):
        return os.read(_pipe[0], 1 << 16) if _pipe else b""
    return b""


def _stop_listening() -> None:
    global _pipe
    if _pipe and (former := signal.set_wakeup_fd(-1)) != _pipe[1]:
        signal.set_wakeup_fd(former)
    _pipe = ()


def _was_pressed() -> bool:
    is_elsewhere = threading.current_thread() is not threading.main_thread()
    return (
        is_elsewhere and signal.SIGINT in _signals() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )


def _watch_for_signals() -> Generator[bool, None, None]:
    """Python runs its signal handlers as this resumes, and a generator resumes inside its `try`."""
    while True:
        try:
            yield False
            while True:
                yield _was_pressed()
        except GeneratorExit:
            return
        except BaseException as error:
            held_exceptions.append(error)
            yield True


os.register_at_fork(after_in_child=_stop_listening)
_watcher = _watch_for_signals()
next(_watcher)
interrupted = _watcher.__next__
