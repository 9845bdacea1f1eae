"""The runtime's sentences name functions of zerocast.h. A script's author knows the calls that lead to them."""

from __future__ import annotations

import re
from collections.abc import Iterable

WHOLE_TENSORS = "a read or write of whole tensors"
COLLECTIVE = "a call that all ranks make"
LOOP = "the forward or backward pass"
# The first pattern that matches all of a name after `zc_` counts.
USERS_NAMES = {
    "step|await_update|report_loss|report_work": "engine.step",
    "zero_grads": "zero_grad",
    "grad_.*|end_backward|backward_seed": "the backward pass",
    "acquire|release|weights|pass_.*": LOOP,
    "(train|eval)_batch|(save|load)_checkpoint|(offload|reload)_states|empty_partition_cache": "engine.{}",
    "recover|hand_over": "engine.recover",
    "snapshot": "the snapshot for zerocast.recovery",
    "await_checkpoint": "engine.wait_for_checkpoint",
    "loaded_attachment": "engine.load_checkpoint",
    "set_boundary": "engine.set_gradient_accumulation_boundary",
    "set_batch": "engine.set_train_batch_size",
    "[gs]et_lr|set_decays": "the optimizer's param_groups",
    "tensors?_(read|write)|[gs]et_tensor_counts": WHOLE_TENSORS,
    "engine_destroy": "engine.destroy",
    "engine_memory": "engine.memory",
    "engine_figures": "engine.figures",
    "world_join": "init_distributed",
    "world_leave": "shutdown",
    "collective_.*": "a collective of torch.distributed",
    "barrier|broadcast|all_reduce|device_.*": COLLECTIVE,
    "model_set_layers": "PipelineModule",
    "model_tie": "TiedLayerSpec",
    "engine_new|config_.*|model_.*": "initialize",
}
# What makes sense only to a C program.
ADVICE = {
    "`engine` is NULL": "this engine has been destroyed, or another engine has its model",
    ", or call zc_model_describe_layer": "",
    ", or zc_model_set_layers": "",
    "call zc_model_set_unit_policy, or ": "",
    "see zc_model_set_layers": "name them with initialize's unit_classes",
}
# Not within a path or a dotted name, which is the user's own text.
NAME = re.compile(r"(?<![\w/.-])zc_(\w+)(?: or _\w+| and _end)?(?![\w/-]|\.\w)")


def _users_name(function: str) -> str | None:
    return next((name.format(function) for its, name in USERS_NAMES.items() if re.fullmatch(its, function)), None)


def for_runtime(functions: Iterable[str]) -> bytes:
    """The `call_names` of zc_world_options, for the warnings that the runtime prints itself, and for its monitor."""
    return "".join(f"zc_{its}={name}\n" for its in functions if (name := _users_name(its))).encode()


def in_users_terms(sentence: bytes) -> str:
    text = sentence.decode(errors="replace")
    for advice, instead in ADVICE.items():
        text = text.replace(advice, instead)
    return NAME.sub(lambda found: _users_name(found[1]) or found[0], text)
