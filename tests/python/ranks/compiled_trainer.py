"""Transformers' Trainer with `torch_compile=True` changes the weights as it does without."""

import tempfile

import models
import torch
from compiled import llama
from torch._dynamo.utils import counters
from transformers import Trainer, TrainingArguments
from twins import assert_near, config_for, vector

SAMPLES = [{"input_ids": row, "labels": row} for step in range(12) for row in models.batch_for(step, 0)]


def train(stage, **options):
    """The weights before and after, and the number of graphs."""
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    start = vector((model := llama()).parameters())
    config = config_for(stage, train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
    with tempfile.TemporaryDirectory() as out:
        settings = {"max_steps": 3, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
        arguments = TrainingArguments(out, deepspeed=config, save_strategy="no", **settings, **options)
        (trainer := Trainer(model, arguments, train_dataset=SAMPLES)).train()
    end = vector(model.parameters())
    trainer.model_wrapped.destroy()
    return start, end, counters["stats"]["unique_graphs"]


if __name__ == "__main__":
    start, expected, no_graphs = train(2)
    for stage, recomputes in ((2, False), (3, False), (3, True)):
        _, found, graphs = train(
            stage, torch_compile=True, torch_compile_backend="aot_eager", gradient_checkpointing=recomputes
        )
        assert_near(found, expected, start)
        assert (no_graphs, graphs) == (0, 4), graphs  # the embedding, a layer, the norm and the head
