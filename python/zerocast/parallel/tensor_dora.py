"""DoRA under tensor parallelism. It scales each output by its magnitude over the norm of its row of weights."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from . import tensor_layers as layers
from .collectives import sum_over
from .tensor_cuts import Cuts, Layer


class NormOverGroup:
    """For a layer of rows, where each rank has a part of every output's weights."""

    _edges: layers.Edges
    _inputs: int  # of the whole layer
    fan_in_fan_out: bool

    @torch.no_grad()  # DoRA takes the norm for a constant
    def get_weight_norm(self, weight: Tensor, lora_weight: Tensor, scaling: float, **_: Any) -> Tensor:
        adapted = (weight.T if self.fan_in_fan_out else weight) + scaling * lora_weight
        norms = torch.linalg.vector_norm(adapted, dim=1, dtype=torch.float32)
        if adapted.shape[1] < self._inputs:  # `iter_weights` merges a copy that has the global tensors
            norms = sum_over(norms.square(), self._edges.axis, in_place=True).sqrt()
        return norms.to(adapted.dtype)


def cut_magnitudes(cuts: Cuts, layer: Layer, edges: layers.Edges) -> None:
    wrapper: Any = layer.module
    for magnitudes in wrapper.lora_magnitude_vector.values():
        if not layer.cuts_outputs:
            cuts.partial.append(magnitudes.weight)
            vars(magnitudes).update(_inputs=layer.length)
            layers.convert(magnitudes, edges, False)
            layers.mix_in(magnitudes, NormOverGroup)
        elif layer.rows:
            cuts.partial.append(magnitudes.weight)
            layers.convert(magnitudes, edges, False, {"weight": functools.partial(layers.own_rows, layer.rows)})
        else:
            cuts.cut(f"the magnitudes of {layer.path}", magnitudes.weight, 0, layer.sections)
