"""One rank of a PyTorch job that recovers, or else resumes from a checkpoint. It logs as `zerocast train` does."""

from __future__ import annotations

import argparse
import json
import os
import time
from pathlib import Path

import torch
import zerocast
from gpt2 import SHAPES, Gpt2

SHAPE, SAVED_STEP = SHAPES["small"], 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--log-json", type=Path, required=True)
parser.add_argument("--recovery", default="off")
parser.add_argument("--micro-batch", type=int, default=SHAPE.micro_batch)
parser.add_argument("--out", help=f"a folder to resume from, and to save step {SAVED_STEP} to")
flags = parser.parse_args()

torch.manual_seed(0)
model = Gpt2(SHAPE)
config = {
    "train_micro_batch_size_per_gpu": flags.micro_batch,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3},
    "zerocast": {"recovery": flags.recovery},
}
engine, *_ = zerocast.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
windows = torch.tensor(list(flags.data.read_bytes())).unfold(0, SHAPE.sequence + 1, 1)
if flags.out and os.path.exists(flags.out):
    engine.load_checkpoint(flags.out)


def log(event: str, **fields: object) -> None:
    if engine.global_rank == 0 and "ZEROCAST_JOIN" not in os.environ:
        with flags.log_json.open("a") as file:
            file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")


def train() -> None:
    log("start", pids=zerocast.all_gather(os.getpid()))
    while engine.global_steps < flags.steps:
        start = time.perf_counter()
        for _ in engine.micro_batches():
            engine.backward(engine(windows[torch.randint(len(windows), (flags.micro_batch,))]))
            engine.step()
        seconds = time.perf_counter() - start
        if flags.out and engine.global_steps == SAVED_STEP:
            engine.save_checkpoint(flags.out)
            engine.wait_for_checkpoint()
        log("step", step=engine.global_steps, step_ms=1000 * seconds)


while True:
    try:
        train()
        break
    except zerocast.RecoveryNeeded:
        engine.recover()
