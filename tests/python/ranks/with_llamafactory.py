"""LLaMA-Factory, through the function that its command calls on each rank."""

import json
import os
from pathlib import Path

from framework_inputs import EPS, RATE, STEPS, logged, saved_weights
from llamafactory.train.tuner import run_exp


def run(inputs, zero_stage, data, **settings):
    folder = Path(f"data-{os.environ['RANK']}")
    folder.mkdir(exist_ok=True)
    (folder / "dataset_info.json").write_text(json.dumps({"pairs": {"file_name": str(inputs / "pairs.jsonl")} | data}))
    common = {
        "model_name_or_path": str(inputs / "model"),
        "deepspeed": str(inputs / f"zero{zero_stage}.json"),
        "do_train": True,
        "finetuning_type": "full",
        "dataset": "pairs",
        "dataset_dir": str(folder),
        "template": "default",
        "output_dir": "out",
        "overwrite_output_dir": True,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": RATE,
        "adam_epsilon": EPS,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "report_to": "none",
    }
    run_exp(common | settings)
    if os.environ["RANK"] != "0":
        return {}
    return logged(json.loads(Path("out/trainer_state.json").read_text())["log_history"]) | saved_weights("out")


def sft(inputs, stage):
    return run(inputs, stage, {"columns": {"prompt": "prompt", "query": None, "response": "chosen"}}, stage="sft")


def dpo(inputs, stage):
    columns = {"prompt": "prompt", "query": None, "chosen": "chosen", "rejected": "rejected"}
    return run(inputs, stage, {"ranking": True, "columns": columns}, stage="dpo")
