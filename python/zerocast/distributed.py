"""Gives the script's own collectives a place in the job's one order.

A rank that waits in torch.distributed could not lend its shards to one that gathers alone, so it first waits in the
runtime, until all ranks have come. Collectives also write tensors without PyTorch counting that as an edit.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from ._library import Double, call
from .lazy import Lazy, call_on_whole, placement_at_rest
from .rendezvous import Place
from .storages import owner_of
from .world import World

# The first argument of each is what it writes. PyTorch's versions differ in which of the names they have.
COLLECTIVES = """_allgather_base _reduce_scatter_base all_gather_single all_to_all_single allgather allgather_coalesced
allreduce allreduce_coalesced alltoall alltoall_base barrier broadcast gather monitored_barrier reduce reduce_scatter
reduce_scatter_single scatter""".split()  # noqa: SIM905
BETWEEN_TWO = ["recv", "recv_anysource", "send"]
POLL_S = 2e-5
_originals: dict[str, Any] = {}


@contextlib.contextmanager
def _with_timeout_of(group: Any, world: World) -> Iterator[None]:
    """The script has chosen how long its own collectives may wait."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    seconds = Double(value=getattr(options, "_timeout", torch.distributed.default_pg_timeout).total_seconds())
    call.exchange_op_timeout(world.handle, seconds)
    try:
        yield
    finally:
        call.exchange_op_timeout(world.handle, seconds)


def _is_the_scripts_thread() -> bool:
    """The main one, or autograd's, for which that waits."""
    return threading.current_thread() is threading.main_thread() or torch._C._current_graph_task_id() != -1


def _end_before_ours(world: World, has_ended: Callable[[], bool]) -> None:
    """On a GPU a collective is only launched. NCCL can hang unless the runtime's next one comes after its end."""
    while not has_ended():
        call.world_check(world.handle)
        time.sleep(POLL_S)


def _wrap(name: str, world: World) -> Callable[..., Any]:
    original, _originals[name] = getattr(ProcessGroup, name), vars(ProcessGroup)[name]

    @functools.wraps(original)
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(isinstance(tensor, Lazy) or placement_at_rest(tensor) for tensor in tensors):
            return call_on_whole(functools.partial(collective, group), args, kwargs)
        blocks = not any(getattr(argument, "asyncOp", False) for argument in (*args, *kwargs.values()))
        if world.pid != os.getpid():
            return original(group, *args, **kwargs)
        involves_all = name in COLLECTIVES and group.size() == world.size > 1
        meets = involves_all and blocks and _is_the_scripts_thread() and not world.rendezvous.is_closed
        if meets:
            with _with_timeout_of(group, world):
                world.rendezvous.meet(Place.DISTRIBUTED)
        is_on_gpu = any(tensor.is_cuda for tensor in tensors)
        with world.watchdog.watching():
            work = original(group, *args, **kwargs)
            written = tree_leaves(args[:1]) if name != "send" else []
            for owner in (owner_of(tensor) for tensor in written if isinstance(tensor, Tensor)):
                if owner:
                    owner.edited = True
            if work and any(map(owner_of, tensors)):  # the memory may be lent for this call alone
                work.wait()
        world.watchdog.watch(has_ended := work.is_completed if work else world.accelerator.record())
        if meets and is_on_gpu:
            _end_before_ours(world, has_ended)
        return work

    return collective


def order_collectives(world: World) -> None:
    """Collective. It lasts until the world is left."""
    if _originals or not torch.distributed.is_available():
        return
    for name in (*COLLECTIVES, *BETWEEN_TWO):
        if name in vars(ProcessGroup):
            setattr(ProcessGroup, name, _wrap(name, world))

    def restore(_: bool) -> None:
        while _originals:
            setattr(ProcessGroup, *_originals.popitem())

    world.farewells.append(restore)
