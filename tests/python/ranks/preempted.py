"""Scripts that know nothing of signals: preempted.py loop|trainer FOLDER. Each resumes if it can, and prints a line for
each step."""

import sys
import time
from pathlib import Path

import torch

STEPS = 120
how, folder = sys.argv[1], Path(sys.argv[2])
CONFIG = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
CONFIG["zerocast"] = {"checkpoint": {"on_signal": str(folder / "saved")}}


def loop():
    import zerocast

    config = CONFIG | {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
    engine, *_ = zerocast.initialize(model=torch.nn.Linear(4, 4), config=config)
    for batch in torch.utils.data.DataLoader(torch.ones(1, 4).expand(10**6, 4), num_workers=1):
        time.sleep(0.1)
        engine.backward(engine(batch).sum())
        engine.step()
        print("step", flush=True)


def trainer():
    from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    class Report(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.is_world_process_zero:
                print("step", state.global_step, flush=True)
            time.sleep(0.05)

    zero = CONFIG["zero_optimization"] | {"stage3_gather_16bit_weights_on_model_save": True}
    automatic = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    arguments = TrainingArguments(
        folder / "out",
        deepspeed=CONFIG | automatic | {"zero_optimization": zero},
        max_steps=STEPS,
        save_strategy="no",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        warmup_steps=10,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, vocab_size=64, attention_dropout=0.1))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (56, 12))]
    job = Trainer(model, arguments, train_dataset=samples, callbacks=[Report])
    job.train(resume_from_checkpoint=get_last_checkpoint(folder / "saved") if (folder / "saved").exists() else None)
    job.save_model(folder / "whole")


{"loop": loop, "trainer": trainer}[how]()
