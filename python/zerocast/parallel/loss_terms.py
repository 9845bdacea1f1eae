"""Terms of the loss that read a split parameter themselves, such as a penalty on the weights.

A split layer's results reach the loss through a collective that makes them whole. A path in the graph that reaches
its parameters through none has computed with this rank's slice, as if it were the tensor.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..mesh import Axis
from ..placement import placement_of
from ..splits import is_partial, split_of
from .collectives import all_to_all, gather_from
from .vocabulary import Copies, join

ALONG_AN_AXIS = frozenset(["_SumOverBackward", "_GatherFromBackward", "_AllToAllBackward"])
OF_PARTS = frozenset(["_JoinBackward", "_DeferBackward", "_TokenLossesBackward"])


def _state_of(parameter: Tensor) -> Any:
    return getattr(getattr(placement_of(parameter), "home", None), "state", None)


def _counted_once(whole: Tensor, tensor: Axis) -> Tensor:
    """For a gradient that each rank of a tensor group computes in full, and that the group then adds up."""
    return join(whole.reshape(-1), Copies(tensor, whole.numel(), 0)).view(whole.shape) if tensor.size > 1 else whole


def global_tensor(parameter: Tensor) -> Tensor:
    """Collective. Joins a split parameter's slices, with a gradient, for use in a term of the loss.

    See docs/parallelism.md#slices-and-global-tensors.
    """
    split, state = split_of(parameter), _state_of(parameter)
    if not (split or is_partial(parameter)):
        return parameter
    if not state:
        raise RuntimeError("global_tensor needs the parameter's engine; without one, use GatherReplacedLayerParams")
    if not split:
        return _counted_once(parameter, state.mesh.tensor)
    if split.axis.name == "tensor":
        return split.join(gather_from(parameter[None], split.axis, 0))
    # The members of an expert group have losses of their own, and each sends an expert's holder its gradient.
    slices = all_to_all(parameter.expand(split.axis.size, *parameter.shape).contiguous(), split.axis)
    return _counted_once(split.join(slices), state.mesh.tensor)


def _check_leaf(leaf: Tensor) -> None:
    split, state = split_of(leaf), _state_of(leaf)
    if not state or not (split or is_partial(leaf)):
        return
    axis = split.axis if split else state.mesh.tensor
    if axis.size == 1 or (axis.name == "tensor" and state.planner.degrees.splits_itself):
        return
    how = "each has only a slice of it" if split else "they add up their gradients of it"
    raise RuntimeError(
        f"the loss uses {placement_of(leaf).name} apart from its layer, or a result from within that layer, but the "
        f"layer is split over {axis.size} {axis.name} ranks, and {how}; use zerocast.global_tensor(parameter) in place "
        "of the parameter"
    )


def refuse_slices(losses: Iterable[Any], state: Any) -> None:
    """It follows the graph only as far as the last collectives, which is a few nodes."""
    if state.mesh.tensor.size == state.mesh.expert.size == 1:
        return
    seen = set(waiting := [loss.grad_fn for loss in losses if getattr(loss, "grad_fn", None)])
    for node in waiting:  # which grows meanwhile
        kind = type(node).__name__
        if kind in OF_PARTS or (kind in ALONG_AN_AXIS and node.axis.name != "sequence"):
            continue
        if hasattr(node, "variable"):
            _check_leaf(node.variable)
        for further, _ in node.next_functions:
            if further is not None and further not in seen:
                seen.add(further)
                waiting.append(further)
