"""Gives each of the script's own collectives a place in the job's one order.

A rank that waits in Gloo or NCCL cannot lend its shards. So it first waits in the runtime, until the others that take
part have come. NCCL also needs all ranks to launch in one order, so on a GPU the runtime's stream follows the launch.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from array import array
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Work
from torch.distributed import distributed_c10d as c10d

from ._library import Double, call
from .mending import abort_nccl
from .rendezvous import NAMES, Place
from .world import World

STALLED_S = 0.25  # after which a transfer's peer may be waiting for this rank
POLL_S, VERDICT_S = 0.02, 2


@dataclass
class Launch:
    """One call of a process group, or a batch of them."""

    call: Callable[[], Any]
    tensors: list[Tensor]
    written: list[Tensor] = field(default_factory=list)
    peers: set[int] | None = None  # by their rank in the group; None is all
    is_transfer: bool = False  # of sends and receives, which the peers may make in another order
    blocks: bool = False


class Transfer(Work):
    """Gloo's send or receive. Its peer may not have posted the other half yet, and may need this rank to get there."""

    def __init__(self, work: Any, lend: Callable[[], None], explained: Callable[[], Any]) -> None:
        super().__init__()
        self.explained = explained
        self.work, self.lend, self.has_ended = work, lend, threading.Event()
        self.waiter: threading.Thread | None = None
        self.outcome: Any = None
        self.on_arrival: Callable[[], None] | None = None

    def __getattribute__(self, name: str) -> Any:
        is_gloos = name in vars(Work) and not name.startswith("__") and name not in vars(Transfer)
        return getattr(self.work, name) if is_gloos else super().__getattribute__(name)

    def _await_gloo(self, args: Any, kwargs: Any) -> None:
        try:
            self.outcome = self.work.wait(*args, **kwargs)
        except Exception as error:
            self.outcome = error
        self.has_ended.set()

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        # Gloo's own wait can be neither polled nor repeated.
        if not self.waiter:
            self.waiter = threading.Thread(None, self._await_gloo, "zerocast-transfer", (args, kwargs), daemon=True)
            self.waiter.start()
        while not self.has_ended.wait(STALLED_S):
            self.lend()
        if isinstance(self.outcome, Exception):
            with self.explained():
                raise self.outcome
        if on_arrival := self.on_arrival:
            self.on_arrival = None
            on_arrival()
        return self.outcome


def _is_on_gloo(group: Any) -> bool:
    backend = str(c10d._world.pg_map.get(group, ["unknown"])[0])
    return backend == "gloo" or "cuda:gloo" in backend


class Order:
    def __init__(self, world: World) -> None:
        self.world = world
        self.take_this_thread()

    def take_this_thread(self) -> None:
        self.thread = threading.current_thread()

    def _may_call_runtime(self) -> bool:
        """From the thread that trains, or from autograd's, for which that waits."""
        trainer = self.thread if self.thread.is_alive() else threading.main_thread()
        is_trainer = threading.current_thread() is trainer or torch._C._current_graph_task_id() != -1
        return is_trainer and self.world.pid == os.getpid() and not self.world.rendezvous.is_closed

    def _ranks_of(self, group: Any, peers: set[int] | None) -> Collection[int]:
        """In the job. It is empty for a group of another job, such as one with an inference server."""
        in_group: dict[int, int] = c10d._world.pg_group_ranks.get(group, {})
        if in_group.get(self.world.rank) != group.rank() or max(in_group) >= self.world.size:
            return ()
        return in_group if peers is None else [r for r, its in in_group.items() if its in peers or r == self.world.rank]

    @contextlib.contextmanager
    def _with_timeout_of(self, group: Any) -> Iterator[None]:
        """The script has chosen how long its own collectives may wait."""
        options = getattr(group._get_backend(group._device_types[0]), "options", None)
        seconds = Double(value=getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds())
        call.exchange_op_timeout(self.world.handle, seconds)
        try:
            yield
        finally:
            call.exchange_op_timeout(self.world.handle, seconds)

    def _begin(self, ranks: Collection[int] | None, stream: int | None) -> None:
        listed = None if ranks is None else array("i", ranks).tobytes()
        call.name_calls(self.world.handle, NAMES[Place.DISTRIBUTED])
        try:
            call.collective_begin(self.world.handle, listed, len(ranks or ()), stream)
        finally:
            call.name_calls(self.world.handle, None)

    def await_ranks(self, ranks: Collection[int]) -> None:
        """Before a wait on the host. It ends when they have come too, or when every rank waits for something."""
        if len(ranks) > 1 and self.world.rank in ranks and self._may_call_runtime():
            self._begin(ranks, stream := self.world.accelerator.side_stream())
            call.collective_end(self.world.handle, stream)

    def _watched(self, launch: Launch) -> Any:
        self.world.watchdog.unblock = abort_nccl if self.world.recovers else None
        with self.world.watchdog.watching():
            work = launch.call()
        self.world.watchdog.watch(work.is_completed if work else self.world.accelerator.record())
        return work

    def _on_gpu(self, launch: Launch, ranks: Collection[int] | None, group: Any) -> Any:
        # What NCCL allocates belongs to the stream of the launch, and is free once any stream has waited for the work.
        # So the launch is on the stream that waits.
        with self.world.accelerator.for_collective(launch.tensors, is_beside=not launch.blocks) as stream:
            with self._with_timeout_of(group):
                self._begin(ranks, stream)
            try:
                if work := self._watched(launch):
                    with self.world.watchdog.watching():
                        work.wait()
            finally:
                call.collective_end(self.world.handle, stream)
        return work

    def run(self, group: Any, launch: Launch) -> Any:
        world = self.world
        if world.pid != os.getpid():
            return launch.call()
        ranks = self._ranks_of(group, launch.peers) if self._may_call_runtime() else ()
        involves_all = len(ranks) == world.size > 1 and not launch.is_transfer
        if involves_all:
            with self._with_timeout_of(group):
                world.rendezvous.meet(Place.DISTRIBUTED)
        is_on_device = world.device.type != "cpu" and all(tensor.is_cuda for tensor in launch.tensors)
        if is_on_device and not _is_on_gloo(group):
            # Nothing runs during a capture, and the runtime's events would spoil the graph.
            if len(ranks) < 2 or world.accelerator.is_capturing():
                return self._watched(launch)
            return self._on_gpu(launch, None if involves_all else ranks, group)

        def lend() -> None:
            if len(ranks) > 1 and self._may_call_runtime():
                with self._with_timeout_of(group):
                    self.await_ranks(ranks)

        if not involves_all:
            lend()
        may_be_lost = world.recovers and len(ranks) > 1 and not world.is_new
        with self._explained() if may_be_lost else contextlib.nullcontext():
            work = self._watched(launch)
            if may_be_lost and work and not launch.is_transfer:
                self._await_unless_lost(work)
        return Transfer(work, lend, self._explained) if work and launch.is_transfer else work

    def _await_unless_lost(self, work: Any) -> None:
        """Gloo would go on waiting for a rank that is frozen, or that has turned to the recovery."""
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_S))
            call.world_check(self.world.handle)
        work.wait()  # on the host: it has ended, and this only raises its error

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Gloo may notice the loss of a rank before the runtime does."""
        try:
            yield
        except RuntimeError:
            for _ in range(round(VERDICT_S / POLL_S) * self.world.recovers):
                call.world_check(self.world.handle)
                time.sleep(POLL_S)
            raise
