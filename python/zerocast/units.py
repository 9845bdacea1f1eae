"""Cuts a module into the units that stage 3 gathers as a whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import Tensor, nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def is_leaf(module: nn.Module) -> bool:
    return vars(module).get("_z3_leaf", False)


def external_parameters(module: nn.Module) -> list[nn.Parameter]:
    return vars(module).get("_zerocast_external", [])


def _unit_modules(module: nn.Module, path: str, classes: Collection[str]) -> Iterator[tuple[str, nn.Module]]:
    """The modules of the named classes; without names, the members of the outermost lists of layers."""
    for name, child in () if is_leaf(module) else module.named_children():
        is_layer = isinstance(module, CONTAINERS) and type(child).forward is not nn.Module.forward
        is_unit = is_leaf(child) or (type(child).__name__ in classes if classes else is_layer)
        if is_unit:
            yield path + name, child
        if classes or not is_unit:
            yield from _unit_modules(child, f"{path}{name}.", classes)


def find_units(
    root: nn.Module, classes: Collection[str], is_wanted: Callable[[Tensor], bool] = Tensor.is_floating_point
) -> dict[str, dict[str, nn.Parameter]]:
    """Each parameter goes to the innermost unit around all its uses. The root, named "", has the rest."""
    if unknown := set(classes) - {type(module).__name__ for module in root.modules()}:
        raise ValueError(f"unit_classes names {', '.join(sorted(unknown))}, but the model has no such module")
    paths = ["", *(path for path, _ in _unit_modules(root, "", classes))]
    units: dict[str, dict[str, nn.Parameter]] = {path: {} for path in paths}
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in root.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for path, module in root.named_modules(remove_duplicate=False):
        for parameter in external_parameters(module):
            names.get(parameter, []).append(f"{path}.")
    for parameter, uses in names.items():
        if not is_wanted(parameter):
            continue
        path = uses[0]
        while path and not (path in units and all(use.startswith(f"{path}.") for use in uses)):
            path = path.rpartition(".")[0]
        units[path][uses[0]] = parameter
    return {path: parameters for path, parameters in units.items() if parameters}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name) for name in value.__dataclass_fields__])
