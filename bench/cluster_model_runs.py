"""The jobs that the runtime is designed for, on the simulated reference cluster. See docs/cluster-model.md."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
from dataclasses import dataclass, field

import record
from measure import PROGRAMS, verdict

PROGRAM = PROGRAMS / "cluster_model" / "cluster-model"
GIB = 1 << 30
NODE_GPUS = 8
ZERO = "zero_optimization"
SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
CONFIGS = {
    "default": [],
    "auto": [f"{ZERO}.{key}=auto" for key in SIZES],
    "offload x 16": [f"{ZERO}.offload_optimizer.device=cpu", "gradient_accumulation_steps=16"],
    "recovery": ["zerocast.recovery=replace"],
    "stage 2": [f"{ZERO}.stage=2"],
    "stage 1 x 4": [f"{ZERO}.stage=1", "gradient_accumulation_steps=4"],
}
# What each figure is, and its unit.
FIGURES = {
    "step": ("a step", "ms"),
    "overhead": ("overhead", "%"),
    "launches": ("NCCL launches a micro-batch", ""),
    "votes": ("votes a micro-batch", ""),
    "NIC": ("bytes into each NIC in a step", "GB"),
    "of rings": ("those bytes, of what rings would take", ""),
    "buffers": ("buffers, the package's included", "GiB"),
    "memory": ("device memory, without activations", "GiB"),
}


@dataclass
class Row:
    model: str
    gpus: int
    config: str
    limits: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.model} on {self.gpus}, {self.config}"


def limits_at_8b(gpus: int, overhead: float) -> dict[str, float]:
    between_nodes = {"launches": 240, "of rings": 1.1} if gpus > NODE_GPUS else {}
    return {"overhead": overhead, "launches": 120, "votes": 2, "buffers": 3.5} | between_nodes


ROWS = [
    *(
        Row("8B", gpus, config, limits_at_8b(gpus, overhead))
        for gpus, overhead in {8: 8, 64: 7, 512: 10}.items()
        for config in ("default", "auto")
    ),
    *(Row("1B", 8, config, {"overhead": 12, "votes": 2}) for config in ("default", "auto")),
    *(Row("1B", gpus, "default") for gpus in (64, 512)),
    Row("8B", 8, "offload x 16", {"overhead": 12, "votes": 2}),
    Row("8B", 64, "recovery", {"cost of recovery": 3}),
    Row("8B", 8, "stage 2"),
    Row("8B", 8, "stage 1 x 4", {"memory": 46}),
]


def ring_bytes(parameters: float, gpus: int, node_gpus: float) -> float:
    """Into each NIC, for stage 3's two gathers and one reduction of a bf16 model, with one ring for each NIC."""
    return 3 * 2 * parameters * (gpus - 1) / gpus / node_gpus


def figures_of(run: dict[str, float]) -> dict[str, float]:
    batches = run["micro_batches"]
    return {
        "step": 1000 * run["step_s"],
        "overhead": 100 * (1 - run["alone_s"] / run["step_s"]),
        "launches": run["launches"] / batches,
        "votes": run["votes"] / batches,
        "NIC": run["nic_bytes"] / 1e9,
        "of rings": run["nic_bytes"] / batches / ring_bytes(run["parameters"], int(run["ranks"]), run["node_gpus"]),
        "buffers": run["runtime_buffer_bytes"] / GIB,
        "memory": run["device_bytes"] / GIB,
    }


def simulate(row: Row, flags: argparse.Namespace) -> dict[str, float]:
    command = [str(PROGRAM), f"--model={row.model}", f"--ranks={row.gpus}"]
    command += [*(f"--set={item}" for item in CONFIGS[row.config] + flags.set), *(f"--cost={x}" for x in flags.cost)]
    # The state of 512 ranks does not fit the CPU's caches, and huge pages take a quarter off the wait for it.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=4000"}
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    if done.returncode:
        raise RuntimeError(f"the simulation of {row} failed")
    return figures_of(json.loads(done.stdout))


def overheads(flags: argparse.Namespace) -> list[str]:
    if not PROGRAM.exists():
        raise RuntimeError("cluster-model needs a build with CUDA, for its headers; it needs no GPU")
    rows = [row for row in ROWS if not flags.gpus or row.gpus in flags.gpus]
    if not rows:
        raise RuntimeError(f"cluster-model has rows for {', '.join(map(str, sorted({row.gpus for row in ROWS})))} GPUs")
    print(f"{'Simulated':<24}", *(f"{f'{name} {unit}'.strip():>12}" for name, (_, unit) in FIGURES.items()), sep="")
    verdicts, steps = [], {}
    for row in rows:
        figures = simulate(row, flags)
        steps[row.model, row.gpus, row.config] = figures["step"]
        print(f"{row!s:<24}", *(f"{figures[name]:12.5g}" for name in FIGURES), sep="", flush=True)
        for name, (title, unit) in FIGURES.items():
            record.FIGURES.append(record.Figure(f"Simulated: {title}", str(row), unit, *[figures[name]] * 3))
            if name in row.limits:
                found = f"{row}, simulated: {title}, {figures[name]:.3g} {unit}".strip()
                verdicts.append(f"{found}; {verdict(figures[name] <= row.limits[name], f'{row.limits[name]:g}')}")
        if limit := row.limits.get("cost of recovery"):
            cost = 100 * (figures["step"] / steps[row.model, row.gpus, "default"] - 1)
            record.FIGURES.append(record.Figure("Simulated: cost of recovery", str(row), "%", *[cost] * 3))
            verdicts.append(f"{row}, simulated: a step takes {cost:.2f}% longer; {verdict(cost <= limit, f'{limit}')}")
    return verdicts
