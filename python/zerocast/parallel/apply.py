"""Splits a model over the mesh, as `initialize` is asked to."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..mesh import Mesh
from ..splits import split_of
from . import experts, own_splits, sequence, tensor, tiles_model, whole
from .degrees import Degrees


def check_splits(module: nn.Module, mesh: Mesh) -> None:
    """That a model which is split already is so for this mesh."""
    whole.restore_marks(module)
    for name, parameter in module.named_parameters():
        if (split := split_of(parameter)) and split.axis != (axis := getattr(mesh, split.axis.name)):
            raise ValueError(
                f"{name} has been split over {split.axis.size} {axis.name} ranks, and this engine has {axis.size}; "
                "use the same degrees, or build the model anew and load its state_dict() or a checkpoint"
            )


def _cut_optimizer_state(optimizer: Any) -> None:
    """What an optimizer has made before the split, as Adagrad does at once."""
    for parameter, entry in optimizer.state.items():
        if split := split_of(parameter):
            shape = split.global_shape(parameter.shape)
            stale = [name for name, value in entry.items() if isinstance(value, Tensor) and value.shape == shape]
            entry.update({name: split.cut(entry[name].clone()) for name in stale})


def split_model(
    module: nn.Module, optimizer: Any, mesh: Mesh, resolved: dict[str, Any], degrees: Degrees, is_pipeline: bool
) -> None:
    """Collective. The experts come first, since tensor parallelism leaves their blocks alone."""
    splits_itself = degrees.splits_itself
    check_splits(module, mesh)
    if splits_itself:
        own_splits.read_marks(module, mesh.tensor)
    own_splits.share_among_all(module)
    with tiles_model.set_aside(module):
        if mesh.expert.size > 1:
            experts.split_model(module, mesh, resolved["expert_parallel"])
        if mesh.tensor.size > 1 and not splits_itself:
            tensor.split_model(module, mesh, resolved["tensor_parallel"], is_pipeline)
    splits_sequences = sequence.split_model(module, mesh, degrees.mpu)
    if mesh.sequence.size > 1 and not (splits_sequences or degrees.splits_sequences):
        raise ValueError(
            f"sequence_parallel_size is {mesh.sequence.size}, but nothing splits the sequences of this "
            f"{type(module).__name__}; wrap its attention in DistributedAttention, or if the script gives each rank "
            "its own part, say so with mesh_param or data_parallel_size"
        )
    whole.record_marks(module, shows_global=not splits_itself)
    if optimizer is not None:
        _cut_optimizer_state(optimizer)
