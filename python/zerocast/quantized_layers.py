"""bitsandbytes' linear layers, for weights that are sharded.

The originals keep a hold on their packed weights from forward to backward, so a rank would end forward with all of them
whole. These save them through autograd, which lets backward gather them again.
"""

from __future__ import annotations

import copy
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from .placement import placement_of
from .storage_types import PACKED

SCALES = "weight_absmax"  # the parameter that stands for a 4-bit layer's quant_state.absmax


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Any, x: Tensor, bias: Tensor | None, *packed: Tensor) -> Tensor:
        ctx.layer, ctx.bias_dtype = layer, None if bias is None else bias.dtype
        ctx.save_for_backward(*packed)
        return layer.multiply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, for_x, for_bias, *others = ctx.needs_input_grad
        inner = grad.to(getattr(ctx.layer, "compute_dtype", None) or grad.dtype)
        of_x = (inner @ ctx.layer.unpack(inner.dtype, *ctx.saved_tensors)).to(grad.dtype) if for_x else None
        of_bias = inner.reshape(-1, grad.shape[-1]).sum(0, dtype=ctx.bias_dtype) if for_bias else None
        return None, of_x, of_bias, *[None] * len(others)


class _Movable:
    """The originals' `to` wraps the parameter's memory anew, and one at rest has none."""

    __slots__ = ()

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        if probe.to(*args, **kwargs) is probe:
            return self
        return (self._plain() if placement_of(self) else super()).to(*args, **kwargs)  # type: ignore[union-attr]


class _Replaceable:
    """With a new weight, as after PEFT's merge, the layer is the original again."""

    def register_parameter(self: Any, name: str, parameter: Any) -> None:
        if name == "weight" and parameter is not self._parameters.get(name):
            self._parameters.pop(SCALES, None)
            self.__class__ = bnb.nn.Linear4bit if isinstance(self, Linear4bit) else bnb.nn.Linear8bitLt
        nn.Module.register_parameter(self, name, parameter)


# All four keep the originals' names, by which libraries tell them.


class Params4bit(_Movable, bnb.nn.Params4bit):  # type: ignore[misc]
    pass


class Int8Params(_Movable, bnb.nn.Int8Params):  # type: ignore[misc]
    pass


class Linear4bit(_Replaceable, bnb.nn.Linear4bit):  # type: ignore[misc]
    def _quant_state(self) -> Any:
        """A move or a copy of the layer parts the state from the scales."""
        state, scales = self.weight.quant_state, self._parameters[SCALES]
        state.absmax = scales
        if state.code.device != scales.device:
            state.to(scales.device)
        return state

    def forward(self, x: Tensor) -> Tensor:
        self._quant_state()
        return _FrozenProduct.apply(self, x, self.bias, self.weight, self._parameters[SCALES])

    def multiply(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def unpack(self, dtype: torch.dtype, codes: Tensor, scales: Tensor) -> Tensor:
        state = copy.copy(self.weight.quant_state)
        state.absmax = scales
        return bnb.functional.dequantize_4bit(codes.view(-1, 1), state).to(dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._quant_state()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + SCALES]  # it is there under the original's name

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *others: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *others)
        missing[:] = [name for name in missing if name != prefix + SCALES]


class Linear8bitLt(_Replaceable, bnb.nn.Linear8bitLt):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return _FrozenProduct.apply(self, x, self.bias, self.weight)

    def multiply(self, x: Tensor) -> Tensor:
        state = copy.copy(self.state)
        state.is_training, state.CB, state.SCB = self.training, self.weight.view_as(self.weight), self._scales(x)
        return bnb.matmul(x, state.CB, bias=None if self.bias is None else self.bias.to(x.dtype), state=state)

    def _scales(self, beside: Tensor) -> Tensor:
        """One for each row, so they stay whole."""
        self.state.SCB = self.weight.SCB = self.state.SCB.to(beside.device)
        return self.state.SCB

    def unpack(self, dtype: torch.dtype, codes: Tensor) -> Tensor:
        return codes.to(dtype).mul_(self._scales(codes).unsqueeze(1).mul(1 / 127))


def adopt(layer: Any, weight: Any) -> list[nn.Parameter]:
    """Readies a layer and its quantized weight for sharding. Returns the parameters that hold its packed values."""
    if placement_of(weight) or weight.is_meta:
        return []
    if type(layer) is bnb.nn.Linear4bit and getattr(weight, "quant_state", None) is not None:
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            return []
        layer.__class__, weight.__class__, layer.support_avx512bf16_for_cpu = Linear4bit, Params4bit, False
        scales = layer._parameters[SCALES] = nn.Parameter(weight.quant_state.absmax, requires_grad=False)
        weight.quant_state.absmax, packed = scales, [weight, scales]
    elif isinstance(layer, Linear4bit):  # a copy's parameters have lost their marks
        packed = [weight, layer._parameters[SCALES]]
    elif type(layer) is bnb.nn.Linear8bitLt and type(weight) is bnb.nn.Int8Params and weight.dtype == torch.int8:
        layer.__class__, weight.__class__, packed = Linear8bitLt, Int8Params, [weight]
        layer.state.SCB = layer.state.SCB if weight.SCB is None else weight.SCB
        layer.state.CB = weight.CB = None
    else:
        return []
    for parameter in packed:
        vars(parameter).update({PACKED: True, "_is_hf_initialized": True})
    return packed
