"""Counts a step's tokens and arithmetic, from which a monitor shows the speed and the time left."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from ._library import call
from .parallel.sequence_model import takes_whole_batches
from .preemption import calling_trainer
from .splits import global_shape
from .state import State


def _shape_of_tokens(args: Any, kwargs: dict[str, Any]) -> tuple[int, int]:
    """Sequences, and tokens in each. Zeros for a model that takes something else."""
    if isinstance(vectors := kwargs.get("inputs_embeds"), Tensor) and vectors.dim() == 3:
        return vectors.shape[0], vectors.shape[1]
    ids = kwargs.get("input_ids", args[0] if args else None)
    if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point():
        return ids.shape[0], ids.shape[1]
    return 0, 0


def flops_of(module: Any) -> tuple[float, float]:
    """Of forward and backward for a token, and what each token of its sequence adds to that in causal attention.
    Zeros for all but a Transformers language model whose layers all attend to the whole sequence."""
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "get_text_config") or config.get_text_config() is not config or config.is_encoder_decoder:
        return 0, 0
    layers, heads = getattr(config, "num_hidden_layers", 0), getattr(config, "num_attention_heads", 0)
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    is_plain = kinds == {"full_attention"} and not getattr(module, "is_quantized", False)
    if not (layers and heads and is_plain and hasattr(module, "generate")):
        return 0, 0
    matrices = {
        parameter
        for part in module.modules()
        if not isinstance(part, nn.Embedding)
        for parameter in part.parameters(recurse=False)
        if parameter.dim() > 1
    }
    chosen, total = getattr(config, "num_experts_per_tok", 0), 0
    for matrix in matrices:
        shape = global_shape(matrix)
        used = chosen * shape[1] * shape[2] if chosen and len(shape) == 3 else shape.numel()
        total += used * (6 if matrix.requires_grad else 4)
    return total, 6 * layers * heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)


class Work:
    def __init__(self, module: nn.Module, state: State) -> None:
        self.module, self.state = module, state
        self.tokens = self.pairs = 0  # pairs of tokens within a sequence
        self.total_steps: int | None = None

    @functools.cached_property
    def flops(self) -> tuple[float, float]:
        try:
            return flops_of(self.module)
        except Exception:  # a config may have any form, such as sizes for each layer, and this figure is only shown
            return 0, 0

    def count(self, args: Any, kwargs: dict[str, Any]) -> None:
        """The arguments of a forward pass that trains."""
        sequences, length = _shape_of_tokens(args, kwargs)
        length *= 1 if takes_whole_batches(self.module) else self.state.mesh.sequence.size
        self.tokens += sequences * length
        self.pairs += sequences * length * length

    def report(self) -> None:
        """At the end of a window."""
        if self.total_steps is None:
            self.total_steps = trainer.state.max_steps if (trainer := calling_trainer()) else 0
        each, attention = self.flops
        call.report_work(self.state.handle, self.tokens, self.tokens * each + self.pairs * attention, self.total_steps)
        self.tokens = self.pairs = 0
