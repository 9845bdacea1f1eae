"""`loss.backward()` without `engine.backward`: a pass that reaches an engine's parameters becomes one of its passes.

`engine.scale` leaves a mark in the graph. In such a pass the marks let the gradient through as it is, and the whole
pass is scaled instead, so that losses of engines with different scales can be added up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from . import world
from .placement import placement_of
from .state import State
from .storages import uncompiled
from .window import Window, is_in_backward

UNSCALED = "with fp16 the loss must be scaled; call engine.scale(loss).backward() or engine.backward(loss)"
_plain_backward = torch.autograd.backward


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, window: Window, loss_scale: float) -> Tensor:
        context.window, context.loss_scale = window, loss_scale
        return loss * loss_scale

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if is_in_backward():
            return grad, None, None
        # This pass ends short of the model, as at a detached output. The next ones start from what it leaves there.
        context.window.carried_scale = context.loss_scale
        return grad * context.loss_scale, None, None


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return (values,) if isinstance(values, Tensor | GradientEdge) else tuple(values)


def _nodes_behind(roots: Sequence[Any]) -> Iterator[Any]:
    edges = [root if isinstance(root, GradientEdge) else get_gradient_edge(root) for root in roots]
    seen = set(waiting := [edge.node for edge in edges])
    for node in waiting:  # which grows meanwhile
        yield node
        for further, _ in node.next_functions:
            if further is not None and further not in seen:
                seen.add(further)
                waiting.append(further)


def _leaves_at(node: Any) -> list[Tensor]:
    """A reentrant checkpoint hides its parameters from the graph. If its function is not a module's, they are found
    in the inner pass that it starts."""
    if hasattr(node, "variable"):
        return [node.variable]
    function = getattr(node, "run_function", None)
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__self__", function)
    return [its for its in module.parameters() if its.requires_grad] if isinstance(module, nn.Module) else []


def _survey(states: list[State], roots: Sequence[Any], inputs: Any) -> tuple[list[State], list[float]]:
    """The engines that the pass reaches, and the scales of its marks. Without any loss scale one engine is enough."""
    looks_at_all = any(state.engine._scales_loss() for state in states)
    wanted = None if inputs is None else {id(its.node.variable if _is_leaf_edge(its) else its) for its in inputs}
    reached: dict[State, None] = {}
    scales, strangers = [], set()
    for node in _nodes_behind(roots):
        if getattr(node, "_forward_cls", None) is Scaled:
            scales.append(node.loss_scale)
        for leaf in (its for its in _leaves_at(node) if wanted is None or id(its) in wanted):
            if (window := getattr(placement_of(leaf), "window", None)) and window.state in states:
                reached[window.state] = None
            else:
                strangers.add(id(leaf))
        if reached and not looks_at_all:
            break
    if strangers and not reached:  # they may be new to an engine, which then needs a new plan
        reached = {state: None for state in states if not strangers.isdisjoint(map(id, state.planner.parameters()))}
    return list(reached), scales


def _is_leaf_edge(value: Any) -> bool:
    return isinstance(value, GradientEdge) and hasattr(value.node, "variable")


def _carried_scale(reached: list[State]) -> float:
    scales = {state.window.carried_scale for state in reached} - {0}
    if len(scales) > 1:
        raise RuntimeError("this pass starts from gradients of several loss scales; use one engine's scale for all")
    if not scales and any(state.engine._scales_loss() for state in reached):
        raise RuntimeError(UNSCALED)
    return scales.pop() if scales else 1


@functools.wraps(_plain_backward)
@uncompiled
def _backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
    **options: Any,  # of later versions of PyTorch
) -> None:
    run: Callable[..., None] = functools.partial(
        _plain_backward, retain_graph=retain_graph, create_graph=create_graph, grad_variables=grad_variables, **options
    )
    if is_in_backward() or not (states := [its for its in world.engine_states() if its.planner.trains_by_backward()]):
        return run(tensors, grad_tensors, inputs=inputs)
    roots = _as_tuple(tensors)
    inputs = None if inputs is None else _as_tuple(inputs.values() if isinstance(inputs, dict) else inputs)
    reached, scales = _survey(states, [root for root in roots if getattr(root, "requires_grad", True)], inputs)
    if not reached:
        return run(roots, grad_tensors, inputs=inputs)
    scale, given = min(scales) if scales else _carried_scale(reached), grad_tensors
    if scales:
        grads = (None,) * len(roots) if given is None else _as_tuple(given)
        grad_tensors = [_scaled_seed(root, grad, scale) for root, grad in zip(roots, grads, strict=True)]
    engine = reached[0].engine
    engine._before_backward(roots)
    with engine._window.backward(scale):
        run(roots, grad_tensors, inputs=inputs)
    if given is None and len(roots) == 1 and len(scales) <= 1:  # then the root is a loss, which a monitor shows
        engine._note_loss(roots[0], 1 / scale if scales else 1)
    return None


def _scaled_seed(root: Any, grad: Tensor | None, scale: float) -> Tensor | None:
    if grad is not None:
        return grad * scale
    return torch.full_like(root, scale) if root.numel() == 1 else None  # or PyTorch says what is wrong


def guard() -> None:
    torch.autograd.backward = _backward
