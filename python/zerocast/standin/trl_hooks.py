"""TRL gathers a stage-3 model for a generation, takes its hooks off, and registers them again afterwards. It reaches
them through `engine.optimizer.parameter_offload`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import gathering
from ..engine import Engine
from ..units import external_parameters


class ShardedModule:
    """The engine's module, with the calls that DeepSpeed would add to the module itself."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        """Those that the engine looks after; the others have no hooks."""
        return (named for named in self._module.named_parameters(*args, **kwargs) if hasattr(named[1], "ds_id"))

    def ds_external_parameters(self) -> list[tuple[int, nn.Parameter]]:
        return [(id(its), its) for its in external_parameters(self._module) if hasattr(its, "ds_id")]


class UnitHooksHandle:
    """For the hooks of all units. Without them, each operation on a sharded weight gathers it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.uses: dict[int, list[gathering.Use]] = {}
        self.taken_from: list[Any] = []

    def remove(self) -> None:
        if uses := gathering.take_uses(self.engine._state):
            self.uses, self.taken_from = uses, self.engine._hooks[:1]

    def restore(self) -> None:
        if self.taken_from == self.engine._hooks[:1]:  # a new plan has brought its own
            gathering.put_uses_back(self.uses)
        self.uses, self.taken_from = {}, []


class ParameterOffload:
    def __init__(self, engine: Engine) -> None:
        self.module, self._handle = ShardedModule(engine.module), UnitHooksHandle(engine)
        self.forward_hooks = [self._handle]
        self.backward_hooks: list[Any] = []  # backward gathers as it reads a saved weight

    def _register_deepspeed_module(self, module: Any) -> None:
        if module is not self.module and module is not self._handle.engine.module:
            raise ValueError("only the engine's own module can have its hooks registered again")
        self._handle.restore()
        self.forward_hooks = [self._handle]

    def __bool__(self) -> bool:
        """It also stands in the place of a missing optimizer, as in DeepSpeed, and must not be taken for one."""
        return False


def expose_hooks(engine: Engine) -> None:
    if engine.zero_optimization_stage() != 3:
        return
    if engine.optimizer:
        engine.optimizer.parameter_offload = ParameterOffload(engine)
    else:
        engine.optimizer = ParameterOffload(engine)
