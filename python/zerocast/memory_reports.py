"""DeepSpeed's printed reports on memory: what is in use, and what a model would need."""

from __future__ import annotations

import gc
import itertools
import json
import subprocess

from torch import nn

from . import accelerator, world
from ._library import ZerocastError
from .command import PROGRAM
from .device_memory import host_figure, memory_of

GIB = 1 << 30


def see_memory_usage(message: str, force: bool = False) -> None:
    """Prints on rank 0, and as in DeepSpeed only with `force`. Then the peaks start anew."""
    if not force or (world.has_joined() and world.get_rank() != 0):
        return
    gc.collect()
    memory = memory_of(accelerator.find())
    figures = {
        "MA": memory.memory_allocated(),
        "Max_MA": memory.max_memory_allocated(),
        "CA": memory.memory_reserved(),
        "Max_CA": memory.max_memory_reserved(),
    }
    total = host_figure("MemTotal")
    used = total - host_figure("MemAvailable")
    print(message, "  ".join(f"{name} {size / GIB:.2f} GB" for name, size in figures.items()), sep="\n")
    print(f"CPU Virtual Memory:  used = {used / GIB:.2f} GB, percent = {100 * used / total:.1f}%", flush=True)
    memory.reset_peak_memory_stats()


def _print_plans(stage: int, parameters: int, gpus: int, nodes: int, margin: float) -> None:
    print(
        f"Zerocast's plan for {parameters:,} parameters in bf16 with AdamW, at stage {stage} on {nodes} x {gpus} GPUs."
    )
    print(f"Activations come on top. A node's host memory has a margin of {margin}.")
    print("  per node |   per GPU | offload")
    kinds = ["offload_optimizer", "offload_param"][: stage - 1]
    for offloaded in itertools.accumulate(([kind] for kind in kinds), initial=[]):
        settings = ["bf16.enabled=true", *(f"zero_optimization.{kind}.device=cpu" for kind in offloaded)]
        flags = [f"--config=zero{stage}", f"--model={parameters}", f"--ranks={gpus * nodes}", f"--nnodes={nodes}"]
        flags += [f"--set={setting}" for setting in settings]
        done = subprocess.run([PROGRAM, "plan", "--json", *flags], capture_output=True, text=True)
        if done.returncode:
            raise ZerocastError(done.stderr.strip())
        total = json.loads(done.stdout)["memory"]["total"]
        host, device = total["host"] * gpus * margin / GIB, total["device"] / GIB
        print(f"{host:8.2f}GB | {device:7.2f}GB | {', '.join(offloaded) or 'none'}")


def estimate_zero2_model_states_mem_needs_all_cold(
    total_params: float, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    _print_plans(2, int(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_cold(
    total_params: float,
    largest_layer_params: float,
    num_gpus_per_node: int = 1,
    num_nodes: int = 1,
    additional_buffer_factor: float = 1.5,
) -> None:
    _print_plans(3, int(total_params), num_gpus_per_node, num_nodes, additional_buffer_factor)
    print(
        f"The buffers are for a transformer of the usual proportions, whatever the largest layer's "
        f"{int(largest_layer_params):,}; `zerocast plan --model FOLDER` takes the model's own."
    )


def _count(model: nn.Module, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in model.parameters(recurse))


def estimate_zero2_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    _print_plans(2, _count(model), num_gpus_per_node, num_nodes, additional_buffer_factor)


def estimate_zero3_model_states_mem_needs_all_live(
    model: nn.Module, num_gpus_per_node: int = 1, num_nodes: int = 1, additional_buffer_factor: float = 1.5
) -> None:
    largest = max(_count(module, recurse=False) for module in model.modules())
    estimate_zero3_model_states_mem_needs_all_cold(
        _count(model), largest, num_gpus_per_node, num_nodes, additional_buffer_factor
    )
