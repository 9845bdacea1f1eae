"""The figures of a rank's memory, under the names of torch.cuda. A rank on the CPU has those of its process."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import torch

from .accelerator import Cpu


def host_figure(name: str, file: str = "meminfo") -> int:
    """In bytes."""
    lines = Path("/proc", file).read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:"))


class ProcessMemory:
    """What is allocated and what is reserved are both the resident set."""

    def memory_allocated(self, device: Any = None) -> int:
        return host_figure("VmRSS", "self/status")

    def max_memory_allocated(self, device: Any = None) -> int:
        # Some kernels for sandboxes keep no peak.
        with contextlib.suppress(StopIteration):
            return host_figure("VmHWM", "self/status")
        return self.memory_allocated()

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        now, peak = self.memory_allocated(), self.max_memory_allocated()
        return {
            f"{kind}_bytes.all.{when}": size
            for kind in ("allocated", "reserved")
            for when, size in (("current", now), ("peak", peak))
        }

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        return host_figure("MemAvailable"), host_figure("MemTotal")


def memory_of(accelerator: Cpu) -> Any:
    return ProcessMemory() if accelerator.kind == "cpu" else torch.get_device_module(accelerator.kind)
