"""Fine-tunes GPT-2 from Transformers on a text file. It is a DeepSpeed script, but for one import.

zerocast run --ranks 2 -- python examples/finetune_gpt2.py book.txt
"""

import argparse
from pathlib import Path

import torch
import zerocast as deepspeed
from transformers import AutoModelForCausalLM, AutoTokenizer

CONFIG = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 1.0, "zero_optimization": {"stage": 3}}
SEQUENCE = 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=20)
flags = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)

tokens = torch.tensor(tokenizer(flags.text.read_text(), verbose=False)["input_ids"], device=engine.device)
samples = tokens.unfold(0, SEQUENCE, 1)
torch.manual_seed(engine.global_rank)
for step in range(1, flags.steps + 1):
    batch = samples[torch.randint(len(samples), (engine.train_micro_batch_size_per_gpu(),))]
    loss = engine(batch, labels=batch).loss
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0:
        print(f"step {step}  loss {loss.item():.3f}", flush=True)

continued = engine.eval().generate(samples[:1, :8], max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
if engine.global_rank == 0:
    print(repr(tokenizer.decode(continued[0])))
