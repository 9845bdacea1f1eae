"""From the config's `tensor_parallel` section and the model's own plan to one rule for each layer."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from .plans import is_wrapped, plain_path, styles_of
from .tensor_quantized import matrix_shape

SECTION = "tensor_parallel"
WHOLE, PARTIAL = "replicate", "replicated_with_grad_allreduce"
# Several of Transformers' styles come to the same here, where activations between blocks are always whole.
SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_rowwise": "rowwise",
    "local_params": WHOLE,
    "sequence_parallel": WHOLE,
}
COLUMNS = frozenset(["colwise", "unit_colwise", "packed_colwise"])
ROWS = frozenset(["rowwise", "packed_rowwise"])
# These take a whole input and give a whole output, so such a layer may also stay whole.
STANDALONE = frozenset(["colwise_gather_output", "rowwise_split_input", "embedding_rowwise", "embedding_colwise"])
STYLES = COLUMNS | ROWS | STANDALONE | {WHOLE, PARTIAL, "mla_kv_a_proj", "all_reduce", "moe_tp_experts"}

_MLP = r"mlp\.(shared_experts\.|experts\.\d+\.)?"
_LLAMA = {
    r"self_attn\.[qkv]_proj": "colwise",
    r"self_attn\.o_proj": "rowwise",
    _MLP + "(gate|up)_proj": "colwise",
    _MLP + "down_proj": "rowwise",
}
PRESETS = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "mixtral": _LLAMA | {r"experts\.\d+\.w[13]": "colwise", r"experts\.\d+\.w2": "rowwise"},
    "deepseek_v2": _LLAMA | {r"self_attn\.(q|kv)_b_proj": "colwise", r"self_attn\.kv_a_proj_with_mqa": "mla_kv_a_proj"},
    "phi3": _LLAMA | {r"self_attn\.qkv_proj": "qkv", r"mlp\.gate_up_proj": "packed_colwise"},
    "bloom": {"query_key_value|dense_h_to_4h": "colwise", r"self_attention\.dense|dense_4h_to_h": "rowwise"},
}
PARTITION_KEYS = frozenset(
    ["layer_specs", "use_default_specs", "strict_mode", "lm_head_patterns", "embedding_partition_dim", "tp_size"]
)
SPEC_KEYS = frozenset(
    ["patterns", "partition_type", "shape", "partition_dim", "model_types", "gather_output", "grad_allreduce"]
)


@dataclass(frozen=True)
class Rule:
    style: str
    sections: tuple[int, ...] = ()
    source: str = "plan"  # or "preset", or "spec"


def base_of(module: nn.Module) -> nn.Module:
    """The layer within PEFT's adapters."""
    while (inner := module._modules.get("base_layer")) is not None:
        module = inner
    return module


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers keep their weights as (inputs, outputs)."""
    return type(module).__name__ == "Conv1D"


def _check_keys(given: Any, known: frozenset[str], where: str) -> None:
    if not isinstance(given, dict):
        raise ValueError(f"{where} must be an object, and is {given!r}")
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"{where} has no key {unknown[0]}; it has {', '.join(sorted(known))}")


class Settings:
    """The keys that the runtime passes on unread, checked."""

    def __init__(self, section: dict[str, Any], degree: int) -> None:
        section = {key: value for key, value in section.items() if value is not None}
        partition = section.get("partition_config", {})
        _check_keys(partition, PARTITION_KEYS, f"{SECTION}.partition_config")
        if (size := partition.get("tp_size", 1)) not in (1, degree):
            raise ValueError(f"{SECTION}.partition_config.tp_size is {size}, but autotp_size is {degree}")
        self.parallel_head: bool | None = section.get("vocab_parallel_lm_head")
        self.parallel_embedding: bool | None = section.get("vocab_parallel_embedding")
        self.preset: str = str(section.get("preset_model", "")).lower()
        if self.preset and self.preset not in PRESETS:
            raise ValueError(
                f"{SECTION}.preset_model is {self.preset!r}; there are {', '.join(PRESETS)}, and partition_config "
                "describes any other model"
            )
        self.uses_defaults: bool = partition.get("use_default_specs", True)
        self.is_strict: bool = partition.get("strict_mode", False)
        self.head_names: list[str] = partition.get("lm_head_patterns", ["lm_head", "embed_out"])
        self.embedding_dim: int = partition.get("embedding_partition_dim", 1)
        if self.embedding_dim not in (0, 1):
            raise ValueError(f"{SECTION}.partition_config.embedding_partition_dim is {self.embedding_dim}, not 0 or 1")
        self.specs: list[dict[str, Any]] = partition.get("layer_specs", [])
        for number, spec in enumerate(self.specs):
            _check_spec(spec, f"{SECTION}.partition_config.layer_specs[{number}]")


def _kind_of(spec: dict[str, Any]) -> str:
    return str(spec.get("partition_type", "column")).lower()


def _check_spec(spec: Any, where: str) -> None:
    _check_keys(spec, SPEC_KEYS, where)
    if (kind := _kind_of(spec)) not in ("column", "row", "skip"):
        raise ValueError(f"{where}.partition_type is {kind!r}; it must be column, row or skip")
    for key, needed in {"gather_output": "column", "grad_allreduce": "skip"}.items():
        if spec.get(key) and kind != needed:
            raise ValueError(f"{where}.{key} goes with the partition_type {needed}, not with {kind}")
    if not isinstance(patterns := spec.get("patterns"), list) or not patterns:
        raise ValueError(f"{where}.patterns must be a list of regular expressions")
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(f"{where}.patterns has {pattern!r}, which is no regular expression: {error}") from None


def _sections(spec: dict[str, Any], layer: Any, path: str) -> tuple[int, ...]:
    """DeepSpeed's `shape` views a weight with the packed parts apart."""
    dim = int(_kind_of(spec) == "row")
    length, shape, named = matrix_shape(layer)[dim ^ is_transposed(layer)], spec.get("shape"), spec.get("partition_dim")
    if shape and len(shape) == 3 and named == 1 and not dim and isinstance(shape[0], int) and shape[0] > 0:
        parts = shape[0]
    elif named in (None, dim) and (not shape or len(shape) == 2):
        parts = shape[dim] if shape else -1
    else:
        raise ValueError(
            f"{SECTION}: the spec for {path} has the shape {shape} and the partition_dim {named}, but a "
            f"{_kind_of(spec)} layer is cut along dimension {dim} of (outputs, inputs)"
        )
    if parts in (-1, length):
        return ()
    sections = tuple(parts) if isinstance(parts, list) else (length // max(parts, 1),) * parts
    if sum(sections) != length:
        raise ValueError(f"{SECTION}: the shape {shape} does not fit {path}, which is {list(matrix_shape(layer))}")
    return sections


def _rule_of_spec(spec: dict[str, Any], settings: Settings, module: nn.Module | None, path: str) -> Rule:
    kind, layer = _kind_of(spec), module and base_of(module)
    if kind == "skip":
        return Rule(PARTIAL if spec.get("grad_allreduce") else WHOLE, source="spec")
    if isinstance(layer, nn.Embedding):
        return Rule("embedding_colwise" if settings.embedding_dim else "embedding_rowwise", source="spec")
    if layer is None or not (isinstance(layer, nn.Linear) or is_transposed(layer)):
        raise ValueError(
            f"{SECTION}: a {kind} spec matches {path}, which is neither a linear layer nor an embedding; narrow its "
            "patterns (Transformers' experts are split without a spec)"
        )
    if spec.get("gather_output"):
        return Rule("colwise_gather_output", source="spec")
    return Rule("rowwise" if kind == "row" else "colwise", _sections(spec, layer, path), "spec")


def _layers_and_parameters(model: nn.Module) -> dict[str, nn.Module | None]:
    """The modules with a weight, as PEFT's outermost wrappers, and the parameters that are of no such module."""
    found: dict[str, nn.Module | None] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if is_wrapped(path) or re.search(r"(^|\.)lora_", path):
            continue
        copied = module._modules.get("original_module")
        own = [name for name, its in base_of(copied or module)._parameters.items() if its is not None]
        if "weight" in own:
            found[path] = module
        else:
            prefix = next(inner for inner, its in module.named_modules(prefix=path) if its is base_of(copied or module))
            found |= dict.fromkeys(f"{prefix}.{name}".lstrip(".") for name in own)
    return found


def _spec_for(settings: Settings, name: str, model_type: str) -> dict[str, Any] | None:
    for spec in settings.specs:
        is_for_model = not spec.get("model_types") or model_type in map(str.lower, spec["model_types"])
        if is_for_model and any(re.match(pattern, name) for pattern in spec["patterns"]):
            return spec
    return None


def _rule_of_preset(preset: str, model: nn.Module, path: str) -> Rule | None:
    for pattern, style in PRESETS.get(preset, {}).items():
        if re.search(rf"(^|\.)({pattern})$", plain_path(path)):
            if style != "qkv":
                return Rule(style, source="preset")
            attention: Any = model.get_submodule(path.rpartition(".")[0])
            heads = attention.config.num_attention_heads, *[attention.config.num_key_value_heads] * 2
            return Rule("colwise", tuple(count * attention.head_dim for count in heads), "preset")
    return None


def rules_for(model: nn.Module, settings: Settings) -> dict[str, Rule]:
    """By the path of a module or parameter. The first spec that matches wins, then the preset, then the plan."""
    rules = {}
    layers = _layers_and_parameters(model)
    for path, style in styles_of(model, "tp").items():
        if (style := SYNONYMS.get(style, style)) not in STYLES:
            raise ValueError(f"{SECTION}: the model's plan gives {path} the style {style!r}, which is not supported")
        # These two say what else a split attention needs, whoever asks for the split.
        if settings.uses_defaults or style in (PARTIAL, "mla_kv_a_proj"):
            owner, _, name = plain_path(path).rpartition(".")
            rules[owner if name in ("weight", "bias") and owner in layers else path] = Rule(style)
    model_type = str(getattr(getattr(model, "config", None), "model_type", "")).lower()
    for path, module in layers.items():
        name = plain_path(path) + (".weight" if module else "")
        if spec := _spec_for(settings, name, model_type):
            rule = _rule_of_spec(spec, settings, (module and module._modules.get("original_module")) or module, path)
            is_kept = rule.style == WHOLE and path in rules and rules[path].style == "mla_kv_a_proj"
            rules[path] = rules[path] if is_kept else rule
        elif module and settings.uses_defaults and (preset := _rule_of_preset(settings.preset, model, path)):
            rules[path] = preset
        if settings.is_strict and path not in rules and module and isinstance(base_of(module), nn.Linear):
            raise ValueError(f"{SECTION}.partition_config.strict_mode is set, and nothing says how to split {path}")
    return rules
