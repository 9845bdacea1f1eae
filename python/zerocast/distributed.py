"""Passes the script's calls of torch.distributed through the job's one order of collectives, which order.py keeps.

Collectives also write tensors without PyTorch counting that as an edit.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from .lazy import Lazy, call_on_whole, placement_at_rest
from .mending import successor_of
from .order import Launch, Order, Transfer
from .storages import owner_of
from .world import World

# The first argument of each is what it writes. PyTorch's versions differ in which of the names they have.
COLLECTIVES = """_allgather_base _reduce_scatter_base all_gather_single all_gather_single_coalesced all_to_all_single
allgather allgather_coalesced allgather_into_tensor_coalesced allreduce allreduce_coalesced alltoall alltoall_base
barrier broadcast gather monitored_barrier reduce reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced
reduce_scatter_tensor_coalesced scatter""".split()  # noqa: SIM905
# With the keyword for the peer.
TRANSFERS = {"recv": "srcRank", "recv_anysource": None, "send": "dstRank"}

_originals: dict[tuple[Any, str], Any] = {}
_order: Order | None = None
# NCCL launches a batch at its end, and only then are its ranks known. So its calls are held back until then.
_batches: dict[Any, list[Launch]] = {}


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _run(order: Order, group: Any, launch: Launch) -> Any:
    work = order.run(group, launch)
    for owner in filter(None, map(owner_of, launch.written)):
        owner.edited = True
    if work and any(map(owner_of, launch.tensors)):  # the memory may be lent for this call alone
        work.wait()
    return work


def _receive_later(receive: Callable[[Tensor], Transfer], weight: Tensor) -> Transfer:
    """Through a copy, since a weight's memory may move before the wait, and waiting now could hang a ring."""
    view, arrived = weight.detach(), torch.empty_like(weight, requires_grad=False)

    def store() -> None:
        with torch.no_grad():
            view.copy_(arrived)

    work = receive(arrived)
    work.on_arrival = store
    return work


def _collective(name: str, original: Any, order: Order) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        group, tensors = successor_of(group), _tensors_in((args, kwargs))
        if any(isinstance(tensor, Lazy) or placement_at_rest(tensor) for tensor in tensors):
            return call_on_whole(functools.partial(collective, group), args, kwargs)
        if name in TRANSFERS and args and len(tensors) == 1 and owner_of(weight := tensors[0]):
            if name == "send":
                return collective(group, [weight.detach().clone()], *args[1:], **kwargs)
            if not weight.is_cuda and group not in _batches:
                return _receive_later(lambda copy: collective(group, [copy], *args[1:], **kwargs), weight)
        if group in _batches:  # a view keeps a gathered weight whole until the batch's end
            args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
            tensors = _tensors_in((args, kwargs))
        launch = Launch(functools.partial(original, group, *args, **kwargs), tensors)
        launch.written = _tensors_in(args[:1]) if name != "send" else []
        launch.is_transfer = name in TRANSFERS
        launch.blocks = any(not getattr(argument, "asyncOp", True) for argument in (*args, *kwargs.values()))
        if keyword := TRANSFERS.get(name):
            launch.peers = {args[1] if len(args) > 1 else kwargs[keyword]}
        if group not in _batches:
            return _run(order, group, launch)
        _batches[group].append(launch)
        return None

    return collective


def _start_of_batch(group: Any, _device: Any) -> None:
    _batches[successor_of(group)] = []


def _end_of_batch(start: Any, end: Any, order: Order) -> Callable[..., Any]:
    def end_batch(group: Any, device: Any) -> Any:
        held = _batches.pop(group := successor_of(group))

        def launch_all() -> Any:
            start(group, device)
            try:
                for launch in held:
                    launch.call()
            finally:
                work = end(group, device)
            return work

        batch = Launch(launch_all, [tensor for launch in held for tensor in launch.tensors])
        batch.written = [tensor for launch in held for tensor in launch.written]
        batch.is_transfer = all(launch.is_transfer for launch in held)
        if all(launch.peers is not None for launch in held):
            batch.peers = {peer for launch in held for peer in launch.peers or ()}
        return _run(order, group, batch)

    return end_batch


def _new_group(original: Any, order: Order) -> Callable[..., Any]:
    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        ranks = given.get("ranks") if given.get("use_local_synchronization") else None
        order.await_ranks(range(order.world.size) if ranks is None else ranks)
        return original(*args, **kwargs)

    return new_group


def _replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    _originals[owner, name] = vars(owner)[name]
    setattr(owner, name, functools.wraps(getattr(owner, name))(replacement))


def _restore(_: bool) -> None:
    global _order
    _order = None
    _batches.clear()
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


def order_collectives(world: World) -> None:
    """Collective. It lasts until the world is left."""
    global _order
    if _order:
        _order.take_this_thread()
    if _order or not torch.distributed.is_available():
        return
    _order = order = Order(world)
    for name in (*COLLECTIVES, *TRANSFERS):
        if name in vars(ProcessGroup):
            _replace(ProcessGroup, name, _collective(name, getattr(ProcessGroup, name), order))
    end_batch = _end_of_batch(ProcessGroup._start_coalescing, ProcessGroup._end_coalescing, order)
    _replace(ProcessGroup, "_start_coalescing", _start_of_batch)
    _replace(ProcessGroup, "_end_coalescing", end_batch)
    _replace(c10d, "_new_group_with_tag", _new_group(c10d._new_group_with_tag, order))
    world.farewells.append(_restore)
