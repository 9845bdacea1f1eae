"""Trains a small Llama on a text file, and goes on when ranks die or join. See docs/recovery.md.

zerocast run --ranks 4 -- python examples/recovery.py book.txt
"""

import argparse
import os
from pathlib import Path

import torch
import zerocast
from transformers import LlamaConfig, LlamaForCausalLM

MICRO_BATCHES, SEQUENCE = 4, 32
CONFIG = {
    "train_batch_size": MICRO_BATCHES,
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3},
    "zerocast": {"recovery": "shrink", "reproducible": True},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--out", default="trained", help="a folder for the last checkpoint")
flags = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, attention_dropout=0.1, **sizes))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)
engine, *_ = zerocast.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=CONFIG)
samples = torch.tensor([*flags.text.read_bytes()], device=engine.device).unfold(0, SEQUENCE, 1)


def train() -> None:
    """All that it needs to go on is `engine.global_steps`."""
    while (step := engine.global_steps) < flags.steps:
        for number in engine.micro_batches():
            # The sample and its dropout depend on its number, and not on the rank that gets it.
            torch.manual_seed(step * MICRO_BATCHES + number)
            batch = samples[torch.randint(len(samples), (1,))]
            engine.backward(engine(batch, labels=batch).loss)
            engine.step()
        print(f"rank {engine.global_rank} of {engine.world_size}, process {os.getpid()}: step {step + 1}", flush=True)
    engine.save_checkpoint(flags.out)


while True:
    try:
        train()
        break
    except zerocast.RecoveryNeeded:
        engine.recover()
