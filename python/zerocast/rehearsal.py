"""A process that is to join a running job first runs the script's start alone, with the job's sizes.

Until `engine.recover()`, its torch.distributed has a backend that moves nothing.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch import distributed
from torch._C._distributed_c10d import HashStore
from torch.distributed import distributed_c10d as c10d

BACKEND = "fake"
_originals: dict[str, Any] = {}


def is_on() -> bool:
    return bool(_originals)


def _replace(name: str, replacement: Callable[..., Any]) -> None:
    _originals[name] = getattr(c10d, name)

    @functools.wraps(_originals[name])
    def either(*args: Any, _original: Any = _originals[name], **kwargs: Any) -> Any:
        """A library may have imported it by name."""
        return (replacement if is_on() else _original)(*args, **kwargs)

    for module in (c10d, distributed):
        setattr(module, name, either)


def begin_if_new(join: Callable[[], tuple[int, int]]) -> None:
    """`join` gives this rank's number and the job's size."""
    if not os.environ.get("ZEROCAST_JOIN"):
        return
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  # which registers the backend

    def init_process_group(*_: Any, **__: Any) -> None:
        rank, size = join()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
        _originals["init_process_group"](BACKEND, store=HashStore(), rank=rank, world_size=size)

    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(_originals["new_group"]).bind(*args, **kwargs).arguments
        return _originals["new_group"](given.get("ranks"))

    _replace("init_process_group", init_process_group)
    _replace("new_group", new_group)
    _replace("broadcast_object_list", lambda *_, **__: None)


def end() -> None:
    """Processes that this one starts are no new ranks."""
    _originals.clear()
    os.environ.pop("ZEROCAST_JOIN", None)
