"""What differs between a rank on the CPU and one on a GPU. No other module calls torch.cuda."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .allocator import return_freed_memory
from .free_memory import free_host_memory

# NCCL takes several ranks on one GPU only with one of these.
WAYS_TO_SHARE = ("NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE")


class Cpu:
    kind, backend = "cpu", "gloo"

    def device(self) -> torch.device:
        return torch.device("cpu")

    def set_device(self, index: int) -> None:
        """There is only one."""

    def choose_device(self) -> torch.device:
        return self.device()

    def allocator(self) -> tuple[Callable[[int], object], ...]:
        """The functions that allocate and free the runtime's memory. Without them it maps its own."""
        return ()

    def stream(self, device: torch.device) -> int | None:
        return None

    def side_stream(self) -> int | None:
        """One that no computation waits for."""
        return None

    @contextlib.contextmanager
    def for_collective(self, tensors: list[Tensor], is_beside: bool) -> Iterator[int | None]:
        """Gives the current stream. `is_beside` makes that the side stream, behind the work so far."""
        yield None

    def on_stream(self, stream: int, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """For work on one of the runtime's streams, from any thread."""
        return contextlib.nullcontext()

    def is_capturing(self) -> bool:
        return False

    def record(self) -> Callable[[], bool]:
        """The result says whether the work so far on the current stream has ended."""
        return lambda: True

    def read_later(self, number: Tensor) -> Callable[[], float]:
        """The result gives its value, and waits for no work that is queued after this call."""
        return number.clone().item

    def read_all_later(self, numbers: Tensor) -> Callable[[], Any]:
        """As `read_later`, for a tensor of any shape. The result gives nested lists."""
        return numbers.clone().tolist

    def has_grouped_products(self, dtype: torch.dtype) -> bool:
        """Whether PyTorch multiplies groups of rows by a matrix each in one call, without a wait for the device."""
        return hasattr(torch.nn.functional, "grouped_mm")

    def synchronize(self, index: int | None = None) -> None:
        """An operation has ended when it returns."""

    def empty_cache(self) -> None:
        return_freed_memory()

    def free_memory(self, ranks_on_node: int) -> int:
        """The bytes that this rank can still take on its device."""
        return free_host_memory() // ranks_on_node

    def generator(self, index: int | None = None) -> torch.Generator:
        return torch.default_generator

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state()]

    def set_random_state(self, states: list[Tensor]) -> None:
        torch.set_rng_state(states[0])

    def fork_rng(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng([])


class Gpu(Cpu):
    kind, backend = "cuda", "nccl"
    last_stream: torch.cuda.Stream | None = None
    last_handle: int | None = None

    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device())

    def set_device(self, index: int) -> None:
        torch.cuda.set_device(index)

    def choose_device(self) -> torch.device:
        """That of the local rank. Without one, the script's choice stands."""
        if local_rank := os.environ.get("LOCAL_RANK"):
            count, index = torch.cuda.device_count(), int(local_rank)
            ranks = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 0))
            has_own = count == 1 and "SLURM_GPUS_PER_TASK" in os.environ  # Slurm can show each task only its own
            if ranks > count and not has_own and not any(map(os.environ.get, WAYS_TO_SHARE)):
                raise RuntimeError(
                    f"there are more ranks than GPUs: {ranks} ranks on this node, and {count} GPU{'s' * (count > 1)}; "
                    f"start at most {count} on it, or see CUDA_VISIBLE_DEVICES"
                )
            self.set_device(index % count)
        return self.device()

    def allocator(self) -> tuple[Callable[[int], object], ...]:
        """The runtime takes its memory from PyTorch's allocator, so that PyTorch's figures and limits count it."""
        device, self.memory_stream = self.device(), (stream := torch.cuda.Stream())

        def allocate(size: int) -> int | None:
            try:
                address = torch.cuda.caching_allocator_alloc(size, device, stream)
                stream.synchronize()  # PyTorch shares its few streams, and kernels on this one may still use the block
                return address
            except RuntimeError:
                return None

        def deallocate(address: int) -> None:
            torch.cuda.caching_allocator_delete(address)
            torch.cuda.empty_cache()

        return allocate, deallocate

    def stream(self, device: torch.device) -> int | None:
        """For a call of the runtime. A unit is released only when the next is wanted, perhaps on another stream."""
        # This comes with every gradient, and making a Stream takes far longer than finding its handle.
        if (handle := torch._C._cuda_getCurrentRawStream(device.index)) != self.last_handle:
            current = torch.cuda.current_stream(device)
            if self.last_stream:
                current.wait_stream(self.last_stream)
            self.last_stream, self.last_handle = current, handle
        return handle

    @functools.cached_property
    def side(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(priority=-1)  # PyTorch shares its few streams, and a script seldom asks for these

    def side_stream(self) -> int | None:
        return self.side.cuda_stream

    @contextlib.contextmanager
    def for_collective(self, tensors: list[Tensor], is_beside: bool) -> Iterator[int | None]:
        if not is_beside:
            yield torch.cuda.current_stream().cuda_stream
            return
        self.side.wait_stream(torch.cuda.current_stream())
        for tensor in tensors:
            for part in (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,):
                part.record_stream(self.side)
        with torch.cuda.stream(self.side):
            yield self.side_stream()

    def on_stream(self, stream: int, device: torch.device) -> contextlib.AbstractContextManager[object]:
        self.set_device(device.index)
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def record(self) -> Callable[[], bool]:
        if self.is_capturing():  # nothing runs, and a question would spoil the graph
            return super().record()
        return torch.cuda.current_stream().record_event().query

    def read_later(self, number: Tensor) -> Callable[[], float]:
        return self.read_all_later(number.reshape(()))

    def read_all_later(self, numbers: Tensor) -> Callable[[], Any]:
        if not numbers.is_cuda:
            return super().read_all_later(numbers)
        on_host = torch.empty(numbers.shape, dtype=numbers.dtype, device="cpu", pin_memory=True)
        on_host.copy_(numbers, non_blocking=True)
        copied = torch.cuda.current_stream(numbers.device).record_event()

        def read() -> Any:
            copied.synchronize()
            return on_host.tolist()

        return read

    def has_grouped_products(self, dtype: torch.dtype) -> bool:
        # For other types and GPUs, PyTorch reads the groups' sizes back and loops over them.
        has_kernel = dtype == torch.bfloat16 and bool(torch.version.cuda)
        return has_kernel and torch.cuda.get_device_capability()[0] in (9, 10) and super().has_grouped_products(dtype)

    def synchronize(self, index: int | None = None) -> None:
        torch.cuda.synchronize(index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def free_memory(self, ranks_on_node: int) -> int:
        free, total = torch.cuda.mem_get_info()
        has_limit = hasattr(torch._C, "_cuda_getMemoryFraction")
        allowed = int(total * torch.cuda.get_per_process_memory_fraction()) if has_limit else total
        return max(0, min(free + torch.cuda.memory_reserved(), allowed) - torch.cuda.memory_allocated())

    def generator(self, index: int | None = None) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if index is None else index]

    def random_state(self) -> list[Tensor]:
        return [*super().random_state(), torch.cuda.get_rng_state()]

    def set_random_state(self, states: list[Tensor]) -> None:
        super().set_random_state(states)
        torch.cuda.set_rng_state(states[1])

    def fork_rng(self) -> contextlib.AbstractContextManager[None]:
        return torch.random.fork_rng([self.device()])


def find() -> Cpu:
    return Gpu() if os.environ.get("DS_ACCELERATOR") != "cpu" and torch.cuda.is_available() else Cpu()
