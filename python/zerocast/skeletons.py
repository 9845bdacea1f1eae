"""Any optimizer's state as its tensors and a skeleton of plain values, which ranks compare and checkpoints hold."""

from __future__ import annotations

import collections
import enum
import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

Skeleton = tuple[Any, ...]
SCALARS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.Size)
MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": collections.OrderedDict}
SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def packages_of(optimizer: object) -> set[str]:
    """Those that define it. Only their classes count as part of its state."""
    return {package_of(kind) for kind in type(optimizer).__mro__} - {"builtins", "abc", "typing", "torch", __package__}


def take_apart(value: Any, tensors: list[Tensor], packages: Collection[str]) -> Skeleton:
    """Appends to `tensors`. It raises TypeError for what only a pickle could hold."""

    def inner(item: Any) -> Skeleton:
        return take_apart(item, tensors, packages)

    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in SCALARS:
        return "value", value
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and package_of(kind) in packages:
        names, context = value.__tensor_flatten__()
        fields = {name: getattr(value, name) for name in names}
        return "subclass", kind.__module__, kind.__qualname__, inner((fields, context, value.shape, value.stride()))
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, dict):
        name = kind.__name__ if kind.__name__ in MAPPINGS else "dict"
        return name, *((inner(key), inner(item)) for key, item in value.items())
    if kind in SEQUENCES.values():
        return kind.__name__, *map(inner, sorted(value, key=repr) if kind is set else value)
    if kind is collections.deque:
        return "deque", value.maxlen, inner(list(value))
    if kind is torch.device:
        return "device", value.type
    if kind is torch.Generator:
        return "generator", inner(value.device), bytes(value.get_state().tolist())
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        return ("value", value.item()) if value.ndim == 0 else ("array", str(value.dtype), value.tolist())
    if isinstance(value, enum.Enum) and package_of(kind) in packages:
        return "enum", kind.__module__, kind.__qualname__, value.name
    if package_of(kind) in packages and hasattr(value, "__dict__"):
        return "object", kind.__module__, kind.__qualname__, inner(vars(value))
    raise TypeError(f"its state has a {kind.__name__}, which a checkpoint cannot hold")


def _find_class(module: str, name: str, packages: Collection[str]) -> Any:
    """It imports nothing, so that a checkpoint cannot choose what runs."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type) or package_of(found) not in packages:
        raise ValueError(f"the state has a {module}.{name}, which is no class of this optimizer's package")
    return found


def put_together(skeleton: Skeleton, tensors: Sequence[Tensor], packages: Collection[str], device: torch.device) -> Any:
    """`device` stands for any but the CPU."""

    def inner(item: Skeleton) -> Any:
        return put_together(item, tensors, packages, device)

    kind, *parts = skeleton
    if kind in MAPPINGS:
        return MAPPINGS[kind]((inner(key), inner(item)) for key, item in parts)
    if kind in SEQUENCES:
        return SEQUENCES[kind](map(inner, parts))
    match kind:
        case "value":
            return parts[0]
        case "tensor":
            return tensors[parts[0]]
        case "deque":
            return collections.deque(inner(parts[1]), parts[0])
        case "device":
            return torch.device("cpu") if parts[0] == "cpu" else device
        case "generator":
            state = torch.frombuffer(bytearray(parts[1]), dtype=torch.uint8)
            return torch.Generator(inner(parts[0])).set_state(state)
        case "array":
            return sys.modules["numpy"].array(parts[1], parts[0])
        case "enum":
            return _find_class(parts[0], parts[1], packages)[parts[2]]
        case "subclass":
            return _find_class(parts[0], parts[1], packages).__tensor_unflatten__(*inner(parts[2]))
    made = object.__new__(_find_class(parts[0], parts[1], packages))
    vars(made).update(inner(parts[2]))
    return made
