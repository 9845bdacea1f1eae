"""torch.compile, a unit at a time. Gathering stays outside the graphs, so that like layers share one compilation."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import gathering, generation
from .planning import Planner
from .units import has_forward

Options = dict[str, Any]


def options_of(backend: Any, compile_kwargs: Options | None, schedule: Any, compiled_autograd_enabled: bool) -> Options:
    """From the arguments of DeepSpeed's `engine.compile`, those of torch.compile."""
    if schedule is not None:
        raise ValueError("engine.compile: a schedule is for DeepCompile, which Zerocast lacks; leave it out")
    if compiled_autograd_enabled:
        raise ValueError(
            "engine.compile: compiled autograd would trace the gathers and reductions of backward; leave "
            "compiled_autograd_enabled out, since each unit's backward is compiled anyway"
        )
    options = {**(compile_kwargs or {}), "backend": backend}
    torch.compile(lambda: None, **options)  # it refuses bad options now, before anything has changed
    return options


def find_regions(planner: Planner) -> list[nn.Module]:
    """The largest modules that need one unit: each layer, and the likes of the embedding and the head."""
    root = planner.module
    layers = {root.get_submodule(planner.paths[unit]) for unit in planner.layers}
    unit_of = {id(slot.parameter): slot.unit for slot in planner.state.slots}

    def within(module: nn.Module) -> Iterator[nn.Module]:
        units = {unit_of.get(id(parameter)) for parameter in module.parameters()}
        has_layers = any(inner in layers for inner in module.modules() if inner is not module)
        is_innermost = not any(True for child in module.children() if has_forward(child) for _ in child.parameters())
        is_one = module in layers or len(units - {None}) <= 1 or is_innermost
        if units and is_one and has_forward(module) and not has_layers:
            yield module
        else:
            for child in module.children():
                yield from within(child)

    return list(dict.fromkeys(within(root)))


def compiled_forward(forward: Callable[..., Any], options: Options, likes: int) -> Callable[..., Any]:
    """PyTorch counts compilations by the code, and gives up after a few. Each of `likes` may need its own."""
    has_limit = "recompile_limit" in inspect.signature(torch.compile).parameters
    limit = {"recompile_limit": likes * torch._dynamo.config.recompile_limit} if has_limit else {}
    return torch.compile(forward, **limit | options)


class Compiled:
    """Takes the place of a module's forward, so its hooks run outside the graph and its names stay."""

    def __init__(self, module: nn.Module, options: Options, likes: int) -> None:
        self.module, self.own, self.__wrapped__ = module, vars(module).get("forward"), module.forward
        self.compiled = compiled_forward(module.forward, options, likes)
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if generation.running.count:  # each token has other shapes, and each layer its own part of the cache
            return self.__wrapped__(*args, **kwargs)
        return gathering.call_with_weights(self.module, self.compiled, args, kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module is not compiled."""
        return functools.partial, (self.own,) if self.own else (type(self.module).forward, self.module)

    def remove(self) -> None:
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            vars(self.module).update({"forward": self.own} if self.own else {})


def compile_regions(regions: list[nn.Module], options: Options | None) -> list[Compiled]:
    likes = collections.Counter(map(type, regions))
    return [Compiled(module, options or {}, likes[type(module)]) for module in regions]
