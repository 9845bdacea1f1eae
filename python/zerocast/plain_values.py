"""A host's state as JSON and tensors, so that loading it runs no code."""

from __future__ import annotations

import argparse
import collections
import math
import pathlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

MAX_DEPTH = 64
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset, "list": list}


def encode(value: Any, tensors: list[Tensor], where: str, depth: int = 0) -> Any:
    """Whatever JSON lacks becomes {kind: contents}. Tensors and arrays are appended to `tensors`."""

    def inner(item: Any, key: object) -> Any:
        return encode(item, tensors, f"{where}[{key!r}]", depth + 1)

    numpy = sys.modules.get("numpy")
    if depth > MAX_DEPTH:
        raise ValueError(f"{where[:200]} is nested more than {MAX_DEPTH} deep")
    if numpy and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) or (numpy and isinstance(value, numpy.ndarray)):
        tensors.append(value if isinstance(value, Tensor) else torch.from_numpy(value.copy()))
        return {"tensor" if isinstance(value, Tensor) else "array": len(tensors) - 1}
    for kind, mapping in _MAPPINGS.items():
        if isinstance(value, mapping):
            return {kind: [[inner(key, key), inner(item, key)] for key, item in value.items()]}
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            return {kind: [inner(item, index) for index, item in enumerate(value)]}
    if isinstance(value, argparse.Namespace):
        return {"namespace": encode(vars(value), tensors, where, depth + 1)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, pathlib.PurePath | torch.dtype | torch.device):
        return {"path" if isinstance(value, pathlib.PurePath) else type(value).__name__: str(value)}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which only a pickle could hold; pass plain values or tensors"
    )


def decode(value: Any, tensor_at: Callable[[int], Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, tensor_at): decode(item, tensor_at) for key, item in contents})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind]([decode(item, tensor_at) for item in contents])
    makers: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tensor": tensor_at,
        "array": lambda number: tensor_at(number).numpy(),
        "namespace": lambda fields: argparse.Namespace(**decode(fields, tensor_at)),
        "bytes": bytes.fromhex,
        "path": pathlib.Path,
        "device": torch.device,
        "dtype": lambda name: {str(known): known for known in vars(torch).values() if isinstance(known, torch.dtype)}[
            name
        ],
    }
    return makers[kind](contents)
