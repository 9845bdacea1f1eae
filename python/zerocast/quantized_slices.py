"""A 4-bit layer of bitsandbytes' of which each rank of a tensor group has a slice.

Its weight is one flat run of codes, with a scale for each block of them. Cuts fall between blocks, so no value changes.
"""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import bitsandbytes as bnb
import torch
from torch import Tensor

from .quantized_layers import SCALES, Linear4bit, adopt
from .splits import Split


class SliceState(bnb.functional.QuantState):  # type: ignore[misc]
    """Describes this rank's slice to bitsandbytes' kernels, and the global weight to a state dict.

    Nested scales are quantized in blocks of their own, across rows. So they stay whole, and are cut at each use.
    """

    def __init__(self, whole: Any, shape: torch.Size, of_scales: Split) -> None:
        self.whole, self.of_scales = whole, of_scales
        super().__init__(whole.absmax, shape, whole.code, whole.blocksize, whole.quant_type, whole.dtype)

    @property
    def absmax(self) -> Tensor:
        if not self.whole.nested:
            return self.stored
        scales = bnb.functional.dequantize_blockwise(self.stored, self.whole.state2) + self.whole.offset
        return self.of_scales.cut(scales.float())

    @absmax.setter
    def absmax(self, stored: Tensor) -> None:
        self.stored = stored

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        self.whole.absmax = self.stored
        return self.whole.as_dict(packed)

    def to(self, device: Any) -> None:
        self.whole = copy.copy(self.whole)
        self.whole.absmax = self.stored
        self.whole.to(device)
        self.stored, self.code = self.whole.absmax, self.whole.code


def refuse_new_weight(*_args: Any, **_kwargs: Any) -> None:
    raise ValueError(
        "a 4-bit layer that is split over tensor ranks cannot get a new weight, as by merging an adapter; save the "
        "adapter, and merge it into a model that is not split"
    )


class Unmergeable:
    """For PEFT's wrapper, which would quantize each slice by itself."""

    merge = refuse_new_weight


class Sliced(Linear4bit):
    _zerocast_keys: ClassVar = {SCALES: "weight.absmax"}

    def multiply(self, x: Tensor) -> Tensor:
        """The original casts its bias for good, which only the first rank of a layer of rows would do."""
        inner = x.to(self.compute_dtype or x.dtype)
        bias = None if self.bias is None else self.bias.to(inner.dtype)
        return bnb.matmul_4bit(inner, self.weight, self.weight.quant_state, bias=bias).to(x.dtype)

    def register_parameter(self, name: str, parameter: Any) -> None:
        if name == "weight" and parameter is not self._parameters[name]:
            refuse_new_weight()
        super().register_parameter(name, parameter)


Sliced.__name__ = Linear4bit.__name__  # by which libraries tell it


def slice_layer(layer: Any, of_matrix: Split) -> dict[Tensor, Split]:
    """Readies a layer whose matrix is to be cut in this way. Returns how its flat parameters must be cut for that."""
    adopt(layer, weight := layer.weight)
    whole = weight.quant_state
    outputs, inputs = whole.shape
    lengths = of_matrix.sections or (whole.shape[of_matrix.dim],)
    runs = lengths * outputs if of_matrix.dim else tuple(length * inputs for length in lengths)
    of_codes, of_scales = (
        Split(of_matrix.axis, 0, tuple(run // weights for run in runs))
        for weights in (2 * weight.itemsize, whole.blocksize)
    )
    layer.__class__ = Sliced
    layer.quant_state = weight.quant_state = SliceState(whole, of_matrix.slice_shape(whole.shape), of_scales)
    return {weight: of_codes} | ({} if whole.nested else {layer._parameters[SCALES]: of_scales})
