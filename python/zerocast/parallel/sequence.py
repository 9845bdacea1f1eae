"""Sequence parallelism (Ulysses); see docs/sequence-parallelism.md."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from ..mesh import Mesh
from . import sequence_groups, sequence_model
from .sequence_exchange import DistributedAttention
from .sequence_groups import Registration
from .sequence_loader import UlyssesSPDataLoaderAdapter
from .sequence_model import Mode
from .wrapped_models import pretrained_in

__all__ = ["DistributedAttention", "Registration", "UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter", "split_model"]


class UlyssesSPAttentionHF:
    @staticmethod
    def register_with_transformers(
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> Registration | None:
        """Makes the model take slices of a sequence, and returns the `mpu` for `initialize`. A model that is given by
        its name is split there. Any batch size and length then work, whatever was announced here."""
        if sequence_parallel_size == 1:
            return None
        if is_loaded := isinstance(model_name_or_path, nn.Module):
            if not (models := pretrained_in(model_name_or_path)):
                raise ValueError(f"{type(model_name_or_path).__name__} holds no Transformers model; use DistributedAttention")
            found = models[0].config.get_text_config()._attn_implementation
            if core_attn_implementation not in (None, found):
                raise ValueError(
                    f"core_attn_implementation is {core_attn_implementation!r}, but the model was loaded with "
                    f"attn_implementation={found!r}; make them the same"
                )
        else:
            from transformers import AutoConfig

            sequence_model.check_config(AutoConfig.from_pretrained(model_name_or_path), sequence_parallel_size)
        registration = sequence_groups.register(sequence_parallel_size)
        registration.disable_in_eval = disable_in_eval
        if is_loaded:
            sequence_model.split(model_name_or_path, Mode(registration, takes_slices=True), sequence_parallel_size)
        return registration


def split_model(model: nn.Module, mesh: Mesh, mpu: Any = None) -> None:
    """For `initialize`, whatever the size of the axis. With an `mpu` of the script's, the model splits itself."""
    axis, models = mesh.sequence, pretrained_in(model)
    modes = [mode for its in models if (mode := sequence_model.mode_of(its)) and mode.takes_slices]
    registration = mpu if isinstance(mpu, Registration) else None
    if not registration and modes and (axis.size == modes[0].groups.size or not modes[0].groups.has_engine):
        registration = modes[0].groups
    if registration:
        registration.settle(axis)
    groups = registration or sequence_groups.follow(axis)
    splits_itself = any(isinstance(its, DistributedAttention) for its in model.modules())
    splits_itself |= mpu is not None and not registration
    if axis.size == 1 or splits_itself:
        sequence_model.undo(model)
    elif models:
        sequence_model.split(model, Mode(groups, takes_slices=bool(registration)), axis.size)
    elif not registration:
        warnings.warn(
            f"{type(model).__name__} holds no Transformers model and no DistributedAttention, so nothing splits its "
            f"sequences. The gradients of {axis.size} sequence ranks are summed: give each its own tokens",
            stacklevel=2,
        )
