"""A linear layer in tiles, of which stage 3 has only one whole at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .leaf_modules import set_z3_leaf_module


def _sizes(name: str, features: int, parts: int) -> list[int]:
    if not 1 <= parts <= features:
        raise ValueError(f"{name} is {parts}; it must be from 1 to {features}")
    return [features // parts + (number < features % parts) for number in range(parts)]


class TiledLinear(nn.Module):
    """`linears[row][column]` maps one part of the input to one of the output. A row's last tile has its bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        in_splits: int = 1,
        out_splits: int = 1,
        input_is_already_split: bool = False,
        combine_out_splits: bool = True,
        linear_cls: Callable[..., nn.Module] = nn.Linear,
        init_linear: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        self.in_sizes = _sizes("in_splits", in_features, in_splits)
        self.out_sizes = _sizes("out_splits", out_features, out_splits)
        self.input_is_already_split, self.combine_out_splits = input_is_already_split, combine_out_splits
        self.linears: Any = nn.ModuleList(
            nn.ModuleList(
                linear_cls(width, height, bias=bias and column == in_splits, **kwargs)
                for column, width in enumerate(self.in_sizes, 1)
            )
            for height in self.out_sizes
        )
        for tile in itertools.chain(*self.linears):
            set_z3_leaf_module(tile, True)
        if init_linear is not None:
            self.copy_params_from(init_linear)

    def forward(self, input_: Tensor | Sequence[Tensor]) -> Any:
        is_whole = isinstance(input_, Tensor) and (not self.input_is_already_split or len(self.in_sizes) == 1)
        parts = input_.split(self.in_sizes, -1) if is_whole else input_  # type: ignore[union-attr]
        rows: Any = [sum(tile(part) for tile, part in zip(row, parts, strict=True)) for row in self.linears]
        return torch.cat(rows, -1) if self.combine_out_splits else rows

    @torch.no_grad()
    def copy_params_from(self, other: Any) -> None:
        """From a plain linear layer of the same size."""
        if other.weight.shape != (self.out_features, self.in_features) or (other.bias is not None) != self.use_bias:
            raise ValueError(f"{other} differs from this TiledLinear in its size or its bias")
        for number, (row, band) in enumerate(zip(self.linears, other.weight.split(self.out_sizes), strict=True)):
            for tile, values in zip(row, band.split(self.in_sizes, 1), strict=True):
                tile.weight.copy_(values)
            if self.use_bias:
                row[-1].bias.copy_(other.bias.split(self.out_sizes)[number])
