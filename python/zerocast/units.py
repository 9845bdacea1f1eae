"""Cuts a module into the units that stage 3 gathers as a whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
ROOT = ""
SMALL_ELEMENTS = 1 << 20  # gathering fewer costs little more than its launch

Units = dict[str, dict[str, nn.Parameter]]


def is_leaf(module: nn.Module) -> bool:
    return vars(module).get("_z3_leaf", False)


def external_parameters(module: nn.Module) -> list[nn.Parameter]:
    return vars(module).get("_zerocast_external", [])


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def read_by(module: nn.Module) -> list[nn.Parameter]:
    """The parameters that its own forward uses, as far as its structure tells. Those of a ParameterList count."""
    lists = [parameter for child in module.children() if not has_forward(child) for parameter in read_by(child)]
    return [*module.parameters(recurse=False), *external_parameters(module), *lists]


def _unit_modules(module: nn.Module, path: str, classes: Collection[str]) -> Iterator[tuple[str, nn.Module]]:
    """The modules of the named classes; without names, the members of the outermost lists of layers."""
    for name, child in () if is_leaf(module) else module.named_children():
        is_layer = isinstance(module, CONTAINERS) and has_forward(child)
        is_unit = is_leaf(child) or (type(child).__name__ in classes if classes else is_layer)
        if is_unit:
            yield path + name, child
        if classes or not is_unit:
            yield from _unit_modules(child, f"{path}{name}.", classes)


def find_layers(
    root: nn.Module, classes: Collection[str], is_wanted: Callable[[Tensor], bool] = Tensor.is_floating_point
) -> Units:
    """Each parameter goes to the innermost layer around all its uses. ROOT has the rest."""
    if unknown := set(classes) - {type(module).__name__ for module in root.modules()}:
        raise ValueError(f"unit_classes names {', '.join(sorted(unknown))}, but the model has no such module")
    paths = [ROOT, *(path for path, _ in _unit_modules(root, "", classes))]
    units: Units = {path: {} for path in paths}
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


def _ancestors(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition(".")[0])


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _group_owners(root: nn.Module, layers: Units) -> list[dict[str, list[nn.Parameter]]]:
    """The layers, each alone, and between them groups of the modules that read ROOT's parameters.

    A group has at most one large module. A parameter that is in use while layers run is in none.
    """
    rest = set(layers.get(ROOT, {}).values())
    around_layers = {ROOT, *(outer for path in layers for outer in _ancestors(path))}
    reads: dict[str, list[nn.Parameter]] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        is_with_layers = path in around_layers or any(its and its in layers for its in (path, *_ancestors(path)))
        if not path or has_forward(module) or path in layers:
            reads[path] = read_by(module)
            rest.difference_update(reads[path] if is_with_layers else ())
    groups: list[dict[str, list[nn.Parameter]]] = [{}]
    has_large = False
    for path, parameters in reads.items():
        if path and path in layers:
            groups += [{path: []}, {}]
            has_large = False
        elif own := [parameter for parameter in parameters if parameter in rest]:
            is_large = _size(own) >= SMALL_ELEMENTS
            groups += [{}] * (is_large and has_large)
            groups[-1][path], has_large = own, has_large or is_large
    return [group for group in groups if group]


def find_units(root: nn.Module, layers: Units) -> Units:
    """In the order of the modules: the layers, and around them units such as the embedding and the head.

    Each has the path of its largest module. One whose largest parameter is tied joins the unit that has it already.
    """
    if is_leaf(root):
        return layers
    names = {parameter: name for name, parameter in layers.get(ROOT, {}).items()}
    units: Units = {}
    unit_of: dict[nn.Parameter, str] = {}
    for group in _group_owners(root, layers):
        path = max(group, key=lambda its: _size(group[its]))
        if path in layers:
            units[path] = layers[path]
            continue
        path = unit_of.get(max(group[path], key=Tensor.numel), path)
        for parameter in itertools.chain(*group.values()):
            units.setdefault(unit_of.setdefault(parameter, path), {})[names[parameter]] = parameter
    rest = {name: parameter for parameter, name in names.items() if parameter not in unit_of}
    return {ROOT: rest} | units if rest else units


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name) for name in value.__dataclass_fields__])
