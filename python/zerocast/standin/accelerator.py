"""DeepSpeed's `get_accelerator`, for the calls that trainers make."""

from __future__ import annotations

from typing import Any

from ..absent import refuser
from ..accelerator import find


class Accelerator:
    def __getattr__(self, name: str) -> Any:
        return refuser("deepspeed.get_accelerator()")(name)

    def device_name(self, device_index: int | str | None = None) -> str:
        kind = find().kind
        return kind if kind == "cpu" or device_index is None else f"{kind}:{device_index}"

    def current_device_name(self) -> str:
        return str(find().device())

    def communication_backend_name(self) -> str:
        return find().backend

    def set_device(self, device_index: int) -> None:
        find().set_device(device_index)

    def synchronize(self, device_index: int | None = None) -> None:
        find().synchronize(device_index)

    def empty_cache(self) -> None:
        find().empty_cache()


def get_accelerator() -> Accelerator:
    return Accelerator()
