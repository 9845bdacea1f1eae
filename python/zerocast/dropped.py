"""Ends the engines that a script has dropped without destroy(), together with their models and optimizers.

Ending one is collective, so it cannot happen whenever a rank's garbage collector runs. The package's tables keep each
engine alive. At `initialize` they let go for one collection, and what no rank can reach then is ended.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any

from . import gathering
from .storages import owners
from .world import World

_unreachable: list[Entries] = []


class Entries:
    """What the tables have of one engine. The engine holds it, so that the two are collected together."""

    def __init__(self, world: World, number: int) -> None:
        members: dict[int, Any] = world.rendezvous.members
        self.state = members.pop(number)
        placements = {slot.placement for slot in self.state.slots}
        world.farewells.remove(self.state.engine._let_go)
        self.owners = {key: owners.pop(key) for key, its in list(owners.items()) if its in placements}
        self.uses = gathering.take_uses(self.state)
        self.state.entries, self.is_out = self, True

    def __del__(self) -> None:
        if self.is_out:
            _unreachable.append(self)

    def put_back(self, world: World) -> None:
        world.rendezvous.members[self.state.number] = self.state
        world.farewells.append(self.state.engine._let_go)
        owners.update(self.owners)
        gathering.put_uses_back(self.uses)
        self.state.entries, self.is_out = None, False


def _find_unreachable(world: World) -> set[int]:
    members: dict[int, Any] = world.rendezvous.members
    held = [weakref.ref(Entries(world, number)) for number in [*members] if members[number].engine is not None]
    try:
        gc.collect()
        return {entries.state.number for entries in _unreachable}
    finally:
        alive = [entries for reference in held if (entries := reference())]
        for entries in sorted(alive + _unreachable, key=lambda entries: entries.state.number):
            entries.put_back(world)
        _unreachable.clear()


def end_dropped_engines(world: World) -> None:
    """Collective."""
    members: dict[int, Any] = world.rendezvous.members
    if not members:
        return
    unreachable = _find_unreachable(world)
    is_held = dict(zip(members, world.largest([number not in unreachable for number in members]), strict=True))
    for number in (number for number in is_held if not is_held[number]):
        members[number].engine._end()
    if not all(is_held.values()):
        gc.collect()
