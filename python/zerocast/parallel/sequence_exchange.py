"""Ulysses' exchange. Outside attention a rank has all heads of its slice, and inside some heads of all tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..mesh import Axis
from ..storages import uncompiled
from .collectives import all_to_all, gather_from
from .sequence_groups import axis_of, nearest_divisors


def check_heads(heads: int, ranks: int, whose: str) -> None:
    if heads % ranks:
        raise ValueError(
            f"sequence_parallel_size {ranks} does not divide the {heads} attention heads {whose}; use "
            f"{nearest_divisors(heads, ranks)}"
        )


def lengths_of(total: int, ranks: int) -> tuple[int, ...]:
    """They differ by at most one token, so that nothing is padded."""
    return tuple(total // ranks + (index < total % ranks) for index in range(ranks))


@dataclass(frozen=True, slots=True)
class Slices:
    """How one batch's sequence is cut. Attention's tensors are [batch, tokens, heads, width] here."""

    axis: Axis
    lengths: tuple[int, ...]

    @property
    def start(self) -> int:
        return sum(self.lengths[: self.axis.index])

    @property
    def length(self) -> int:
        return self.lengths[self.axis.index]

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def cut(self, whole: Tensor, dim: int = 1) -> Tensor:
        return whole.narrow(dim, self.start, self.length)

    def join(self, mine: Tensor, dim: int = 1) -> Tensor:
        """Collective. In backward each rank takes its slice of its own gradient."""
        dim, longest = dim % mine.dim(), max(self.lengths)
        if min(self.lengths) == longest:
            return gather_from(mine, self.axis, dim)
        padded = nn.functional.pad(mine, (0, 0) * (mine.dim() - 1 - dim) + (0, longest - self.length))
        parts = gather_from(padded, self.axis, dim).split(longest, dim)
        return torch.cat([its.narrow(dim, 0, length) for its, length in zip(parts, self.lengths, strict=True)], dim)

    def join_for_parts(self, mine: Tensor) -> Tensor:
        """Collective. For ranks that each use their own part of what they compute from it, so backward sums theirs."""
        copies = mine.transpose(0, 1).expand(self.axis.size, *[-1] * mine.dim()).flatten(0, 1)
        return all_to_all(copies, self.axis, [self.length] * self.axis.size, self.lengths).transpose(0, 1).contiguous()

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """One all-to-all for the three. The results are views of what it received."""
        ranks, kind = self.axis.size, query.device.type
        check_heads(query.shape[2], ranks, "that this rank has")
        # A KV head goes to every rank that has one of its query heads.
        if (copies := ranks // math.gcd(key.shape[2], ranks)) > 1:
            key, value = (its.repeat_interleave(copies, 2) for its in (key, value))
        tensors = [query, key, value]
        if torch.is_autocast_enabled(kind):  # rotary embeddings leave fp32, which attention would cast anyway
            tensors = [its.to(torch.get_autocast_dtype(kind)) for its in tensors]
        parts = [its.unflatten(2, (ranks, -1)).transpose(0, 2).flatten(3) for its in tensors]
        received = all_to_all(torch.cat(parts, 3).flatten(0, 1), self.axis, [self.length] * ranks, self.lengths)
        return [
            part.unflatten(2, (-1, its.shape[3])).transpose(0, 1).to(its.dtype)
            for part, its in zip(received.split([part.shape[3] for part in parts], 2), tensors, strict=True)
        ]

    def to_tokens(self, context: Tensor) -> Tensor:
        """The way back. The heads and their width may also be one dimension."""
        ranks = self.axis.size
        received = all_to_all(context.transpose(0, 1), self.axis, self.lengths, [self.length] * ranks)
        return received.unflatten(0, (ranks, self.length)).transpose(0, 2).flatten(2, 3)


def _rotated(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, rest = tensor.split([cos.shape[-1], tensor.shape[-1] - cos.shape[-1]], -1)
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1)


class DistributedAttention(nn.Module):
    """DeepSpeed's, for a model that splits itself. `local_attention` gets whole sequences and a share of the heads.

    With `validate_shards` the ranks tell each other their lengths at each call, and those may then differ. `sp_stream`
    has nothing to overlap, since one collective carries all three inputs.
    """

    def __init__(
        self,
        local_attention: Any,
        sequence_process_group: Any,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if scatter_idx != 2 or gather_idx not in (0, 1):
            raise ValueError(
                f"scatter_idx is {scatter_idx} and gather_idx {gather_idx}; the heads must be dimension 2, and the "
                "sequence dimension 0 or 1"
            )
        self.local_attn, self.spg, self.validate_shards = local_attention, sequence_process_group, validate_shards
        self._axis = sequence_process_group if isinstance(sequence_process_group, Axis) else None

    @uncompiled
    def _slices(self, query: Tensor, key: Tensor) -> Slices:
        axis = self._axis = self._axis or axis_of(self.spg)
        if key.shape[1] != query.shape[1]:
            raise ValueError(f"a rank has {query.shape[1]} queries and {key.shape[1]} keys; they must be as many")
        if not self.validate_shards:
            return Slices(axis, (query.shape[1],) * axis.size)
        return Slices(axis, tuple(axis.all_gather(torch.tensor(query.shape[1], device=query.device)).tolist()))

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int,
        rotary_pos_emb: Sequence[Tensor] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """The batch and the sequence are the first two dimensions, in the order that `batch_dim_idx` gives."""
        if batch_dim_idx not in (0, 1) or query.dim() != 4:
            raise ValueError(f"batch_dim_idx is {batch_dim_idx}, and the query has {query.dim()} of 4 dimensions")
        query, key, value = (its.transpose(0, batch_dim_idx) for its in (query, key, value))
        slices = self._slices(query, key)
        query, key, value = (its.transpose(0, batch_dim_idx).contiguous() for its in slices.to_heads(query, key, value))
        if rotary_pos_emb is not None:
            cos, sin = (its.transpose(0, 1) for its in rotary_pos_emb)
            query, key = _rotated(query, cos, sin), _rotated(key, cos, sin)
        context = self.local_attn(query, key, value, *args, **kwargs)
        return slices.to_tokens(context.transpose(0, batch_dim_idx)).transpose(0, batch_dim_idx).contiguous()
