"""ms-swift, through the function that its command calls on each rank."""

import json
from pathlib import Path

import torch
from framework_inputs import EPS, RATE, STEPS, logged, saved_weights
from swift.pipelines import sft_main


def sft(inputs, stage, tuner="full"):
    settings = {
        "model": inputs / "model",
        "model_type": "llama",
        "template": "default",
        "dataset": inputs / "pairs.jsonl",
        "columns": json.dumps({"prompt": "query", "chosen": "response", "rejected": "_"}),
        "deepspeed": inputs / f"zero{stage}.json",
        "tuner_type": tuner,
        "torch_dtype": "float32",
        "bf16": False,
        "fp16": False,
        "output_dir": "out",
        "add_version": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": RATE,
        "adam_epsilon": EPS,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "dataloader_num_workers": 0,
        "check_model": False,
        "report_to": "none",
    }
    sft_main([f"--{key}={value}" for key, value in settings.items()])
    torch.distributed.barrier()
    saved = Path(f"out/checkpoint-{STEPS}")
    return logged(json.loads((saved / "trainer_state.json").read_text())["log_history"]) | saved_weights(saved)


def lora(inputs, stage):
    return sft(inputs, stage, "lora")
