"""One rank that prints what Muon adds to a step, in milliseconds. The model has GPT-2's matrices and little else."""

from __future__ import annotations

import argparse
import importlib
import os
import statistics
import time

import torch
from gpt2 import SHAPES
from torch import Tensor, nn

WARM_UP_STEPS = 2


class Matrices(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        shapes = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width), (width,)] * layers
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        self.grads = [torch.randn(shape) / 1000 for shape in shapes]

    def forward(self, _: Tensor) -> Tensor:
        pairs = zip(self.weights, self.grads, strict=True)
        return torch.stack([torch.dot(weights.flatten(), grad.flatten()) for weights, grad in pairs]).sum()


def step_seconds(flags: argparse.Namespace, optimizer: str) -> float:
    model = Matrices(SHAPES[flags.model].width, SHAPES[flags.model].layers)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "optimizer": {"type": optimizer, "params": {"lr": 1e-3, "torch_adam": True}},
        # DeepSpeed's Muon refuses reduce_scatter.
        "zero_optimization": {"stage": 2, "reduce_scatter": False},
    }
    engine, *_ = importlib.import_module(flags.engine).initialize(
        model=model, model_parameters=list(model.parameters()), config=config
    )
    times = []
    for _ in range(WARM_UP_STEPS + flags.steps):
        start = time.perf_counter()
        engine.backward(engine(torch.zeros(1)))
        engine.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["zerocast", "deepspeed"], required=True)
    parser.add_argument("--model", choices=SHAPES, required=True)
    parser.add_argument("--steps", type=int, required=True)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")  # DeepSpeed would compile its matrix products for minutes
    # DeepSpeed orthogonalises at the end of backward, so whole steps are compared.
    added = step_seconds(flags, "Muon") - step_seconds(flags, "AdamW")
    if os.environ.get("RANK", "0") == "0":
        print("added", 1000 * added, flush=True)
    if flags.engine == "deepspeed":  # whose threads may abort the process as it ends
        torch.distributed.barrier()
        os._exit(0)


if __name__ == "__main__":
    main()
