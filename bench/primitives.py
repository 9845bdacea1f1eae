"""Collectives and optimizer kernels, each beside another library's."""

from __future__ import annotations

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from measure import COMMAND, PROGRAMS, ROOT, lines_of, verdict
from record import note

MIB = 1 << 20
KERNEL_ELEMENTS, KERNEL_ROUNDS = 32_000_000, 5


def collectives(_: argparse.Namespace) -> list[str]:
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    gloo = lines_of(COMMAND, "run", "--ranks=2", "--", sys.executable, "-Wignore", ROOT / "bench" / "gloo_rank.py")
    gains: dict[str, dict[tuple[str, int], float]] = {"Open MPI": {}, "Gloo": {}}
    for (name, size, *times), (*_same, last) in zip(
        lines_of(*mpirun, PROGRAMS / "collective-speed"), gloo, strict=True
    ):
        for library, seconds in zip(("Zerocast", *gains), (*times, last), strict=True):
            note(f"{name} of {int(size) >> 10} KiB", library, "ms", [1000 * float(seconds)])
            gains.get(library, {})[name, int(size)] = float(seconds) / float(times[0])
    gain = gains["Open MPI"]["reduce-scatter", 64 * MIB]
    results = [f"a 64 MiB reduce-scatter: {gain:.1f} times as fast as Open MPI's; {verdict(gain >= 3, '3')}"]
    for library, least in {"Open MPI": 4 * MIB, "Gloo": 4096}.items():
        gain, name, size = min(
            (gain, name, str(size >> 10)) for (name, size), gain in gains[library].items() if size >= least
        )
        results.append(
            f"from {least >> 10} KiB up, the least gain on {library} is {gain:.2f}, for a {name} of {size} KiB; "
            + verdict(gain >= 1, "1")
        )
    return results


def _fused_rate(name: str) -> float:
    import torch

    torch.set_num_threads(1)
    weights = torch.ones(KERNEL_ELEMENTS)
    weights.grad = torch.ones(KERNEL_ELEMENTS)
    optimizer, times = (
        getattr(torch.optim, name)([weights], fused=True, **{"momentum": 0.9} if name == "SGD" else {}),
        [],
    )
    for _ in range(KERNEL_ROUNDS + 1):
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return KERNEL_ELEMENTS / min(times)


def kernels(_: argparse.Namespace) -> list[str]:
    results = []
    for name, rate in lines_of(PROGRAMS / "kernel-speed"):
        # In a process of its own, because Linux counts this one's peak memory for every program that it starts.
        with ProcessPoolExecutor(1) as apart:
            rates = {"Zerocast": float(rate), "PyTorch, fused": apart.submit(_fused_rate, name).result()}
        ours, theirs = (note(f"{name} on one core", who, "G parameters/s", [rates[who] / 1e9]) for who in rates)
        results.append(f"{name}: {ours / theirs:.2f} times as fast as PyTorch's fused kernel")
    return results
