"""Configs from public repositories resolve to what they say, or are refused for a reason that the table gives."""

import json
import re

import pytest
from support import COMMAND, ROOT, flatten, plan, run, shared

FILES = sorted(path.name for path in (ROOT.parent / "shared" / "configs").glob("*.json"))
REFUSED = {
    "gpt-neox__deepspeed_zero2": ["still lacks its }"],
    "gpt_TEMPLATE": ["an unfilled template"],
    "ds_config_cl": ["curriculum_learning is not supported"],
    "lamb_config": ["sparse_attention is not supported"],
    "zf_config": ["zenflow is not supported"],
    "eigenvalue_quantize": ["eigenvalue is not supported", "quantize_training is not supported"],
}
Z = "zero_optimization."
# What DeepSpeed makes of a key that does not simply keep its value.
RENAMED = {
    "zero_optimization": (Z + "stage", 1),
    "bfloat16.enabled": ("bf16.enabled", True),
    Z + "cpu_offload": (Z + "offload_optimizer.device", "cpu"),
    Z + "cpu_offload_params": (Z + "offload_param.device", "cpu"),
    Z + "offload_optimizer": (Z + "offload_optimizer.device", "none"),
    Z + "offload_param": (Z + "offload_param.device", "none"),
    Z + "stage3_gather_fp16_weights_on_model_save": (Z + "stage3_gather_16bit_weights_on_model_save", True),
    "optimizer.params.torch_adam": ("optimizer.params.torch_adam", True),
}
SPELLED = {"adam": "Adam", "torch.bfloat16": "bf16"}
# Sections that are switched off, or that change no result.
ASIDE = ("amp.", "comms_logger.", "compile.", "hybrid_engine.", "wandb.", "seq_parallel_", "fp16.fp16_master")
ASIDE += ("expert_parallel.expert_w",)
DEFAULTS = {"gradient_clipping": 1, "fp16.enabled": False, "bf16.enabled": False, Z + "stage": 0, "fp16.loss_scale": 0}


def read_leniently(path):
    """The few Hjson files here differ from JSON by comments and commas alone."""
    text = re.sub(r"(?<!:)//.*", "", path.read_text())
    return json.loads(re.sub(r'}(\s*\n\s*")', r"},\1", re.sub(r",(\s*[}\]])", r"\1", text)))


def ranks_for(written):
    triple = [
        written.get(key)
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    ]
    if all(isinstance(number, int) for number in triple):
        return triple[0] // triple[1] // triple[2]
    return written.get("expert_parallel.autoep_size", 1) if isinstance(triple[0], int) else 64


@pytest.mark.parametrize("name", FILES or ["any.json"])
def test_public_config(name):
    path = shared(f"configs/{name}")
    if reasons := next((reasons for part, reasons in REFUSED.items() if part in name), None):
        errors = run(COMMAND, "plan", "--config", path, status=2).stderr
        assert all(reason in errors for reason in reasons)
        return
    written = flatten(read_leniently(path))
    flags = ["--config", path, "--ranks", ranks_for(written)]
    values, warnings = flatten(plan(*flags)["config"]), run(COMMAND, "plan", *flags).stderr
    expected = dict(DEFAULTS)
    for key, value in written.items():
        warned = re.search(
            rf"{re.escape(key.replace('cpu_offload_pin', 'cpu_offload_use_pin'))}(\.\w+)? is (unknown and )?ignored",
            warnings,
        )
        stray = key.startswith("offload_optimizer.")
        if value not in ("auto", None) and not (warned or stray or key.startswith(ASIDE)):
            key, value = RENAMED.get(key, (key, value))
            expected[key if key in values else key.replace(Z, Z + "stage3_")] = SPELLED.get(str(value), value)
    assert {key: values[key] for key in expected} == expected
