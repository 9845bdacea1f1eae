"""GPT-2 on two pipeline stages, in Zerocast and in torch.distributed.pipelining. Each sample is a micro-batch."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as distributed
from gpt2 import SHAPES, Gpt2
from torch import Tensor, nn


class Embedding(nn.Module):
    def __init__(self, model: Gpt2) -> None:
        super().__init__()
        self.wte, self.wpe = model.wte, model.wpe

    def forward(self, text: Tensor) -> Tensor:
        return self.wte(text) + self.wpe(torch.arange(text.shape[1]))


def layers_of(model: Gpt2) -> list[nn.Module]:
    """The head is untied, since the peer has no ties."""
    head = nn.Linear(model.lm_head.in_features, model.lm_head.out_features, bias=False)
    return [Embedding(model), *model.h, nn.Sequential(model.ln_f, head)]


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def adamw(parameters: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0, fused=True)


def in_zerocast(model: Gpt2, flags: argparse.Namespace) -> Callable[[Tensor], Tensor]:
    import zerocast

    config = {"gradient_accumulation_steps": SHAPES[flags.model].micro_batch, "train_micro_batch_size_per_gpu": 1}
    config |= {"bf16.enabled": flags.bf16, "pipeline.schedule": flags.schedule}
    module = zerocast.PipelineModule(layers_of(model), 2, loss_fn=loss_fn, partition_method="uniform")
    engine = zerocast.initialize(model=module, optimizer=adamw, config=config)[0]
    return lambda text: engine.train_batch((sample[:, :-1], sample[:, 1:]) for sample in text.split(1))


def in_torch(model: Gpt2, flags: argparse.Namespace) -> Callable[[Tensor], Tensor]:
    from torch.distributed import pipelining

    distributed.init_process_group("gloo")
    rank, layers, count = distributed.get_rank(), layers_of(model), SHAPES[flags.model].micro_batch
    half = len(layers) // 2
    module = nn.Sequential(*layers[rank * half :][:half]).to(torch.bfloat16 if flags.bf16 else torch.float32)
    stage, optimizer = pipelining.PipelineStage(module, rank, 2, torch.device("cpu")), adamw(module.parameters())
    schedule: Any = (
        pipelining.Schedule1F1B(stage, count, loss_fn)
        if flags.schedule == "1f1b"
        else pipelining.ScheduleInterleavedZeroBubble([stage], count, loss_fn)
    )

    def step(text: Tensor) -> Tensor:
        losses: list[Tensor] = []
        if rank == 0:
            schedule.step(text[:, :-1].contiguous())
        else:
            schedule.step(target=text[:, 1:], losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses, torch.zeros(())) / count

    return step
