"""Finds what an optimizer remembers, in its `state`, its groups, its attributes and the optimizers that it wraps.

Whatever stands under a parameter as its key, in any dict, is that parameter's *entry*. All else is *shared*.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .skeletons import package_of, packages_of

Path = tuple[Any, ...]
Entry = dict[tuple[Path, bool], Any]  # by the path of each table, and whether its keys are the parameters' ids
Changes = dict[Path, Any]
DELETED = "zerocast: deleted"
SEQUENCES = (list, tuple, set, collections.deque)
MOST_SHARED_ELEMENTS = 1 << 16  # in a tensor that a step may change


def _copy(value: Any) -> Any:
    """Of the containers alone."""
    if isinstance(value, dict | set | collections.deque | list):
        copy = value.copy()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list):
                copy[key] = _copy(item)  # type: ignore[index]
        return copy
    return value


def _items(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, SEQUENCES) else ()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in _items(value):
        yield from tensors_in(item)


def _is_unchanged(value: Any, copy: Any) -> bool:
    if value is copy or type(value) is not type(copy):
        return value is copy
    if isinstance(value, dict) and value.keys() != copy.keys():
        return False
    if isinstance(value, dict | list | tuple | collections.deque):
        return len(value) == len(copy) and all(map(_is_unchanged, _items(value), _items(copy)))
    return isinstance(value, int | float | str | set) and value == copy


class Watched:
    """A shared tensor, as it was."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, tensor._version
        self.copy = tensor.clone() if tensor.numel() <= MOST_SHARED_ELEMENTS else None

    def is_edited(self) -> bool:
        if self.tensor._version != self.version:
            return True
        # An edit through `data` is not counted, and on a GPU looking for one would wait for the kernels.
        is_cheap = self.copy is not None and self.tensor.is_cpu
        return is_cheap and not bool(torch.isclose(self.tensor, self.copy, 0, 0, equal_nan=True).all())  # type: ignore[arg-type]

    def rewind(self, path: Path) -> None:
        if self.copy is None:
            raise ValueError(f"it keeps a large state in {describe(path)}, which belongs to no one parameter")
        self.version = self.tensor.copy_(self.copy)._version


