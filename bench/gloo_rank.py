"""Times Gloo as collective_speed.c times the others, and prints the same lines with one time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as distributed
from torch import Tensor

ROUNDS, BYTES_A_ROUND, MOST_REPEATS = 3, 64 << 20, 50


def part_of(buffer: Tensor) -> Tensor:
    return buffer.chunk(distributed.get_world_size())[0]


COLLECTIVES: dict[str, Callable[[Tensor, Tensor], object]] = {
    "broadcast": lambda _, out: distributed.broadcast(out, 0),
    "all-gather": lambda send, out: distributed.all_gather_into_tensor(out, part_of(send)),
    "reduce-scatter": lambda send, out: distributed.reduce_scatter_tensor(part_of(out), send),
    "all-reduce": lambda send, _: distributed.all_reduce(send),
    "all-to-all": lambda send, out: distributed.all_to_all_single(out, send),
}


def seconds_of(name: str, size: int) -> float:
    buffers, repeats, times = torch.zeros(2, size // 4), min(MOST_REPEATS, max(1, BYTES_A_ROUND // size)), []
    for _ in range(ROUNDS):
        distributed.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            COLLECTIVES[name](*buffers)
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    lines = [f"{name} {4096 * 4**n} {seconds_of(name, 4096 * 4**n)}" for name in COLLECTIVES for n in range(9)]
    if distributed.get_rank() == 0:
        print("\n".join(lines))
    distributed.destroy_process_group()
