"""One rank of a model whose layers sleep. That leaves the cores free for gathers, as a GPU's kernels do."""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
import zerocast
from torch import Tensor, nn
from zerocast.gathering import NO_UNIT, Gatherer

LAYERS, ELEMENTS, SLEEP_S = 12, 7_000_000, 0.04  # a layer has the size of one of `wide`
CONFIG = {
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {
        "stage": 3,
        "stage3_max_reuse_distance": 0,
        "stage3_prefetch_bucket_size": ELEMENTS // 4,  # as the default is to a layer of Llama-3-8B
    },
}


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        time.sleep(SLEEP_S)
        return x * weight[0]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = context.saved_tensors
        time.sleep(SLEEP_S)
        weight_grad = torch.zeros_like(weight)
        weight_grad[0] = grad * x
        return grad * weight[0], weight_grad


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(ELEMENTS))

    def forward(self, x: Tensor) -> Tensor:
        return Sleep.apply(x, self.weight)


def time_waits() -> list[float]:
    """Each turn from one unit to another, with any copy that it makes, adds its seconds to the result."""
    seconds, release = [], Gatherer.release

    def timed(self: Gatherer, wanted: int = NO_UNIT) -> None:
        start = time.perf_counter()
        release(self, wanted)
        seconds.append(time.perf_counter() - start)

    Gatherer.release = timed  # type: ignore[method-assign]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="is not read")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--log-json", type=Path, required=True)
    flags = parser.parse_args()
    engine = zerocast.initialize(model=nn.Sequential(*(Layer() for _ in range(LAYERS))), config=CONFIG)[0]
    waits, events = time_waits(), []
    for _ in range(flags.steps):
        waits.clear()
        start = time.perf_counter()
        engine.backward(engine(torch.ones((), requires_grad=True)))
        engine.step()
        seconds, gathers = time.perf_counter() - start, engine.figures()["gathers"]
        times = {
            "step": seconds,
            "waiting": sum(waits),
            "sleep": SLEEP_S,
            "gather": gathers["seconds"] / gathers["count"],
        }
        events.append({f"{name}_ms": 1000 * its for name, its in times.items()})
    if engine.global_rank == 0:
        flags.log_json.write_text("".join(json.dumps(event) + "\n" for event in events))


if __name__ == "__main__":
    main()