def describe(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


class Memory:
    """The dicts of an optimizer, as they are now."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.packages = optimizer, packages_of(optimizer)
        self.parameters: dict[int, Tensor] = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        self.dicts: dict[Path, dict[Any, Any]] = {}
        self.inner: set[int] = {id(optimizer)}  # all that is looked into
        self.dicts[()] = vars(optimizer)
        self._explore(("param_groups",), optimizer.param_groups)  # first, so that a wrapper's groups get this path
        for name, value in vars(optimizer).items():
            self._explore((name,), value)

    def _is_part(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, Optimizer):
            self.packages |= packages_of(value)
            return True
        is_global = getattr(kind, "_instance", None) is value  # as bitsandbytes' managers are
        is_own = package_of(kind) in self.packages and hasattr(value, "__dict__")
        return is_own and not is_global and not isinstance(value, Tensor | nn.Module | enum.Enum)

    def _explore(self, path: Path, value: Any) -> None:
        if id(value) in self.inner or (isinstance(path[-1], str) and path[-1].endswith("_hooks")):
            return
        if isinstance(value, list | tuple) and value and (isinstance(value[0], dict) or self._is_part(value[0])):
            self.inner.add(id(value))
            for index, item in enumerate(value):
                self._explore((*path, index), item)
        elif isinstance(value, dict) or (value is not None and self._is_part(value)):
            self.inner.add(id(value))
            self.dicts[path] = value if isinstance(value, dict) else vars(value)
            for key, item in self.shared_items(self.dicts[path]):
                self._explore((*path, key), item)

    def shared_items(self, table: dict[Any, Any]) -> list[tuple[Any, Any]]:
        return [(key, item) for key, item in table.items() if not self.is_parameter(key)]

    def is_parameter(self, key: Any) -> bool:
        """A tensor that has left the groups may still have state."""
        return isinstance(key, Tensor) or (type(key) is int and key in self.parameters)

    def entries(self) -> dict[int, Entry]:
        """By the parameters' ids. An empty dict counts as none."""
        found: dict[int, Entry] = {}
        for path, table in self.dicts.items():
            for key, value in table.items():
                if self.is_parameter(key) and not (isinstance(value, dict) and not value):
                    by_id = type(key) is int
                    found.setdefault(key if by_id else id(key), {})[path, by_id] = value
        return found

    def dict_at(self, path: Path) -> dict[Any, Any]:
        """A table that the optimizer has made on another rank is made here too."""
        if path in self.dicts:
            return self.dicts[path]
        return self.dict_at(path[:-1]).setdefault(path[-1], {})

    def put(self, parameter: Tensor, entry: Entry) -> None:
        for (path, by_id), value in entry.items():
            self.dict_at(path)[id(parameter) if by_id else parameter] = value

    def take_from(self, table: dict[Any, Any], path: Path, parameter: Tensor, entry: Entry) -> None:
        # A tensor's hash is its id, so looking for the wrong one of the two would compare them.
        last = next(reversed(table), None)
        by_id = type(last) is int and last in self.parameters
        value = table.pop(id(parameter) if by_id else parameter, {})
        if not isinstance(value, dict) or value:
            entry[path, by_id] = value

    def take(self, parameter: Tensor) -> Entry:
        entry: Entry = {}
        for path, table in self.dicts.items():
            self.take_from(table, path, parameter, entry)
        return entry

    def apply(self, changes: Changes) -> None:
        for path, value in changes.items():
            table = self.dict_at(path[:-1])
            former = table.get(path[-1])
            if isinstance(value, str) and value == DELETED:
                table.pop(path[-1], None)
            elif isinstance(former, Tensor) and isinstance(value, Tensor) and _is_alike(former, value):
                former.detach().copy_(value)  # a scheduler or a graph may hold it
            else:
                table[path[-1]] = value


def _is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


class Snapshot:
    """What is shared, so that each of several calls can start from the same."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.saved: dict[Path, dict[Any, tuple[Any, Any, list[Watched]]]] = {}
        for path, table in memory.dicts.items():
            self.saved[path] = {key: self._save(item) for key, item in memory.shared_items(table)}

    def _save(self, item: Any) -> tuple[Any, Any, list[Watched]]:
        first = item[0] if isinstance(item, list | tuple) and item else None
        # A list of the parameters or their names is long, and a step leaves it alone.
        if id(item) in self.memory.inner or id(first) in self.memory.parameters or isinstance(first, str):
            return item, item, []
        tensors = (its for its in tensors_in(item) if id(its) not in self.memory.parameters)
        return item, _copy(item), [Watched(tensor) for tensor in tensors]

    def rewind(self, present: Tensor | None = None, entry: Entry | None = None) -> Changes:
        """Returns what had changed. Of tables that are new, the part of `present` goes to `entry`."""
        changes: Changes = {}
        for path, saved in self.saved.items():
            table = self.memory.dicts[path]
            for key, value in self.memory.shared_items(table):
                item, copy, watched = saved.get(key, (DELETED, DELETED, []))
                edited = [its for its in watched if its.is_edited()]
                if not edited and _is_unchanged(value, copy):
                    continue
                if isinstance(value, dict) and any(map(self.memory.is_parameter, value)):
                    if present is not None and entry is not None:
                        self.memory.take_from(value, (*path, key), present, entry)
                else:
                    changes[(*path, key)] = _cloned(value) if edited or value is item else value
                for its in edited:
                    its.rewind((*path, key))
                if key in saved:
                    table[key] = item if copy is item else _copy(copy)
                else:
                    del table[key]
            for key in saved.keys() - table.keys():
                changes[(*path, key)], table[key] = DELETED, saved[key][0]
        return changes


def _cloned(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    return type(value)(map(_cloned, value)) if type(value) in (list, tuple) else _copy(value)
