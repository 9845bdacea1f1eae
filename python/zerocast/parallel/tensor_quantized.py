"""Which quantized layers tensor parallelism can cut, and into how many slices."""

from __future__ import annotations

from typing import Any

import torch

# As bitsandbytes makes them, and as they are once they are ready for sharding.
MODULES = ("bitsandbytes.nn.modules", "zerocast.quantized_layers")
IN_8_BITS = (
    "is quantized in 8 bits, and so rounds each row of its input by the largest value in all of that row, which no "
    "slice of its inputs has; load the model in 4 bits, or set autotp_size to 1"
)


def is_4_bit(layer: Any) -> bool:
    state = getattr(layer._parameters.get("weight"), "quant_state", None)
    return state is not None and type(layer).__name__ == "Linear4bit"


def matrix_shape(layer: Any) -> torch.Size:
    """A 4-bit weight itself is flat."""
    return layer.weight.quant_state.shape if is_4_bit(layer) else layer.weight.shape


def obstacle_in_4_bits(layer: Any) -> str | None:
    if type(layer).__module__ not in MODULES:
        return f"is a 4-bit layer of {type(layer).__module__}, and not bitsandbytes' own"
    if getattr(layer.weight.quant_state, "packing_format_for_cpu", False):
        return "has been repacked for inference on a CPU; call initialize before the first evaluation"
    return None


def count_blocks(layer: Any, name: str, dim: int, lengths: tuple[int, ...]) -> dict[str, int]:
    """What the degree must divide, lest a cut fall inside a block of weights that share a scale."""
    state = layer.weight.quant_state
    size, where = state.blocksize, f"each row of {name}" if dim else name
    runs = (length if dim else length * state.shape[1] for length in lengths)
    return {
        f"the {run / size:.10g} quantization blocks of {size} weights in {where}": 1 if run % size else run // size
        for run in runs
    }
