"""Gives torch.distributed new groups after a recovery. Calls on one that the script has kept go to its successor."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from typing import Any, NamedTuple

from torch import distributed
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import process_group, rehearsal
from .world import World, all_gather


class Former(NamedTuple):
    ranks: tuple[int, ...] | None  # None for the default group
    backend: str
    timeout: Any


_formers: dict[Any, Former] = {}
_successors: dict[Any, Any] = {}


def successor_of(group: Any) -> Any:
    if group not in _formers:
        return group
    if group not in _successors:
        raise RuntimeError("a recovery has changed the job's ranks since this process group was made; make it anew")
    return _successors[group]


@functools.cache
def _forward_questions() -> None:
    def forwarding(original: Any) -> Any:
        return lambda group: original(successor_of(group))

    for name in ("rank", "size"):
        setattr(ProcessGroup, name, forwarding(getattr(ProcessGroup, name)))


def abort_nccl() -> None:
    """Its kernels would wait for a lost rank for ever, and all later work on the GPU behind them."""
    for group, (backend, _) in list(c10d._world.pg_map.items()):
        if "nccl" in backend and group not in _formers:
            group.abort()


def _timeout_of(group: Any) -> Any:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None) or distributed.default_pg_timeout


def retire_groups() -> None:
    if not distributed.is_initialized():
        return
    _forward_questions()
    abort_nccl()
    for group in [its for its in c10d._world.pg_map if its not in _formers]:
        ranks = None if group is distributed.group.WORLD else tuple(c10d._world.pg_group_ranks[group])
        former = Former(ranks, str(distributed.get_backend(group)), _timeout_of(group))
        # Gloo's destructor would wait for a collective that can never end, even as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        _formers[group] = former
    _successors.clear()
    with contextlib.suppress(RuntimeError):
        distributed.destroy_process_group()


def _adopt(group: Any, successor: Any) -> None:
    _successors[group] = successor
    for table in (c10d._world.pg_map, c10d._world.pg_group_ranks, c10d._world.pg_backend_config):
        table[group] = table[successor]  # type: ignore[assignment]


def make_groups(world: World, keeps_size: bool) -> None:
    """Collective. Groups of some ranks are made again only if the job has kept its size."""
    rehearsal.end()
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_WORLD_SIZE=str(world.local_size))
    for group, former in list(_formers.items()):
        if former.ranks is not None and not keeps_size:
            _formers[group] = former._replace(ranks=())
    known = [its for its in _formers.values() if its.backend != rehearsal.BACKEND and its.ranks != ()]
    wanted = {its[:2]: its for formers in all_gather(known) for its in formers}
    if not (default := next((its for its in wanted.values() if its.ranks is None), None)):
        return
    host = process_group.LOOPBACK if world.local_size == world.size else world.address
    process_group.start_again(default.backend, world.rank, world.size, host, world.from_rank_0)
    made = {(None, default.backend): distributed.group.WORLD}
    for key, its in wanted.items():
        if key not in made:
            made[key] = distributed.new_group(its.ranks, process_group.MEETING_AGAIN, its.backend)
        if world.rank in (its.ranks or [world.rank]):
            c10d._set_pg_timeout(its.timeout, made[key])
    for group, former in _formers.items():
        fitting = [
            its for key, its in made.items() if key[0] == former.ranks and former.backend in (key[1], rehearsal.BACKEND)
        ]
        if fitting and world.rank in (former.ranks or [world.rank]):
            _adopt(group, fitting[0])
