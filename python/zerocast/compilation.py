"""torch.compile, a unit at a time. Gathering stays outside the graphs, so that like layers share one compilation."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import gathering, generation, saved_weights
from .planning import Planner
from .units import has_forward

Options = dict[str, Any]
GRAPHS_OF_A_UNIT = 3  # for the first shapes, for any shapes, and for evaluation
CHECKPOINT = "_gradient_checkpointing_func"  # of a layer of Transformers
CACHE_WARNING = (
    "engine.compile: layers that fill a cache of keys and values are compiled one by one, which takes long; pass "
    "use_cache=False to the model, and they share one compilation"
)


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


def _keep_out_of_graphs(*functions: Any) -> None:
    """Autograd calls these between the graphs of a layer that has several. A decorator would slow eager layers."""
    frames: Any = torch._C._dynamo.eval_frame
    with_all_that_it_calls = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, with_all_that_it_calls)


def compiled_forward(forward: Callable[..., Any], options: Options, units: int) -> Callable[..., Any]:
    """PyTorch counts compilations by the code, and gives up after a few. Each of `units` may need some of its own."""
    _keep_out_of_graphs(saved_weights._pack, saved_weights.Nested.pack)
    has_limit = "recompile_limit" in inspect.signature(torch.compile).parameters
    limit: Options = (
        {"recompile_limit": torch._dynamo.config.recompile_limit + GRAPHS_OF_A_UNIT * units} if has_limit else {}
    )
    return torch.compile(forward, **limit | options)


def _is_checkpointed(module: nn.Module) -> bool:
    return getattr(module, "gradient_checkpointing", False) and module.training and torch.is_grad_enabled()


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Compiled:
    """Takes the place of a module's forward, so its hooks run outside the graph and its names stay."""

    def __init__(self, module: nn.Module, options: Options, units: int) -> None:
        self.module, self.own, self.__wrapped__ = module, vars(module).get("forward"), module.forward
        self.compiled = compiled_forward(module.forward, options, units)
        self.checkpoints = CHECKPOINT in getattr(getattr(module.forward, "__code__", None), "co_names", ())
        self.compiled_call = compiled_forward(_call, options, units)
        vars(module)["forward"] = self

    def _within_own_checkpoint(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch compiles nothing of a checkpoint that has a side effect or a graph break. So the checkpoint that
        a layer of Transformers makes in its forward stays outside, and what it runs is compiled."""
        module, checkpoint = self.module, getattr(self.module, CHECKPOINT)

        def around_graph(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            def run(*values: Any, **named: Any) -> Any:
                return gathering.call_with_weights(module, self.compiled_call, (function, *values), named)

            return checkpoint(run, *inputs, **options)

        vars(module)[CHECKPOINT] = around_graph
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            vars(module)[CHECKPOINT] = checkpoint

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if generation.running.count:  # each token has other shapes, and each layer its own part of the cache
            return self.__wrapped__(*args, **kwargs)
        if self.checkpoints and _is_checkpointed(self.module):
            return self._within_own_checkpoint(args, kwargs)
        if kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None:
            warnings.warn(CACHE_WARNING, stacklevel=1)
        return gathering.call_with_weights(self.module, self.compiled, args, kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module is not compiled."""
        return functools.partial, (self.own,) if self.own else (type(self.module).forward, self.module)

    def remove(self) -> None:
        self.compiled, self.checkpoints = self.__wrapped__, False  # for a wrapper that was put around this one since
        if vars(self.module).get("forward") is self:
            del vars(self.module)["forward"]
            vars(self.module).update({"forward": self.own} if self.own else {})


def compile_regions(regions: list[nn.Module], options: Options | None) -> list[Compiled]:
    return [Compiled(module, options or {}, len(regions)) for module in regions]


class CompiledLayers:
    """Of a pipeline, which calls its layers through a table while it has their weights whole."""

    def __init__(self, forwards: dict[int, Callable[..., Any]], options: Options) -> None:
        self.forwards, self.plain = forwards, dict(forwards)
        forwards.update({layer: compiled_forward(its, options, len(forwards)) for layer, its in self.plain.items()})

    def remove(self) -> None:
        self.forwards.update(self.plain)
