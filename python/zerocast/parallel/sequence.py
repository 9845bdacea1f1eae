"""Sequence parallelism (Ulysses); see docs/sequence-parallelism.md."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..mesh import Mesh
from . import sequence_groups, sequence_model
from .degrees import ask_mpu
from .sequence_attention import attention_in
from .sequence_calls import Mode
from .sequence_exchange import DistributedAttention
from .sequence_groups import Registration
from .sequence_loader import UlyssesSPDataLoaderAdapter
from .sequence_survey import check_config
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
            if not (parts := pretrained_in(model_name_or_path) or attention_in(model_name_or_path)):
                kind = type(model_name_or_path).__name__
                raise ValueError(f"{kind} has no layer of Transformers; put DistributedAttention around its attention")
            found = parts[0].config.get_text_config()._attn_implementation
            if core_attn_implementation not in (None, found):
                raise ValueError(
                    f"core_attn_implementation is {core_attn_implementation!r}, but the model was loaded with "
                    f"attn_implementation={found!r}; make them the same"
                )
        else:
            from transformers import AutoConfig

            check_config(AutoConfig.from_pretrained(model_name_or_path), sequence_parallel_size)
        registration = sequence_groups.register(sequence_parallel_size)
        registration.disable_in_eval = disable_in_eval
        if is_loaded:
            sequence_model.split(model_name_or_path, Mode(registration, takes_slices=True), sequence_parallel_size)
        return registration


def split_model(model: nn.Module, mesh: Mesh, mpu: Any = None) -> bool:
    """For `initialize`, whatever the size of the axis. True if the model is known to split its sequences."""
    axis, models = mesh.sequence, pretrained_in(model)
    registration = mpu if isinstance(mpu, Registration) else None
    mode = next(filter(None, map(sequence_model.mode_of, (model, *models))), None)
    # A registration holds without its mpu, unless it was for an earlier engine on another mesh.
    if (
        not registration
        and mode
        and mode.takes_slices
        and (axis.size == mode.groups.size or not mode.groups.has_engine)
    ):
        registration = mode.groups
    if registration:
        registration.settle(axis)
    groups = registration or sequence_groups.follow(axis)
    has_own = any(isinstance(its, DistributedAttention) for its in model.modules())
    if registration or (models and axis.size > 1 and not has_own and ask_mpu(mpu, "sequence", "world_size", 1) == 1):
        sequence_model.split(model, Mode(groups, takes_slices=bool(registration)), axis.size)
        return True
    sequence_model.undo(model)
    return has_own
