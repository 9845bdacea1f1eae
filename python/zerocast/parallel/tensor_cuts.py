"""The cuts that tensor parallelism is about to make, gathered before any is made."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..mesh import Axis
from ..splits import Split
from .tensor_layers import Edges, View, mix_in
from .tensor_quantized import IN_8_BITS, count_blocks, is_4_bit, matrix_shape, obstacle_in_4_bits
from .tensor_rules import (
    COLUMNS,
    Rule,
    Settings,
    base_of,
    is_transposed,
)

WRAPPERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")


@dataclass
class Layer:
    """A linear layer or an embedding, with PEFT's wrapper if it has one."""

    path: str
    module: nn.Module
    rule: Rule
    rows: slice | None = None  # that this rank uses of a weight that stays whole

    @property
    def base(self) -> Any:
        return base_of(self.module)

    @property
    def cuts_outputs(self) -> bool:
        return self.rule.style in (*COLUMNS, "colwise_gather_output", "embedding_colwise")

    @property
    def dim(self) -> int:
        is_turned = is_transposed(self.base) or isinstance(self.base, nn.Embedding)
        return int(self.cuts_outputs == is_turned)

    @functools.cached_property
    def length(self) -> int:
        """Before the cut."""
        return matrix_shape(self.base)[self.dim]

    @property
    def sections(self) -> tuple[int, ...]:
        return (self.length // 2,) * 2 if self.rule.style.startswith("packed") else self.rule.sections

    def blocks(self) -> dict[str, int]:
        """Of a quantized weight, which the degree must divide."""
        name, lengths = self.path.rpartition(".")[2], self.sections or (self.length,)
        return count_blocks(self.base, name, self.dim, lengths) if is_4_bit(self.base) else {}

    def obstacle(self) -> str | None:
        """Why it cannot be cut."""
        base, weight = self.base, self.base._parameters.get("weight")
        if is_4_bit(base):
            if obstacle := obstacle_in_4_bits(base):
                return obstacle
        elif type(weight).__name__ == "Int8Params":
            return IN_8_BITS
        elif weight is None or not weight.is_floating_point() or hasattr(weight, "quant_state") or weight.dim() != 2:
            return "has neither a plain weight nor one in bitsandbytes' 4 bits"
        if "forward" in vars(base) or "forward" in vars(self.module):
            return "has had its forward replaced"
        if self.rule.style.startswith("embedding"):
            is_plain = isinstance(base, nn.Embedding) and base is self.module
            return None if is_plain and not (base.max_norm or base.scale_grad_by_freq or base.sparse) else "is unusual"
        if type(base).forward is not nn.Linear.forward and not is_transposed(base) and not is_4_bit(base):
            return f"is a {type(base).__name__}, with a forward of its own"
        if base is not self.module:
            wrapper: Any = self.module
            kind = type(wrapper)
            if f"{kind.__module__}.{kind.__name__}" not in WRAPPERS or wrapper.base_layer is not base:
                return f"has an adapter of the kind {kind.__module__}.{kind.__name__}; only LoRA is supported"
            for variant in wrapper.lora_variant.values():
                if type(variant).__name__ != "DoraLinearVariant":
                    return f"has a {type(variant).__name__}; only plain LoRA and DoRA are supported"
        return None


@dataclass
class Cuts:
    """All that is to be done to a model. Nothing changes until it is known to work."""

    model: nn.Module
    axis: Axis
    settings: Settings
    layers: list[Layer] = field(default_factory=list)
    parameters: dict[Tensor, tuple[str, Split]] = field(default_factory=dict)
    partial: list[Tensor] = field(default_factory=list)
    others: list[tuple[nn.Module, Edges, dict[str, View]]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # that the degree must divide

    def cut(self, name: str, parameter: Tensor, dim: int, sections: tuple[int, ...] = ()) -> None:
        self.parameters[parameter] = name, Split(self.axis, dim % parameter.dim(), sections)

    def cut_in_4_bits(self, layer: Layer) -> None:
        from ..quantized_slices import Unmergeable, slice_layer  # which imports bitsandbytes

        for parameter, split in slice_layer(layer.base, Split(self.axis, layer.dim, layer.sections)).items():
            self.parameters[parameter] = f"{layer.path}.weight", split
        if layer.module is not layer.base:
            mix_in(layer.module, Unmergeable)


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def ancestors(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition(".")[0])
