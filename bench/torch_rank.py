"""One rank of a PyTorch run. It takes the flags of `zerocast train` that matter, and writes the same log."""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as distributed
from gpt2 import SHAPES, Gpt2
from torch import Tensor

Step = Callable[[Tensor], Tensor]


def ddp_step(model: Gpt2, bf16: bool) -> Step:
    """DDP at its best: gradients as views of the buckets, a fused AdamW, and a foreach clip."""
    distributed.init_process_group("gloo")
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0, fused=True)

    def step(text: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss: Tensor = wrapped(text)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


ENGINES = {"ddp": ddp_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", choices=SHAPES, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--log-json", type=Path, required=True)
    flags = parser.parse_args()

    shape, rank = SHAPES[flags.model], int(os.environ["RANK"])
    torch.manual_seed(0)
    step = ENGINES[flags.engine](Gpt2(shape), flags.bf16)
    windows = torch.tensor(list(flags.data.read_bytes())).unfold(0, shape.sequence + 1, 1)
    torch.manual_seed(1 + rank)
    events = []
    for number in range(1, flags.steps + 1):
        start = time.perf_counter()
        loss = step(windows[torch.randint(len(windows), (shape.micro_batch,))]).item()
        events.append({"event": "step", "step": number, "loss": loss, "step_ms": 1000 * (time.perf_counter() - start)})
    if rank == 0:
        flags.log_json.write_text("".join(json.dumps(event) + "\n" for event in events))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
