"""Splits a model over the mesh, as `initialize` is asked to."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from ..mesh import Axis, Mesh
from ..splits import split_of
from . import own_splits, whole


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


def share_random_state(axis: Axis) -> None:
    """Collective. The members repeat each other's work between the split layers, so their dropout must agree."""
    accelerator, device = axis.world.accelerator, axis.world.device
    with torch.no_grad():
        firsts = [axis.all_gather(its.to(device))[0].to("cpu", copy=True) for its in accelerator.random_state()]
    accelerator.set_random_state(firsts)


def split_model(
    module: nn.Module, optimizer: Any, mesh: Mesh, resolved: dict[str, Any], splits_itself: bool, is_pipeline: bool
) -> None:
    """Collective. The experts come first, since tensor parallelism leaves their blocks alone."""
    check_splits(module, mesh)
    if splits_itself:
        own_splits.read_marks(module, mesh.tensor)
    own_splits.share_among_all(module)
    if mesh.expert.size > 1:
        importlib.import_module(".experts", __package__).split_model(module, mesh, resolved["expert_parallel"])
    if mesh.tensor.size > 1 and not splits_itself:
        for part in module.children() if is_pipeline else [module]:
            importlib.import_module(".tensor", __package__).split_model(part, mesh, resolved["tensor_parallel"])
    whole.record_marks(module, shows_global=not splits_itself)
    if optimizer is not None:
        _cut_optimizer_state(optimizer)
