"""One layer's autograd graph for one micro-batch, whose backward pass may come in two parts."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

Grads = Sequence[Tensor | None]


class _Entry(torch.autograd.Function):
    """Starts a graph without a copy. Its result is no leaf, so a layer may change it in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: list[Tensor], grads: list[Tensor | None], at: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.grads, ctx.at = grads, at
        return values[at].detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        ctx.grads[ctx.at] = grads[0]
        return (None,) * 4


def _reached(starts: Iterable[Any], edges: Any) -> set[Any]:
    found, stack = set(starts), list(starts)
    while stack:
        fresh = {node for node in edges(stack.pop()) if node not in found}
        found |= fresh
        stack += fresh
    return found


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


class Graph:
    def __init__(self, values: list[Any], needs_grad: list[bool]) -> None:
        self.anchor = torch.empty(0, requires_grad=True)
        self.input_grads: list[Tensor | None] = [None] * len(values)
        self.inputs = [
            _Entry.apply(self.anchor, values, self.input_grads, at)
            if needs
            else value
            if value is None
            else value.detach()
            for at, (value, needs) in enumerate(zip(values, needs_grad, strict=True))
        ]
        self.entries = [tensor.grad_fn for tensor in self.inputs if tensor is not None and tensor.grad_fn]
        self.outputs: list[Tensor] = []
        self.root_grads: list[Tensor] = []
        self.forks: dict[Any, list[Tensor]] = {}  # where the paths to some weights leave those to the inputs
        self.fork_grads: dict[Any, Grads] = {}
        self.weight_grads: dict[Tensor, Tensor] = {}

    def start_from(self, grads: Grads) -> None:
        pairs = [
            (out, grad) for out, grad in zip(self.outputs, grads, strict=True) if grad is not None and out.requires_grad
        ]
        self.outputs, self.root_grads = [out for out, _ in pairs], [grad for _, grad in pairs]

    def run_whole(self, parameters: Iterable[Tensor]) -> None:
        if self.outputs:
            torch.autograd.backward(self.outputs, self.root_grads)
        self.outputs = []
        for parameter in parameters:
            if parameter.grad is not None:
                self.weight_grads[parameter], parameter.grad = parameter.grad, None

    def _find_forks(self) -> bool:
        """False if the graph cannot be cut: a weight behind two forks would count some paths twice."""
        roots = [tensor.grad_fn for tensor in self.outputs]
        nodes, parents = _reached([root for root in roots if root], _children), dict[Any, list[Any]]()
        for node in nodes:
            for child in _children(node):
                parents.setdefault(child, []).append(node)
        to_inputs = _reached([entry for entry in self.entries if entry in nodes], lambda node: parents.get(node, ()))
        if not to_inputs.issuperset(roots) or any(
            isinstance(node, BackwardCFunction) for node in nodes.difference(self.entries)
        ):
            return False
        for node in to_inputs.difference(self.entries):
            aside = _reached([child for child in _children(node) if child not in to_inputs], _children)
            if weights := [leaf.variable for leaf in aside if hasattr(leaf, "variable")]:
                self.forks[node] = weights
        weights = [weight for its in self.forks.values() for weight in its]
        return len(weights) == len(set(weights))

    def run_to_inputs(self, parameters: Iterable[Tensor]) -> None:
        if not self.entries or not self.outputs:
            return
        if not self._find_forks():
            self.forks = {}
            self.run_whole(parameters)
            return
        hooks = [node.register_prehook(functools.partial(self.fork_grads.__setitem__, node)) for node in self.forks]
        torch.autograd.grad(self.outputs, self.anchor, self.root_grads, retain_graph=bool(hooks), allow_unused=True)
        for hook in hooks:
            hook.remove()
        self.outputs = []

    def run_to_weights(self, parameters: Iterable[Tensor]) -> None:
        for node, grads in self.fork_grads.items():
            if given := {GradientEdge(node, at): grad for at, grad in enumerate(grads) if grad is not None}:
                found = torch.autograd.grad(
                    [*given], self.forks[node], [*given.values()], retain_graph=True, allow_unused=True
                )
                self.weight_grads |= {
                    weight: grad for weight, grad in zip(self.forks[node], found, strict=True) if grad is not None
                }
        self.run_whole(parameters)
