"""DeepSpeed's `get_accelerator`: PyTorch's calls for the rank's kind of device, under one set of names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from ..absent import complaint
from ..accelerator import find
from ..device_memory import memory_of

Index = int | None
TENSOR_TYPES = {f"{kind}Tensor" for kind in ("BFloat16", "Byte", "Double", "Float", "Half", "Int", "Long")}
# Each takes a device's index. The values are PyTorch's names.
MEMORY_CALLS = {
    "memory_allocated": "memory_allocated",
    "max_memory_allocated": "max_memory_allocated",
    "memory_reserved": "memory_reserved",
    "max_memory_reserved": "max_memory_reserved",
    "memory_cached": "memory_reserved",
    "max_memory_cached": "max_memory_reserved",
    "memory_stats": "memory_stats",
    "reset_peak_memory_stats": "reset_peak_memory_stats",
    "reset_max_memory_allocated": "reset_peak_memory_stats",
    "reset_max_memory_cached": "reset_peak_memory_stats",
}


class Accelerator:
    """On the CPU, streams and events are PyTorch's, which order nothing, and no memory is pinned."""

    def __init__(self) -> None:
        self._ours = find()
        self._name, self._is_cpu = self._ours.kind, self._ours.kind == "cpu"
        self._torch: Any = torch.get_device_module(self._name)
        self.Stream, self.Event = self._torch.Stream, self._torch.Event
        self._ranges: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        if name in MEMORY_CALLS:
            return lambda device_index=None: getattr(memory_of(self._ours), MEMORY_CALLS[name])(device_index)
        if name in TENSOR_TYPES:
            return getattr(torch if self._is_cpu else self._torch, name)
        raise AttributeError(complaint(f"deepspeed.get_accelerator().{name}"))

    # Devices

    def is_available(self) -> bool:
        return self._torch.is_available()

    def is_synchronized_device(self) -> bool:
        return self._is_cpu

    use_host_timers = resolves_data_dependency = handles_memory_backpressure = is_synchronized_device

    def device_name(self, device_index: int | str | None = None) -> str:
        return self._name if self._is_cpu or device_index is None else f"{self._name}:{device_index}"

    def device(self, device_index: Index = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device(self) -> int | str:
        """What `tensor.to` takes."""
        return self._torch.current_device()

    def current_device_name(self) -> str:
        return str(self._ours.device())

    def device_count(self) -> int:
        return self._torch.device_count()

    def set_device(self, device_index: int) -> None:
        self._ours.set_device(device_index)

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def communication_backend_name(self) -> str:
        return self._ours.backend

    def visible_devices_envs(self) -> list[str]:
        return ["CUDA_VISIBLE_DEVICES"]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Iterable[int]
    ) -> None:
        current_env.update(dict.fromkeys(self.visible_devices_envs(), ",".join(map(str, local_accelerator_ids))))

    def get_compile_backend(self) -> str:
        return "inductor"

    # Types

    def is_bf16_supported(self) -> bool:
        return self._is_cpu or self._torch.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    # Random numbers

    def random(self) -> Any:
        return torch.random

    def default_generator(self, device_index: Index = None) -> torch.Generator:
        return self._ours.generator(device_index)

    def get_rng_state(self, device_index: Index = None) -> Tensor:
        return self.default_generator(device_index).get_state()

    def set_rng_state(self, new_state: Tensor, device_index: Index = None) -> None:
        self.default_generator(device_index).set_state(new_state)

    def manual_seed(self, seed: int) -> None:
        (torch.default_generator if self._is_cpu else self._torch).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (self.manual_seed if self._is_cpu else self._torch.manual_seed_all)(seed)

    def initial_seed(self) -> int:
        return self.default_generator().initial_seed()

    # Streams

    def synchronize(self, device_index: Index = None) -> None:
        self._ours.synchronize(device_index)

    def stream(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        return self._torch.stream(stream)

    def current_stream(self, device_index: Index = None) -> Any:
        return self._torch.current_stream(device_index)

    def default_stream(self, device_index: Index = None) -> Any:
        return self.current_stream() if self._is_cpu else self._torch.default_stream(device_index)

    def lazy_call(self, callback: Callable[[], Any]) -> Any:
        return callback() if self._is_cpu else self._torch._lazy_call(callback)

    def _check_graphs(self) -> None:
        if self._is_cpu:
            raise RuntimeError("a graph needs a GPU, and this rank is on the CPU")

    def create_graph(self) -> Any:
        self._check_graphs()
        return self._torch.CUDAGraph()

    def capture_to_graph(self, graph: Any, pool: Any = None, stream: Any = None) -> Any:
        self._check_graphs()
        return self._torch.graph(graph, pool, stream)

    def replay_graph(self, graph: Any) -> None:
        graph.replay()

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        """A range of NVTX, or on the CPU one of torch.profiler."""
        self._ranges.append(torch.profiler.record_function(msg) if self._is_cpu else self._torch.nvtx.range(msg))
        self._ranges[-1].__enter__()

    def range_pop(self, domain: Any = None) -> None:
        if not self._ranges:
            raise RuntimeError("range_pop needs a range_push before it")
        self._ranges.pop().__exit__(None, None, None)

    # Memory

    def empty_cache(self) -> None:
        self._ours.empty_cache()

    def available_memory(self, device_index: Index = None) -> int:
        return memory_of(self._ours).mem_get_info(device_index)[0]

    def total_memory(self, device_index: Index = None) -> int:
        return memory_of(self._ours).mem_get_info(device_index)[1]

    def pin_memory(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_cpu else tensor.pin_memory()

    def is_pinned(self, tensor: Tensor) -> bool:
        return not self._is_cpu and tensor.is_pinned()


_accelerators: dict[str, Accelerator] = {}  # by kind, which the environment may change before the job starts


def get_accelerator() -> Accelerator:
    if (kind := find().kind) not in _accelerators:
        _accelerators[kind] = Accelerator()
    return _accelerators[kind]
