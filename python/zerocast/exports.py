"""What a checkpoint must say about its model, so that `zerocast checkpoint export` writes a folder that loads whole.

It runs on rank 0 alone, so it reads no weight. docs/checkpoints.md has the format."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

COMPILED, HIDDEN = "_orig_mod", ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
PEFT_PREFIX = "base_model.model."
CURE = "load the checkpoint and call save_pretrained"


class Refusal(Exception):
    """Why no folder would load whole, and the cure. The save goes on."""


def _is_a(value: object, package: str, kind: str) -> bool:
    """Imports nothing: no model is of a class whose package was never loaded."""
    return isinstance(value, getattr(sys.modules.get(package), kind, ()))


def _is_pretrained(module: nn.Module) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def _is_peft(module: nn.Module) -> bool:
    return _is_a(module, "peft.peft_model", "PeftModel")


def _adapted_layers(module: nn.Module) -> Iterator[str]:
    for path, layer in module.named_modules():
        if _is_peft(layer) or _is_a(layer, "peft.tuners.tuners_utils", "BaseTunerLayer"):
            yield path


def _owns_adapters(module: nn.Module) -> bool:
    """Also where they were injected, as by Transformers' `add_adapter`."""
    is_injected = "peft_config" in vars(module) and not _is_a(module, "peft.tuners.tuners_utils", "BaseTuner")
    return _is_peft(module) or (is_injected and any(_adapted_layers(module)))


def _without(name: str, *levels: str) -> str:
    return ".".join(level for level in name.split(".") if level not in levels)


def _prefix(path: str) -> str:
    """Of the state dict's names under the module at `path`."""
    return f"{shown}." if (shown := _without(path, *HIDDEN)) else ""


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    entries = module.state_dict(keep_vars=True).items()
    return {name: x.shape for name, x in entries if isinstance(x, Tensor) and not name.endswith("_extra_state")}


def _check_loads_by_own_names(model: Any, names: list[str]) -> None:
    """Transformers 5 converts a published checkpoint's keys and tensors as it loads, and would convert ours too."""
    loading = sys.modules.get("transformers.core_model_loading")
    if not loading:
        return
    from transformers.conversion_mapping import get_model_conversion_mapping

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    operations = {pattern: step.operations for step in converters for pattern in step.source_patterns}
    keys = dict.fromkeys((_without(name, COMPILED) for name in names), True)
    for key in keys:
        target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, keys)
        is_converted = any(not getattr(operation, "check_dims", False) for operation in operations.get(pattern, ()))
        if target in keys and (target != key or is_converted):
            raise Refusal(f"from_pretrained expects {key} in the form in which the model was published; {CURE}")


def _model_files(model: Any, names: list[str]) -> dict[str, object]:
    if getattr(model, "hf_quantizer", None):
        raise Refusal(f"the {type(model).__name__} is quantized, and an export is in fp32; {CURE}")
    _check_loads_by_own_names(model, names)
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    if not (model.can_generate() and getattr(model, "generation_config", None)):
        return {"config.json": config}
    return {"config.json": config, "generation_config.json": json.loads(model.generation_config.to_json_string())}


def _check_is_stored_as_trained(adapter: str, config: Any) -> None:
    """For these, PEFT would run a part of the model."""
    kind = config.peft_type
    is_table = kind == "PROMPT_TUNING" or (kind == "PREFIX_TUNING" and not config.prefix_projection)
    if (config.is_prompt_learning and not is_table) or (kind == "ADALORA" and config.rank_pattern):
        raise Refusal(f"PEFT computes what it saves of the adapter {adapter}, a {type(config).__name__}; {CURE}")


def _adapter_keys(model: Any, adapter: str, shapes: dict[str, torch.Size], with_embeddings: bool) -> dict[str, str]:
    """From PEFT's keys to the state dict's names. PEFT picks among empty stand-ins, which show where each came from."""
    from peft import get_peft_model_state_dict

    config = model.peft_config[adapter]
    _check_is_stored_as_trained(adapter, config)
    stand_ins = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *stand_ins.items())}
    # In this mode a prompt is its table, and not the result of a forward pass.
    mode, config.inference_mode = config.inference_mode, True
    try:
        chosen = get_peft_model_state_dict(model, dict(stand_ins), adapter, save_embedding_layers=with_embeddings)
    finally:
        config.inference_mode = mode
    for key, tensor in chosen.items():
        if names.get(id(tensor)) not in shapes:
            raise Refusal(f"PEFT computes {key} of the adapter {adapter} as it saves; {CURE}")
    return {key: names[id(tensor)] for key, tensor in chosen.items()}


