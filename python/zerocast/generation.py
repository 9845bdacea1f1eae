"""Stage 3 during generation: each unit is gathered once and stays whole, as far as memory allows."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .batches import bytes_in
from .gathering import Use
from .placement import placement_of
from .state import Slot, State, by_unit

WEIGHTS_SHARE = 0.5  # of the free memory; the rest is left for the cache of keys and values, and for activations


class Generations(threading.local):
    def __init__(self) -> None:
        self.count = 0
        self.served: set[State] = set()  # the outermost generation decides what is whole of each


running = Generations()


def _sharded(module: nn.Module) -> dict[State, list[Slot]]:
    found: dict[State, list[Slot]] = {}
    for parameter in module.parameters():
        if isinstance(slot := getattr(placement_of(parameter), "home", None), Slot) and not slot.resident:
            found.setdefault(slot.state, []).append(slot)
    return found


def _hold(state: State, slots: list[Slot], room: int | None, stack: contextlib.ExitStack) -> None:
    """Each rank may hold other units, or generate alone. But those of a tensor or expert group must gather alike."""
    world = state.world
    if room is None:
        room = int(WEIGHTS_SHARE * world.accelerator.free_memory(world.local_size))
    for axis in (state.mesh.tensor, state.mesh.expert):
        if axis.size > 1:
            room = int(axis.all_reduce_(torch.tensor(room, device=world.device), "min"))
    stack.callback(state.release)
    for _, members in sorted(by_unit(slots).items()):
        if (size := sum(bytes_in(slot) for slot in members if not slot.placement.uses)) <= room:
            room -= size
            stack.enter_context(Use(state, members).held())


@contextlib.contextmanager
def gathered_for_generation(model: nn.Module, max_bytes: int | None = None) -> Iterator[Any]:
    """A context that keeps units whole for a generation loop, and gives back the model or engine that it got.

    `max_bytes` limits the memory that they take; see docs/rl.md.
    """
    if max_bytes is not None and max_bytes < 0:
        raise ValueError(f"max_bytes must be 0 or more, not {max_bytes}")
    with contextlib.ExitStack() as stack:
        for state, slots in _sharded(model).items():
            if state not in running.served and state.pipe_stages == 1:
                running.served.add(state)
                stack.callback(running.served.remove, state)
                _hold(state, slots, max_bytes, stack)
        running.count += 1
        try:
            yield model
        finally:
            running.count -= 1


class Generate:
    """Takes the place of a module's `generate`. A copy of the module gets the plain one."""

    def __init__(self, module: Any) -> None:
        self.module, self.own, self.__wrapped__ = module, vars(module).get("generate"), module.generate
        self.__name__, self.__doc__ = "generate", module.generate.__doc__
        vars(module)["generate"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with gathered_for_generation(self.module):
            return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (self.own,) if self.own else (type(self.module).generate, self.module)

    def remove(self) -> None:
        if vars(self.module).get("generate") is self:
            del vars(self.module)["generate"]
            vars(self.module).update({"generate": self.own} if self.own else {})


def watch_generate(root: nn.Module) -> list[Generate]:
    def has_one(module: nn.Module) -> bool:
        own = vars(module).get("generate")
        return callable(own or getattr(type(module), "generate", None)) and not isinstance(own, Generate)

    return [Generate(module) for module in root.modules() if has_one(module)]
