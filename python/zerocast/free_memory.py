"""How much more host memory this process can take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: its folder, its files of the limit and the use, and the cache that it can give back.
CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _figure(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _room_in_cgroups() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, kind, path = line.split(":", 2)
        if kind not in CGROUPS:
            continue
        root, limit, use, cache = CGROUPS[kind]
        for group in (Path(root + str(its)) for its in (Path(path), *Path(path).parents)):
            with contextlib.suppress(OSError, ValueError):  # it is not visible, or has no limit
                used = int((group / use).read_text()) - _figure(group / "memory.stat", cache)
                yield max(0, int((group / limit).read_text()) - used)


def free_host_memory() -> int:
    free = 1024 * _figure(Path("/proc/meminfo"), "MemAvailable:")
    with contextlib.suppress(OSError):  # a kernel without cgroups
        return min([free, *_room_in_cgroups()])
    return free
