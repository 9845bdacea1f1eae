"""Causal attention over packed documents, padding and sliding windows, without a mask over the whole sequence.

For PyTorch's `sdpa`, Transformers would make one, and at 100,000 tokens it takes 10 GB a sample.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

FEWEST_QUERIES = 1024  # in a piece of a sliding window; with fewer, the launches cost more than the masked work


class Piece(NamedTuple):
    queries: range
    keys: range
    is_causal: bool = False
    mask: Tensor | None = None


class _Parts(torch.autograd.Function):
    """Views of a [batch, heads, tokens, width] tensor. Plain slices would each have a gradient of its full size."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, places: list[tuple[slice, range]]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.places = whole.shape, places
        return tuple(whole[rows, :, tokens.start : tokens.stop] for rows, tokens in places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.shape)
        for (rows, tokens), grad in zip(ctx.places, grads, strict=True):
            total[rows, :, tokens.start : tokens.stop] += grad
        return total, None


def _documents(total: int, padding: Tensor | None, positions: Tensor | None) -> list[list[tuple[int, int, int]]] | None:
    """For each row, where each document starts, where its tokens end, and where the padding after them ends. None if a
    row has a hole. As in Transformers, positions mark documents only where there is no padding mask."""
    if padding is not None:
        counts, starts = padding.sum(1), padding.int().argmax(1)
        ends = total - padding.flip(1).int().argmax(1)
        rows = torch.stack([starts, counts, ends], 1).tolist()
        if any(count and start + count != end for start, count, end in rows):
            return None
        return [[(start, end, total)] if count else [] for start, count, end in rows]
    if positions is None:
        return [[(0, total, total)]]
    edges = [[0] for _ in range(len(positions))]
    for row, before in (positions.diff() != 1).nonzero().tolist():
        edges[row].append(before + 1)
    return [[(start, end, end) for start, end in zip(its, [*its[1:], total], strict=True)] for its in edges]


class Pieces:
    """Each query is in one piece, with all the keys that it sees."""

    __slots__ = ("_masks", "device", "rows", "window")

    def __init__(self, documents: list[Any], window: int | None, total: int, device: torch.device) -> None:
        self.window, self.device = window, device
        self._masks: dict[tuple[int, int, int], Tensor] = {}
        if all(its == documents[0] for its in documents):
            self.rows = [(slice(None), list(self._of_row(documents[0], total)))]
        else:
            self.rows = [(slice(row, row + 1), list(self._of_row(its, total))) for row, its in enumerate(documents)]

    @staticmethod
    def find(
        total: int, padding: Tensor | None, positions: Tensor | None, window: int | None, device: torch.device
    ) -> Pieces | None:
        documents = _documents(total, padding, positions)
        return None if documents is None else Pieces(documents, window, total, device)

    def _of_row(self, documents: list[tuple[int, int, int]], total: int) -> Iterator[Piece]:
        if first := documents[0][0] if documents else total:
            yield Piece(range(first), range(0))
        for start, end, padded_end in documents:
            if self.window is None or padded_end - start <= self.window:
                yield Piece(range(start, end), range(start, end), is_causal=True)
                if padded_end > end:
                    yield Piece(range(end, padded_end), range(start, end))
                continue
            for first in range(start, padded_end, step := max(self.window, FEWEST_QUERIES)):
                queries = range(first, min(first + step, padded_end))
                keys = range(max(start, first - self.window + 1), min(queries.stop, end))
                yield Piece(queries, keys, mask=self._band(queries, keys, self.window) if keys else None)

    def _band(self, queries: range, keys: range, window: int) -> Tensor:
        ahead = queries.start - keys.start
        if (shape := (len(queries), len(keys), ahead)) not in self._masks:
            ones = torch.ones(1, 1, len(queries), len(keys), dtype=torch.bool, device=self.device)
            self._masks[shape] = ones.tril_(ahead).triu_(ahead - window + 1)
        return self._masks[shape]

    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`attention` takes the three, a mask and `is_causal`, and gives [batch, tokens, heads, width]."""
        work = [(rows, piece) for rows, pieces in self.rows for piece in pieces if piece.keys]
        if len(work) == len(self.rows) == len(self.rows[0][1]) == 1 and len(work[0][1].keys) == key.shape[2]:
            return attention(query, key, value, work[0][1].mask, is_causal=work[0][1].is_causal)
        of_queries, of_keys = [(rows, its.queries) for rows, its in work], [(rows, its.keys) for rows, its in work]
        inputs = zip(
            _Parts.apply(query, of_queries), _Parts.apply(key, of_keys), _Parts.apply(value, of_keys), strict=True
        )

        def result(rows: slice, piece: Piece) -> Tensor:
            if piece.keys:
                return attention(*next(inputs), piece.mask, is_causal=piece.is_causal)
            return value.new_zeros(len(range(len(query))[rows]), len(piece.queries), query.shape[1], value.shape[3])

        # With the tokens first in memory, the result is sent back as it is.
        by_row = [torch.cat([result(rows, its).transpose(0, 1) for its in pieces]) for rows, pieces in self.rows]
        return (by_row[0] if len(by_row) == 1 else torch.cat(by_row, 1)).transpose(0, 1)
