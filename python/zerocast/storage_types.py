"""Which tensors an engine holds, and in which type."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._library import WEIGHT_DTYPES

BUFFER_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PACKED = "_zerocast_packed"  # marks the codes and scales of a quantized layer that is ready for sharding


def is_packed(parameter: Tensor) -> bool:
    """Whether it holds codes or their scales, whatever its type says."""
    return hasattr(parameter, "quant_state") or hasattr(parameter, PACKED) or parameter.itemsize < 2


def is_stored(parameter: Tensor, dtype: torch.dtype) -> bool:
    """Whether the runtime can keep it in this type."""
    return dtype in WEIGHT_DTYPES or (hasattr(parameter, PACKED) and dtype.itemsize == 1 and parameter.numel() % 2 == 0)


def as_stored(shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Size, torch.dtype]:
    """The runtime has no weights of one byte. It keeps every bit of a frozen tensor, so it takes them in pairs."""
    shape = torch.Size(shape)
    return (torch.Size([shape.numel() // 2]), torch.bfloat16) if dtype.itemsize == 1 else (shape, dtype)


def kept_in_fp32(root: nn.Module, dtype: torch.dtype) -> Callable[[str], bool]:
    """By Transformers' two lists: the strict one holds under both 16-bit types, and the other under fp16."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    patterns = [
        re.escape(f"{path}." if path else "") + ".*" + part.replace("*", ".*")
        for path, module in root.named_modules()
        for name in lists
        for part in getattr(module, name, None) or ()
    ]
    return lambda name: dtype != torch.float32 and any(re.match(pattern, name) for pattern in patterns)


class StorageTypes:
    """A config's 16-bit type is a request to cast. Without one, every tensor keeps the type that it has."""

    def __init__(self, root: nn.Module, dtype: torch.dtype) -> None:
        self.root, self.dtype, self.is_kept = root, dtype, kept_in_fp32(root, dtype)

    def of(self, name: str, parameter: Tensor) -> torch.dtype:
        if self.dtype == torch.float32 or is_packed(parameter) or not parameter.is_floating_point():
            return parameter.dtype
        return torch.float32 if self.is_kept(name) else self.dtype

    def place_buffers(self, device: torch.device, config: dict[str, Any]) -> None:
        # Rounding a buffer, such as rotary frequencies, changes the model. But batch norm's kernels take one type.
        asked = BUFFER_DTYPES.get(config["data_types"].get("buffer_dtype"))
        for path, module in self.root.named_modules():
            is_norm = hasattr(module, "running_mean") and self.dtype != torch.float32
            for name, buffer in module.named_buffers(path, recurse=False):
                dtype = torch.float32 if self.is_kept(name) else asked or (self.dtype if is_norm else None)
                buffer.data = buffer.data.to(device, dtype if buffer.is_floating_point() else None)


def can_hold(name: str, parameter: Any, dtype: torch.dtype, is_trained: bool) -> bool:
    """What an engine cannot hold stays as it is, on every rank, provided that nobody wants it trained."""
    if parameter.is_meta:
        raise ValueError(f"{name} is on the meta device, and has no values; load them, or build under zero.Init")
    if nn.parameter.is_lazy(parameter):
        raise ValueError(f"{name} has no shape yet; run the model once before initialize")
    kind = getattr(type(parameter), "plain_class", type(parameter))
    is_dense = parameter.layout == torch.strided and (kind is Tensor or issubclass(kind, nn.Parameter))
    if is_trained and dtype not in WEIGHT_DTYPES:
        raise ValueError(
            f"{name} is {dtype}, and an engine trains only float32, bfloat16 and float16; cast it, keep its real and "
            "imaginary parts in a real tensor, or freeze it"
        )
    if is_trained and not is_dense:
        raise ValueError(
            f"{name} is a {kind.__name__} of layout {parameter.layout}; only a dense tensor can be trained"
        )
    return is_dense and is_stored(parameter, dtype)
