"""What layers cost in time and in activations, measured on an example."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ._library import LayerFacts
from .checkpointing import KeptBuffers
from .units import tensors_in
from .world import all_gather, current

TIMED_RUNS = 3


@dataclass
class Cost:
    """The bytes are of one sample, in fp32."""

    seconds: float = 0
    input_bytes: float = 0
    kept_bytes: float = 0

    def as_facts(self, kind: str, dtype: torch.dtype) -> LayerFacts:
        inputs, kept = (round(size * dtype.itemsize / 4) for size in (self.input_bytes, self.kept_bytes))
        return LayerFacts(type=kind.encode(), seconds=self.seconds, input_bytes=inputs, kept_bytes=kept)


def _size(tensor: Tensor, count: int) -> int:
    return count * (4 if tensor.is_floating_point() else tensor.itemsize)


@contextlib.contextmanager
def _counting(module: Any, inputs: Any, samples: int, cost: Cost) -> Iterator[None]:
    """Counts what autograd saves, and lets it save nothing."""
    own = [*module.parameters(), *module.buffers()] if isinstance(module, nn.Module) else []
    seen = {tensor.untyped_storage()._cdata: tensor for tensor in (*own, *tensors_in(inputs))}
    cost.input_bytes = sum(_size(tensor, tensor.numel()) for tensor in tensors_in(inputs)) / samples

    def count(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in seen:
            seen[storage._cdata] = tensor.detach()
            cost.kept_bytes += _size(tensor, storage.nbytes() // tensor.itemsize) / samples

    with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
        yield


def _fresh(values: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()).clone(), values)


def _time(forward: Callable[[Any], Any], inputs: Any) -> float:
    given, start = _fresh(inputs), time.perf_counter()
    outputs = [tensor for tensor in tensors_in(forward(given)) if tensor.requires_grad]
    torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])
    current().accelerator.synchronize()
    return time.perf_counter() - start


def _on_first_rank(measure: Callable[[], Any], needs_all: bool = False) -> Any:
    world = current()
    with world.accelerator.fork_rng(), torch.enable_grad():
        return all_gather(measure() if world.rank == 0 or needs_all or world.is_new else None)[0]


def measure_layers(layers: Iterable[tuple[Any, Callable[[Any], Any]]], example: Any) -> list[Cost]:
    """Collective. Each layer is a module that may be used up, and the function that runs it."""

    def measure() -> list[Cost]:
        costs, samples = [], len(next(tensors_in(example)))
        inputs = tree_map_only(Tensor, lambda x: x.to(current().device), example)
        for module, forward in layers:
            if isinstance(module, nn.Module):
                module.to(current().device)
            costs.append(Cost(min(_time(forward, inputs) for _ in range(TIMED_RUNS))))
            with _counting(module, given := _fresh(inputs), samples, costs[-1]):
                inputs = forward(given)
        return costs

    return _on_first_rank(measure)


def measure_units(root: nn.Module, paths: Iterable[str], example: Any, needs_all: bool) -> dict[str, Cost]:
    """Collective. `example` is the model's one argument, or a tuple or dict of them. `needs_all` says that the
    model may wait for other ranks, which then run it too."""

    def measure() -> dict[str, Cost]:
        costs, samples = {path: Cost() for path in paths if path}, len(next(tensors_in(example)))
        with contextlib.ExitStack() as hooks, KeptBuffers(root):
            for path, cost in costs.items():
                module, scope = root.get_submodule(path), hooks.enter_context(contextlib.ExitStack())

                def enter(module: nn.Module, args: Any, scope: Any = scope, cost: Cost = cost) -> None:
                    scope.enter_context(_counting(module, args, samples, cost))

                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(module.register_forward_hook(lambda *_, scope=scope: scope.close()))
            if isinstance(example, dict):
                root(**example)
            else:
                root(*(example if isinstance(example, tuple) else [example]))
        return costs

    return _on_first_rank(measure, needs_all)
