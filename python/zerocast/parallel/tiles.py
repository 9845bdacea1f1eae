"""Work that treats each token alone, done on one tile of the sequence at a time, and again in backward.

All tiles are part of one graph. So a weight is gathered once for each direction, and its gradient is handed in once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpointing import _checkpoint
from ..storages import uncompiled

HALVES = (torch.bfloat16, torch.float16)


class _WideSum:
    """Adds up the tiles' gradients of one 16-bit weight in fp32. Autograd would round after each tile."""

    def __init__(self) -> None:
        self.parts = self.missing = 0
        self.total: Tensor | None = None
        self.dtype, self.backward_pass = torch.float32, -1

    def add(self, grad: Tensor | None) -> Tensor | None:
        """Gives the sum in place of the last part, and nothing for the others."""
        if self.backward_pass != (now := torch._C._current_graph_task_id()):
            self.backward_pass, self.missing, self.total = now, self.parts, None
        if grad is not None:
            self.dtype = grad.dtype
            self.total = grad.float() if self.total is None else self.total.add_(grad)
        self.missing -= 1
        if self.missing or self.total is None:
            return None
        total, self.total = self.total, None
        return total.to(self.dtype)


def _divert(sums: dict[int, _WideSum], grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(sums[index].add(grad) if index in sums else grad for index, grad in enumerate(grads))


def _sum_in_fp32(results: Sequence[Tensor], inputs: Iterable[Tensor], first_node: int) -> None:
    """Finds where the tiles' graphs reach 16-bit leaves. Nodes from before `first_node` are not theirs."""
    waiting: list[Any] = [result.grad_fn for result in results if result.grad_fn]
    seen = {*waiting, *(its.grad_fn for its in inputs)}
    sums: dict[Any, _WideSum] = {}
    for node in waiting:  # which grows meanwhile
        diverted = {}
        for index, (further, _) in enumerate(node.next_functions):
            if hasattr(further, "variable"):
                if further.variable.dtype in HALVES:
                    diverted[index] = sums.setdefault(further, _WideSum())
                    diverted[index].parts += 1
            elif further is not None and further not in seen and further._sequence_nr() >= first_node:
                seen.add(further)
                waiting.append(further)
        if diverted:
            node.register_hook(functools.partial(_divert, diverted))


@uncompiled
def on_tiles(function: Callable[..., Tensor], tiles: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """`function` of each tile's arguments. Only those are kept for backward, and every result must be used."""
    if not torch.is_grad_enabled():
        return [function(*tile) for tile in tiles]
    first_node = torch._C._autograd._get_sequence_nr()
    results = [_checkpoint(False, function, tile) for tile in tiles]
    if not isinstance(results[0], Tensor):
        raise TypeError(f"a function of a tile must give one tensor, and this one gives a {type(results[0]).__name__}")
    if len(tiles) > 2:  # the sum of two is rounded once anyway
        _sum_in_fp32(results, (tensor for tile in tiles for tensor in tile), first_node)
    return results


def _check_count(shards: int) -> None:
    if shards < 1:
        raise ValueError(f"shards is {shards}; it must be at least 1")


def _reduced(results: Tensor, reduction: str | None) -> Tensor:
    return results if reduction is None else results.mean() if reduction == "mean" else results.sum()


# DeepSpeed's calls. They take `compute_params` without needing it, since autograd finds the weights.


class TiledMLP:
    @staticmethod
    def apply(
        fn: Callable[[Any, Tensor], Tensor], module: nn.Module, x: Tensor, shards: int, compute_params: Any = None
    ) -> Tensor:
        """`fn(module, x)`, where the last dimension but one of `x` is the sequence."""
        _check_count(shards)
        return torch.cat(on_tiles(functools.partial(fn, module), [(part,) for part in x.chunk(shards, -2)]), -2)


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        module: nn.Module,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Any = None,
        output_reduction: str = "mean",
    ) -> Tensor:
        """The mean or the sum over the tiles of `fn(module, x, y)`, with `mask` as a fourth argument if there is one.
        Each has a batch and a sequence as its first dimensions, and `fn` gets them as one."""
        _check_count(shards)
        if output_reduction not in ("mean", "sum"):
            raise ValueError(f"output_reduction is {output_reduction!r}; it must be 'mean' or 'sum'")
        tensors = (x, y) if mask is None else (x, y, mask)
        if any(tensor.dim() < 2 or tensor.shape[:2] != x.shape[:2] for tensor in tensors):
            shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
            raise ValueError(
                f"x, y and mask must begin with the same batch and sequence, but their shapes are {shapes}"
            )
        tiles = list(zip(*(tensor.flatten(0, 1).chunk(shards) for tensor in tensors), strict=True))
        return _reduced(torch.stack(on_tiles(functools.partial(fn, module), tiles)), output_reduction)


def sequence_tiled_compute(
    fn: Callable[..., Tensor],
    seqlen: int,
    shards: int,
    kwargs_to_shard: dict[str, Tensor],
    kwargs_to_pass: dict[str, Any],
    grad_requiring_tensor_key: str | None = None,
    compute_params: Any = None,
    output_unshard_dimension: int = 1,
    output_reduction: str | None = "mean",
) -> Tensor:
    """`fn` on tiles of `kwargs_to_shard`, which are cut along dimension 1. The results are joined along
    `output_unshard_dimension`, or stacked if that is 0, and then reduced. Every input gets its gradient."""
    _check_count(shards)
    if output_reduction not in (None, "mean", "sum"):
        raise ValueError(f"output_reduction is {output_reduction!r}; it must be None, 'mean' or 'sum'")
    for name, tensor in kwargs_to_shard.items():
        if tensor.shape[1] != seqlen:
            raise ValueError(f"seqlen is {seqlen}, but {name} has the shape {list(tensor.shape)}")

    def call(*tile: Tensor) -> Tensor:
        return fn(**dict(zip(kwargs_to_shard, tile, strict=True)), **kwargs_to_pass)

    results = on_tiles(call, list(zip(*(its.chunk(shards, 1) for its in kwargs_to_shard.values()), strict=True)))
    joined = torch.cat(results, output_unshard_dimension) if output_unshard_dimension else torch.stack(results)
    return _reduced(joined, output_reduction)
