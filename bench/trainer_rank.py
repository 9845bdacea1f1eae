"""One rank of Transformers' Trainer on the example's model, with whichever `deepspeed` the launcher gives it."""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from accelerate import DistributedType, PartialState
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments, training_args

MODEL, SEQUENCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 64


class Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.marks = [time.perf_counter()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks.append(time.perf_counter())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--stage", "--steps"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--data", "--log-json"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--bf16", action="store_true")
    flags = parser.parse_args()
    # Or, with the real DeepSpeed, Accelerate would take each CPU rank for a job of its own.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    training_args.is_torch_bf16_gpu_available = lambda: True  # or it refuses bf16 on CPU ranks
    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 5_000_000)
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": flags.bf16},
        "zero_optimization": {"stage": flags.stage} | buckets,
    }
    with tempfile.TemporaryDirectory() as out:
        arguments = TrainingArguments(
            out,
            deepspeed=config,
            max_steps=flags.steps,
            per_device_train_batch_size=1,
            bf16=flags.bf16,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16" if flags.bf16 else "float32")
        tokens = AutoTokenizer.from_pretrained(MODEL)(flags.data.read_text(), return_tensors="pt")["input_ids"][0]
        samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, SEQUENCE, SEQUENCE)]
        trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[clock := Clock()])
        trainer.train()
    if arguments.process_index == 0:
        times = [1000 * (end - start) for start, end in zip(clock.marks, clock.marks[1:], strict=False)]
        flags.log_json.write_text("".join(json.dumps({"event": "step", "step_ms": ms}) + "\n" for ms in times))


if __name__ == "__main__":
    main()
