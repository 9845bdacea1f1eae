"""Generation with split experts: a rank whose sequences have ended still holds experts that the others need."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from .experts_dispatch import Dispatch, dispatch_of

UNFINISHED = "_has_unfinished_sequences"  # every decoding loop of Transformers asks this before each token


class GenerateTogether:
    """Takes the place of a model's `generate`. Under `synced_gpus` a finished rank goes on with idle passes."""

    def __init__(self, model: Any, dispatch: Dispatch) -> None:
        self.model, self.dispatch, self.own = model, dispatch, vars(model).get("generate")
        self.__name__, self.__doc__ = "generate", model.generate.__doc__
        vars(model).update({"generate": self, UNFINISHED: self.has_unfinished_sequences})

    @property
    def __wrapped__(self) -> Any:
        return self.own or type(self.model).generate.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(self.__wrapped__).parameters)[: len(args)]
        if "synced_gpus" in names:
            place = names.index("synced_gpus")
            return self.__wrapped__(*args[:place], True, *args[place + 1 :], **kwargs)
        return self.__wrapped__(*args, **kwargs | {"synced_gpus": True})

    def has_unfinished_sequences(self, this_peer_finished: bool, synced_gpus: bool, device: torch.device) -> bool:
        """Transformers would ask all ranks through torch.distributed, which costs a vote for each token."""
        mesh = self.dispatch.mesh
        with_one_batch = mesh.tensor.size * mesh.sequence.size
        if mesh.expert.size % with_one_batch == 0:
            axes = [mesh.expert]
        elif with_one_batch % mesh.expert.size == 0:
            axes = [mesh.tensor, mesh.sequence]
        else:  # expert groups and batches overlap in a chain
            axes = [mesh.tensor, mesh.sequence, mesh.data]
        is_unfinished = torch.full((1,), int(not this_peer_finished), device=mesh.expert.world.device)
        for axis in axes:
            if axis.size > 1:
                axis.all_reduce_(is_unfinished, "max")
        return bool(is_unfinished)


def generate_together(root: nn.Module) -> None:
    for model in root.modules():
        is_new = hasattr(type(model), UNFINISHED) and UNFINISHED not in vars(model)
        if is_new and (dispatch := next(filter(None, map(dispatch_of, model.modules())), None)):
            GenerateTogether(model, dispatch)