def _has_new_vocabulary(base: Any) -> bool:
    """Asks only this machine's files, since a save must not wait for a network."""
    if not (_is_pretrained(base) and base.name_or_path):
        return False
    try:
        published = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return len({getattr(config.get_text_config(), "vocab_size", None) for config in (published, base.config)}) > 1


def _adapts_embeddings(base: Any) -> bool:
    return _is_pretrained(base) and any(
        path.rpartition(".")[2] in ("embed_tokens", "lm_head") for path in _adapted_layers(base)
    )


def _adapter_config(config: Any, base: nn.Module) -> str:
    values = config.to_dict() | {"inference_mode": True}
    values["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        values["auto_mapping"] = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return json.dumps(values, indent=2, sort_keys=True, default=sorted)  # it holds sets


def _running_statistics(model: nn.Module) -> set[str]:
    """They move in training even where the weights are frozen."""
    return {
        _prefix(path) + name
        for path, layer in model.named_modules()
        if getattr(layer, "track_running_stats", False)
        for name, _ in layer.named_buffers(recurse=False)
    }


def _adapter_note(model: Any, root: str, shapes: dict[str, torch.Size], names: Mapping[str, str]) -> dict[str, object]:
    base, prefix = (model.get_base_model(), "") if _is_peft(model) else (model, PEFT_PREFIX)
    base = getattr(base, COMPILED, base)

    def as_stored(keys: dict[str, str]) -> dict[str, str]:
        return {prefix + _without(key, COMPILED): root + name for key, name in keys.items()}

    is_resized, adapters, taken = _has_new_vocabulary(base), {}, set()
    for adapter, config in model.peft_config.items():
        keys = _adapter_keys(model, adapter, shapes, False)
        taken |= {names.get(root + name, root + name) for name in keys.values()}
        wider = _adapter_keys(model, adapter, shapes, True) if is_resized or _adapts_embeddings(base) else {}
        adapters["" if adapter == "default" or len(model.peft_config) == 1 else adapter] = {
            "config": _adapter_config(config, base),
            "keys": as_stored(wider if is_resized else keys),
            "optional": as_stored({key: name for key, name in wider.items() if key not in keys}),
        }
    statistics = _running_statistics(model)
    rest = [name for name in shapes if root + name in names or name in statistics]
    others = {name: name for name in rest if names.get(root + name, root + name) not in taken}
    return {"adapters": adapters, "base": as_stored(others)}


def _describe(module: nn.Module, names: Mapping[str, str]) -> tuple[dict[str, object], dict[str, object]]:
    """Further entries of export.json, and further attachments."""
    known = (item for item in module.named_modules() if _is_pretrained(item[1]) or _owns_adapters(item[1]))
    path, model = next(known, ("", None))
    root, shapes = _prefix(path), {} if model is None else _shapes(model)
    strangers = (names.keys() | _shapes(module).keys()) ^ {root + name for name in shapes}
    if model is not None and not strangers and _owns_adapters(model):
        return _adapter_note(model, root, shapes, names), {}
    if (layer := next(_adapted_layers(module), None)) is not None:
        stranger = f", as {min(strangers)} shows" if strangers else ""
        raise Refusal(f"{layer} has an adapter that is for only a part of the model{stranger}; {CURE} on that part")
    if model is not None and not strangers:
        return {"root": root}, _model_files(model, list(shapes))
    if model is not None and hasattr(getattr(module, "config", None), "to_json_string"):
        raise Refusal(
            f"{min(strangers)} is outside the {type(model).__name__}, so from_pretrained would lose it; {CURE}"
        )
    return {}, {}


def export_files(module: nn.Module, names: Mapping[str, str]) -> dict[str, object]:
    """Attachments, as JSON values. `names` maps each name of the state dict that the runtime holds to its tensor."""
    try:
        note, files = _describe(module, names)
    except Refusal as refusal:
        note, files = {"refusal": str(refusal)}, {}
    except Exception as error:  # in another library's code; it must not cost the checkpoint
        note, files = {"refusal": f"the save could not describe the model ({error!r}); {CURE}"}, {}
    aliases = {name: tensor for name, tensor in names.items() if name != tensor}
    return {"export.json": {"tensors": dict(names), "aliases": aliases} | note} | files
