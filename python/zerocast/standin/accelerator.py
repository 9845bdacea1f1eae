"""DeepSpeed's `get_accelerator`, for the calls that trainers make."""

from __future__ import annotations

from typing import Any

import torch

from ..absent import refuser
from ..allocator import return_freed_memory
from ..world import uses_gpu


class Accelerator:
    def __getattr__(self, name: str) -> Any:
        return refuser("deepspeed.get_accelerator()")(name)

    def device_name(self, device_index: int | str | None = None) -> str:
        return "cpu" if not uses_gpu() else "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return f"cuda:{torch.cuda.current_device()}" if uses_gpu() else "cpu"

    def communication_backend_name(self) -> str:
        return "nccl" if uses_gpu() else "gloo"

    def set_device(self, device_index: int) -> None:
        (torch.cuda if uses_gpu() else torch.cpu).set_device(device_index)

    def synchronize(self, device_index: int | None = None) -> None:
        (torch.cuda if uses_gpu() else torch.cpu).synchronize(device_index)

    def empty_cache(self) -> None:
        (torch.cuda.empty_cache if uses_gpu() else return_freed_memory)()


def get_accelerator() -> Accelerator:
    return Accelerator()
