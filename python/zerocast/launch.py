"""Starts the ranks of a job from Python."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from typing import Any

import torch

from . import world
from .process_group import free_port, keep_to_loopback


def _run_rank(rank: int, fn: Callable[..., object], job: dict[str, str], threads: int, args: tuple[Any, ...]) -> None:
    os.environ.update(job, RANK=str(rank), LOCAL_RANK=str(rank))
    keep_to_loopback()
    world.limit_threads(threads)
    try:
        fn(rank, *args)
    except BaseException as failure:
        world.leave_at_exit(failure)
        raise
    world.leave_at_exit(None)


def spawn(fn: Callable[..., object], ranks: int, args: tuple[Any, ...] = ()) -> None:
    """Calls `fn(rank, *args)` in `ranks` new processes on this machine, waits, and raises if one fails."""
    if ranks < 1:
        raise ValueError(f"ranks is {ranks}; it must be 1 or more")
    job = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "ZEROCAST_PORT": free_port(),
        "ZEROCAST_JOB_KEY": os.environ.get("ZEROCAST_JOB_KEY") or secrets.token_hex(16),
        "ZEROCAST_LAUNCHER_PID": os.getpid(),
    }
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    environment = {name: str(value) for name, value in job.items()}
    torch.multiprocessing.spawn(_run_rank, (fn, environment, threads, args), ranks)  # type: ignore[attr-defined]
