"""Ends a rank that sits in one of PyTorch's collectives when the job has failed.

No exception can reach it there, and NCCL or Gloo would wait for a lost peer for many minutes.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from ._library import Handle, call
from .call_names import in_users_terms

POLL_S = 0.25
GRACE_S = 3  # for the collective to end or fail by itself


class Watchdog(threading.Thread):
    def __init__(self, world: Handle, rank: int, set_device: Callable[[], None]) -> None:
        super().__init__(name="zerocast-watchdog", daemon=True)
        self.world, self.rank, self.verdict, self.set_device = world, rank, "", set_device
        self.lock, self.has_left = threading.Lock(), threading.Event()
        self.unfinished: list[Callable[[], bool]] = []
        self.unblock: Callable[[], None] | None = None  # for a job that recovers

    def watch(self, has_ended: Callable[[], bool]) -> None:
        """A collective that has been launched."""
        with self.lock:
            self.unfinished.append(has_ended)
            if self.ident is None:
                self.start()
        self._look()  # to let go of those that have ended, with their tensors

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a launch, which may itself wait for the peers."""
        self.watch((returned := threading.Event()).is_set)
        try:
            yield
        finally:
            returned.set()

    def _look(self) -> None:
        with self.lock:
            self.unfinished = [has_ended for has_ended in self.unfinished if not has_ended()]
            if not self.verdict and not self.has_left.is_set() and (failure := call.world_failure(self.world)):
                self.verdict = in_users_terms(failure)

    def leave(self) -> None:
        """Before the world is freed. After a failure it stays, since freeing waits for the GPU too."""
        self._look()
        with self.lock:
            self.has_left.set()
        if self.is_alive() and not self.verdict:
            self.join()

    def stand_down(self) -> None:
        """Before a recovery, after which the old collectives concern nobody."""
        with self.lock:
            self.unfinished = []
            self.has_left.set()

    def run(self) -> None:
        self.set_device()  # or asking about an event would start a context on the first GPU
        while not self.verdict and not self.has_left.wait(POLL_S):
            self._look()
        if self.verdict and self.unblock and self.unfinished:
            self.unblock()
        place, since = None, time.monotonic()
        while self.verdict and (self.unfinished or not self.has_left.is_set()):
            # A script that has caught the failure, and is busy with something else, is left alone.
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            if (now := frame and (id(frame), frame.f_lasti)) != place or not self.unfinished:
                place, since = now, time.monotonic()
            elif time.monotonic() - since > GRACE_S:
                self._end_process()
            del frame
            time.sleep(POLL_S)
            self._look()

    def _end_process(self) -> None:
        sentence = f"zerocast: rank {self.rank} is in a collective of torch.distributed, and ends: {self.verdict}\n"
        with contextlib.suppress(OSError, ValueError):
            os.write(2, sentence.encode())
            sys.stdout.flush()
        os._exit(1)
