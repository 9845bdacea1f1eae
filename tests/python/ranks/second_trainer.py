"""Trainers that evaluate and train one model in turns. Rank 0 prints the losses of evaluation, by stage."""

import json
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

TOKENS = torch.randint(64, (32, 12), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_trainer(stage, model=None):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, "stage3_param_persistence_threshold": 0}
    batch = dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
    arguments = TrainingArguments(
        sys.argv[1],
        deepspeed=batch | {"zero_optimization": zero},
        max_steps=3,
        gradient_accumulation_steps=3,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    torch.manual_seed(0)
    model = model or LlamaForCausalLM(LlamaConfig(**SIZES))
    return Trainer(model, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES)


def loss_of(trainer):
    return trainer.evaluate()["eval_loss"]


def after_training(trainer):
    trainer.train()
    assert trainer.deepspeed.global_samples == len(SAMPLES)  # the epoch's last window is short
    return loss_of(trainer)


losses = {}
for stage in (3, 2):
    first = make_trainer(stage)
    untrained = loss_of(first) if stage == 3 else None  # Trainer evaluates first only at stage 3
    curve = [after_training(first), after_training(first)]
    second = make_trainer(stage, first.model)
    assert stage != 3 or loss_of(second) == curve[-1] < untrained
    curve.append(after_training(second))
    assert loss_of(first) == curve[-1]
    first.save_model()
    losses[stage] = [*curve, after_training(second)]
if second.is_world_process_zero():
    print("losses", json.dumps(losses), flush=True)
