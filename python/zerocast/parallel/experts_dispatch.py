"""Sends each token to the ranks that hold its experts, and adds up what comes back.

A *pair* is a token and one of the experts that it has chosen. Rows only ever move by permutations, and sums have a
fixed order, so no result depends on timing. Every rank makes the same collectives, also with nothing to send.
"""

from __future__ import annotations

import copy
import inspect
import zlib
from array import array
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._library import call
from ..checkpointing import is_recomputing
from ..mesh import Mesh
from ..placement import placement_of
from ..storages import uncompiled
from .collectives import all_to_all, gather_from, scatter_to
from .experts_options import Options
from .experts_products import Groups, as_autocast_would, has_common_form, run_common_form, run_own_forward

MOST_WEIGHTED = 1 << 26  # elements at a time; routers' weights are often float32, and so is their product with rows
_paths: dict[int, str] = {}  # by the number that tells the ranks of a group which layer of which model each is at


class _Permuted(torch.autograd.Function):
    """`rows`, each repeated, in another order. Indexing alone would go backward by atomic additions."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor, repeats: int) -> Tensor:
        context.save_for_backward(inverse)
        context.repeats = repeats
        return rows.index_select(0, order if repeats == 1 else order // repeats)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = gradient.index_select(0, context.saved_tensors[0])
        if context.repeats > 1:
            gradient = gradient.unflatten(0, (len(gradient) // context.repeats, context.repeats)).sum(1)
        return gradient, None, None, None


def _sort(experts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted numbers, where each came from, and where each went."""
    in_order, order = experts.sort(stable=True)
    return in_order, order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _padded(rows: Tensor, count: int, value: int = 0) -> Tensor:
    return rows if len(rows) == count else functional.pad(rows, (0, 0, 0, count - len(rows)), value=value)


