"""DeepSpeed's leaf modules: each is one unit, whatever is inside it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .placement import placement_of
from .units import is_leaf


def z3_leaf_module(model: nn.Module) -> bool:
    return is_leaf(model)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if is_leaf(module)]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    """An engine that has the module already makes a new plan at its next pass."""
    if is_leaf(model) != flag:
        vars(model)["_z3_leaf"] = flag
        for parameter in model.parameters():
            if state := getattr(getattr(placement_of(parameter), "home", None), "state", None):
                state.planner.has_other_leaves = True


def _is_of_class(kind: type | str, _: str, module: nn.Module) -> bool:
    if not isinstance(kind, str):
        return isinstance(module, kind)
    own = type(module)
    return kind in (own.__name__, f"{own.__module__}.{own.__name__}", f"{own.__module__}.{own.__qualname__}")


# By the config's key: whether an entry means the module of this name.
MATCHERS: dict[str, Callable[[Any, str, nn.Module], bool]] = {
    "classes": _is_of_class,
    "names": lambda wanted, name, _: name == wanted,
    "name_suffixes": lambda suffix, name, _: name.endswith(suffix),
}


def _mark(model: nn.Module, key: str, entries: Any, flag: bool, must_find: bool) -> tuple[list[nn.Module], list[Any]]:
    """Returns the modules, and the entries that mean none. Of classes, one that the model has is enough."""
    named = list(model.named_modules())
    found = {
        entry: [module for name, module in named if MATCHERS[key](entry, name, module)]
        for entry in ([entries] if isinstance(entries, str | type) else entries)
    }
    leaves = list(dict.fromkeys(module for modules in found.values() for module in modules))
    missing = [entry for entry, modules in found.items() if not modules]
    if must_find and (not leaves if key == "classes" else missing):
        raise ValueError(f"the model has no module of the {key.replace('_', ' ')} {missing}")
    for leaf in leaves:
        set_z3_leaf_module(leaf, flag)
    return leaves, missing


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, "classes", leaf_module_classes, True, raise_if_not_found)[0]


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark(model, "classes", leaf_module_classes, False, raise_if_not_found)[0]


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Iterable[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark(model, "names", module_names, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Iterable[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark(model, "name_suffixes", module_name_suffixes, flag, raise_if_not_found)


def mark_as_configured(model: nn.Module, config: dict[str, Any]) -> None:
    for key, entries in config["zero_optimization"].get("leaf_module", {}).items():
        if missing := _mark(model, key, entries, flag=True, must_find=False)[1]:
            warnings.warn(f"zero_optimization.leaf_module.{key} has {missing}, which the model lacks", stacklevel=1)
