"""Axolotl, through the function that its command calls on each rank."""

import json
import os
from pathlib import Path

import torch
from axolotl.cli.train import do_cli
from axolotl.loaders.model import ModelLoader
from framework_inputs import EPS, RATE, STEPS, logged, saved_weights
from transformers.models.llama.modeling_llama import LlamaMLP

if not torch.cuda.is_available():  # it takes each rank's number for that of a GPU
    set_device_map = ModelLoader._set_device_map_config
    ModelLoader._set_device_map_config = lambda self: (set_device_map(self), self.model_kwargs.pop("device_map", None))


def sft(inputs, stage, **more):
    fields = {"field_instruction": "prompt", "field_output": "chosen", "no_input_format": "{instruction}"}
    settings = {
        "base_model": str(inputs / "model"),
        "datasets": [{"path": str(inputs / "pairs.jsonl"), "ds_type": "json", "type": fields}],
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "deepspeed": str(inputs / f"zero{stage}.json"),
        "output_dir": "out",
        "sequence_len": 32,
        "max_steps": STEPS,
        "save_steps": STEPS,
        "warmup_steps": 0,
        "seed": 1,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": RATE,
        "adam_epsilon": EPS,
        "optimizer": "adamw_torch",
        "bf16": False,
        "fp16": False,
        "logging_steps": 1,
    }
    (path := Path(f"config-{os.environ['RANK']}.yml")).write_text(json.dumps(settings | more))
    do_cli(str(path))
    if os.environ["RANK"] != "0":
        return {}
    state = json.loads(Path(f"out/checkpoint-{STEPS}/trainer_state.json").read_text())
    return logged(state["log_history"]) | saved_weights("out")


def tiled(inputs, stage):
    forward = LlamaMLP.forward
    figures = sft(inputs, stage, tiled_mlp=True, tiled_mlp_num_shards=2)
    assert LlamaMLP.forward is not forward
    return figures
