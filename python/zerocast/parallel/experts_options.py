"""The keys of `expert_parallel`. DeepSpeed builds its own router and experts from them; here the model's own run."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

ACTING = ("enabled", "autoep_size", "use_grouped_mm", "validate_folding_routing", "moe_layer_pattern")
ALWAYS_SO = ("async_split_plan",)
# Each has DeepSpeed's default, which is never an error.
REFUSED: dict[str, tuple[Any, str]] = {
    "expert_tensor_parallel_size": (1, "an expert is never split; raise autoep_size instead"),
    "comm_backend": ("comm", "tokens travel by Zerocast's own all-to-all"),
    "load_balance_coeff": (None, "set output_router_logits and router_aux_loss_coef in the model's config instead"),
}
# Each has its default, and the names that models' configs have for it. These change the results.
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
DESCRIBING = dict.fromkeys(
    (
        *("preset_model", "router_pattern", "expert_pattern", "expert_w1", "expert_w2", "expert_w3"),
        *("num_experts_attr", "top_k_attr", "has_shared_experts"),
        *("shared_experts_pattern", "shared_experts_gate_pattern"),
    )
)
TUNING = {
    "disable_triton_grouped_mm": False,
    "combine_impl": "auto",
    "row_weighting_impl": "auto",
    "gate_up_impl": "separate",
    "overlap_weight_grad": False,
    "deferred_dw_flush_period": 1,
    "deferred_dw_rows_per_expert": 0,
    "comm_num_sm": 12,
    "comm_qp_margin": 4,
    "comm_max_tokens_per_rank": 0,
    "skip_recompute_combine": False,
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


def _warn_of_idle(section: dict[str, Any], defaults: dict[str, Any], reason: str) -> None:
    if idle := [key for key, default in defaults.items() if section.get(key) not in (None, default)]:
        warnings.warn(f"expert_parallel: no effect of {', '.join(idle)}, since {reason}", stacklevel=1)


def read_options(section: dict[str, Any]) -> Options:
    if unknown := section.keys() - {*ACTING, *ALWAYS_SO, *REFUSED, *ROUTING, *DESCRIBING, *TUNING}:
        raise ValueError(f"expert_parallel has no key {', '.join(sorted(unknown))}")
    for key, (default, reason) in REFUSED.items():
        if section.get(key) not in (None, default):
            raise ValueError(f"expert_parallel.{key} cannot be {section[key]!r}: {reason}")
    pattern = _typed(section, "moe_layer_pattern", str, None)
    try:
        layers = None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise ValueError(f"expert_parallel.moe_layer_pattern is no regular expression: {error}") from None
    describing = {key: None for key in DESCRIBING if not (layers and key == "expert_pattern")}
    _warn_of_idle(section, describing, "the model's own router, experts and shared experts run")
    _warn_of_idle(section, TUNING, "DeepSpeed's own kernels are not used")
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
