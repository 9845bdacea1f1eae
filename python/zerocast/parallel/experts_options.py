"""The keys of `expert_parallel` that the runtime passes on. It notes or refuses the others itself."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# DeepSpeed builds its own router and experts from these. Each has its default, and its names in models' configs.
ROUTING: dict[str, tuple[Any, tuple[str, ...]]] = {
    "top_k": ("auto", ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")),
    "route_norm": (None, ("norm_topk_prob",)),
    "route_scale": (1.0, ("routed_scaling_factor",)),
    "routed_scaling_factor": ("auto", ("routed_scaling_factor",)),
    "score_func": ("auto", ("scoring_func",)),
    "num_expert_groups": (None, ("n_group",)),
    "num_limited_groups": (None, ("topk_group",)),
    "score_apply": ("auto", ()),
    "expert_activation": (None, ()),
}


@dataclass(frozen=True)
class Options:
    groups_products: bool = True
    validates_routing: bool = False
    layers: re.Pattern[str] | None = None  # the modules around the experts, in place of the model's plan
    experts_name: str = "experts"  # within each of those


def _typed(section: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    if (value := section.get(key)) is not None and not isinstance(value, kind):
        raise ValueError(f"expert_parallel.{key} is {value!r}; it must be a {kind.__name__}")
    return default if value is None else value


def read_options(section: dict[str, Any]) -> Options:
    pattern = _typed(section, "moe_layer_pattern", str, None)
    try:
        layers = None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise ValueError(f"expert_parallel.moe_layer_pattern is no regular expression: {error}") from None
    if not layers and section.get("expert_pattern") not in (None, "experts"):
        raise ValueError("expert_parallel.expert_pattern needs moe_layer_pattern, or else the model's plan decides")
    return Options(
        _typed(section, "use_grouped_mm", bool, True),
        _typed(section, "validate_folding_routing", bool, False),
        layers,
        _typed(section, "expert_pattern", str, "experts"),
    )


def _own_value(key: str, config: Any) -> Any:
    """What the model does, in the key's terms. None if its config does not say."""
    if key == "score_apply":
        return "post"  # Transformers' experts interface weights the outputs
    if key == "expert_activation":
        return {"silu": "swiglu", "gelu_pytorch_tanh": "geglu_tanh"}.get(getattr(config, "hidden_act", ""))
    return next((value for name in ROUTING[key][1] if (value := getattr(config, name, None)) is not None), None)


def check_routing(section: dict[str, Any], configs: Iterable[Any]) -> None:
    """A key that would change the model's results is accepted only where the model does that already."""
    for config in configs:
        for key, (default, _) in ROUTING.items():
            if (value := section.get(key)) not in (None, default) and value != (own := _own_value(key, config)):
                has = "the model's config does not confirm that" if own is None else f"the model has {own!r}"
                raise ValueError(
                    f"expert_parallel.{key} is {value!r}, but {has}. The model's own router and experts run here, so "
                    "leave the key out, and make any change in the model's config"
                )
