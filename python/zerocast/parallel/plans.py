"""The plans that Transformers' models carry, which say how each layer may be split."""

from __future__ import annotations

import re
from typing import Literal

from torch import nn

# PEFT moves a layer, or copies of it, under these names.
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_NUMBER = re.compile(r"\.\d+(?=\.|$)")


def plain_path(path: str) -> str:
    """The path that a module or parameter had before PEFT wrapped it."""
    return _WRAPPED.sub("", f".{path}")[1:]


def styles_of(model: nn.Module, kind: Literal["tp", "ep"]) -> dict[str, str]:
    """The style of each module and parameter that a plan names, by its path in `model`.

    Where PEFT has wrapped a module, the path is the outermost wrapper's. A parameter's path is its real one.
    """
    rules = _rules_of_models(model, kind)
    layer_rules = {} if rules else _rules_of_layers(model, kind)
    modules = [path for path, _ in model.named_modules(remove_duplicate=False) if not is_wrapped(path)]
    styles = {}
    for path in (*modules, *(path for path, _ in model.named_parameters(remove_duplicate=False))):
        name = _generic(path)
        style = rules.get(name) or next((style for end, style in layer_rules.items() if name.endswith(end)), None)
        if style:
            styles[path] = style
    return styles


def is_wrapped(path: str) -> bool:
    """Whether it is the path of a layer that PEFT has put within a wrapper."""
    return any(found.end() == len(path) + 1 for found in _WRAPPED.finditer(f".{path}"))


def _generic(path: str) -> str:
    return _NUMBER.sub(".*", f".{plain_path(path)}")


def _rules_of_models(model: nn.Module, kind: str) -> dict[str, str]:
    # PEFT's wrappers pass unknown attributes on to the model, and would seem to have its plan.
    plan = vars(model).get(f"_{kind}_plan", getattr(type(model), f"_{kind}_plan", None))
    if plan:
        # It includes the plans of the models within, but for the rules that its user has taken out.
        return {_generic(name): style for name, style in plan.items()}
    return {
        _generic(child_name + name): style
        for child_name, child in model.named_children()
        for name, style in _rules_of_models(child, kind).items()
    }


def _rules_of_layers(model: nn.Module, kind: str) -> dict[str, str]:
    """For a layer outside its model, as in a pipeline: what its config's plan says of every layer."""
    if any(hasattr(type(module), f"_{kind}_plan") for module in model.modules()):
        return {}
    rules: dict[str, str] = {}
    for module in model.modules():
        plan = getattr(vars(module).get("config"), f"base_model_{kind}_plan", None) or {}
        rules |= {name.split(".*", 1)[1]: style for name, style in plan.items() if ".*." in name}
    return rules
