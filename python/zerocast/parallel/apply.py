"""Splits a model over the mesh, as `initialize` is asked to."""

from __future__ import annotations

import importlib
from typing import Any

from torch import nn

from ..mesh import Mesh


def split_model(
    module: nn.Module, mesh: Mesh, resolved: dict[str, Any], splits_itself: bool, is_pipeline: bool
) -> None:
    """Collective. The experts come first, since tensor parallelism leaves their blocks alone."""
    if mesh.expert.size > 1:
        importlib.import_module(".experts", __package__).split_model(module, mesh, resolved["expert_parallel"])
    if mesh.tensor.size > 1 and not splits_itself:
        for part in module.children() if is_pipeline else [module]:
            importlib.import_module(".tensor", __package__).split_model(part, mesh, resolved["tensor_parallel"])