def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    """From (tokens, choices, width) and (tokens, choices)."""
    if rows.numel() <= MOST_WEIGHTED or len(rows) == 1:
        return (rows * weights[..., None]).sum(1)
    tokens = max(1, MOST_WEIGHTED // rows[0].numel())
    return torch.cat([weighted_sum(*part) for part in zip(rows.split(tokens), weights.split(tokens), strict=True)])


class Dispatch:
    """Takes the place of the forward of a module that holds this rank's share of a layer's `count` experts."""

    mesh: Mesh
    options: Options
    has_adapters: bool

    def __init__(self, module: nn.Module, path: str, count: int, model_number: int) -> None:
        self.module, self.path, self.count = module, path, count
        self.own: Any = None  # a forward that the module had besides that of its class
        self._take_number(model_number)
        vars(module)["_zerocast_dispatch"] = self

    def _take_number(self, seed: int) -> None:
        self.number = zlib.crc32(self.path.encode(), seed)
        _paths[self.number] = self.path

    def serve(self, mesh: Mesh, options: Options, has_adapters: bool) -> None:
        """For each engine. Since the last one, a library of kernels may have replaced the module's forward."""
        self.mesh, self.options, self.has_adapters = mesh, options, has_adapters
        present = vars(self.module).get("forward")
        if present is None or inspect.unwrap(present) is not self:
            self.own, vars(self.module)["forward"] = present, self

    def __deepcopy__(self, memo: dict[int, Any]) -> Dispatch:
        """A copy of the model has copies of this rank's experts, and sends tokens through the same groups."""
        memo[id(self)] = twin = copy.copy(self)
        twin.module, twin.own = copy.deepcopy(self.module, memo), copy.deepcopy(self.own, memo)
        twin._take_number(self.number)
        return twin

    @uncompiled
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._check(hidden_states, top_k_index, top_k_weights)
        tokens, chosen, weights = (its.flatten(0, -2) for its in (hidden_states, top_k_index.long(), top_k_weights))
        if (tensor := self.mesh.tensor).size == 1:
            result = self._exchange(tokens, chosen, weights).to(tokens.dtype)
        else:
            # The ranks of a tensor group have the same tokens, so each sends a share. Padding chooses no expert.
            even = -(-len(tokens) // tensor.size) * tensor.size
            share = self._exchange(
                scatter_to(_padded(tokens, even), tensor, 0),
                _padded(chosen, even, self.count).tensor_split(tensor.size)[tensor.index],
                scatter_to(_padded(weights, even), tensor, 0),
            )
            result = gather_from(share.to(tokens.dtype), tensor, 0)
            result = result if even == len(tokens) else result[: len(tokens)]
        return result if hidden_states.dim() == 2 else result.unflatten(0, hidden_states.shape[:-1])

    def _check(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> None:
        is_for_each_token = chosen.dim() > 1 and chosen.shape[:-1].numel() == tokens.shape[:-1].numel()
        if chosen.is_floating_point() or chosen.shape != weights.shape or not is_for_each_token:
            given = ", ".join(f"{its.dtype} {list(its.shape)}" for its in (tokens, chosen, weights))
            raise TypeError(
                f"{self.path} must be called with the tokens, the numbers of each one's experts, and as many weights; "
                f"it got {given}"
            )
        if "parametrizations" in self.module._modules and not self.has_adapters:
            raise RuntimeError(f"{self.path} got an adapter after its experts were split; add it before initialize")
        if self.options.validates_routing and (tensor := self.mesh.tensor).size > 1:
            choices = tensor.all_gather(chosen)
            for rank, theirs in zip(tensor.ranks, choices, strict=True):
                if not torch.equal(theirs, choices[0]):
                    raise RuntimeError(
                        f"expert_parallel.validate_folding_routing: ranks {tensor.ranks[0]} and {rank} of a tensor "
                        f"group have chosen different experts in {self.path}"
                    )

    def _exchange(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        axis, pairs = self.mesh.expert, chosen.flatten()
        is_common = self.own is None and has_common_form(self.module)

        # In Transformers the number after the last expert's means none. Those pairs are sorted last, and stay here.
        counts = pairs.new_zeros(self.count + 1).scatter_add_(0, pairs, torch.ones_like(pairs))
        told = functional.pad(counts[:-1].view(axis.size, -1), (0, 1), value=self.number)
        heard = axis.all_to_all(told)
        read = axis.world.accelerator.read_all_later(torch.stack([told, heard]))

        # The device sorts while the counts are on their way to the host, which is the one wait of this layer.
        _, order, inverse = _sort(pairs)
        rows = _Permuted.apply(as_autocast_would(tokens) if is_common else tokens, order, inverse, chosen.shape[1])
        sent, received = self._accept(*read())
        send_rows, receive_rows = ([sum(its) for its in side] for side in (sent, received))
        rows = rows if sum(send_rows) == len(rows) else rows[: sum(send_rows)]

        rows = all_to_all(rows, axis, send_rows, receive_rows)
        rows = self._run(rows, heard[:, :-1], [sum(its) for its in zip(*received, strict=True)], is_common)
        rows = all_to_all(rows, axis, receive_rows, send_rows)

        rows = _Permuted.apply(_padded(rows, len(pairs)), inverse, order, 1)
        return weighted_sum(rows.unflatten(0, chosen.shape), weights)

    def _accept(self, sent: list[list[int]], received: list[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
        """For each rank: the pairs for each expert, then the layer's number. The result lacks that number."""
        axis = self.mesh.expert
        for rank, (*_, number) in zip(axis.ranks, received, strict=True):
            if number != self.number:
                theirs = _paths.get(number, self.path)
                theirs = "a layer of another model" if theirs == self.path else theirs
                raise RuntimeError(
                    f"rank {axis.world.rank} is at {self.path}, and rank {rank} at {theirs}; the ranks of an expert "
                    "group must run the same layers in the same order"
                )
        sent, received = ([its[:-1] for its in side] for side in (sent, received))
        state = getattr(getattr(placement_of(next(self.module.parameters())), "home", None), "state", None)
        if state and self.count <= call.MAX_EXPERTS and not is_recomputing():
            load = array("q", [count for counts in sent for count in counts])
            call.report_expert_load(state.handle, load.tobytes(), self.count)
        return sent, received

    def _run(self, rows: Tensor, counts: Tensor, sizes: list[int], is_common: bool) -> Tensor:
        """The rows come by rank, and within that by expert. `counts` says how many, and `sizes` has its sums."""
        experts = torch.repeat_interleave(counts.flatten(), output_size=len(rows)) % len(sizes)
        if not is_common:
            forward = self.own or type(self.module).forward.__get__(self.module)
            return run_own_forward(forward, rows, experts)
        if must_sort := len(sizes) > 1:
            experts, order, inverse = _sort(experts)
            rows = _Permuted.apply(rows, order, inverse, 1)
        groups = Groups(sizes, counts.sum(0).cumsum(0, dtype=torch.int32), experts)
        accelerator = self.mesh.expert.world.accelerator if self.options.groups_products else None
        rows = run_common_form(self.module, rows, groups, accelerator)
        return _Permuted.apply(rows, inverse, order, 1) if must_sort else rows


def dispatch_of(module: nn.Module) -> Dispatch | None:
    return vars(module).get("_zerocast_dispatch")
