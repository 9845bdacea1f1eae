"""zerocast.h through ctypes, which releases the GIL for each call."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8]
WEIGHT_DTYPES = DTYPES[:3]
WEIGHTS, GRADIENT, FIRST_MOMENT, SECOND_MOMENT = range(4)
SUM, MIN, MAX = range(3)
FORWARD, BACKWARD_INPUTS, BACKWARD_WEIGHTS, BACKWARD = range(4)
MAX_DIMS, MAX_STATES = 8, 4
ERR_INPUT, ERR_CHECKPOINT = 1, 9
FIND_NODES = -1


class ZerocastError(RuntimeError):
    """A failed call into the runtime. `status` is its zc_status."""

    status = 0


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("size", c_size_t), *((name, kind) for kind, names in groups for name in names.split())]


class Sized(ctypes.Structure):
    def __init__(self, **values: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **values)


Interrupted = ctypes.CFUNCTYPE(c_bool, c_void_p)
Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
Deallocate = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)


class WorldOptions(Sized):
    _fields_ = _fields(
        (c_int, "rank world_size local_rank local_size"),
        (c_char_p, "address"),
        (c_int, "port threads"),
        (c_double, "timeout_s op_timeout_s"),
        (c_char_p, "device"),
        (Interrupted, "interrupted"),
        (c_void_p, "context"),
        (c_char_p, "monitor job_key"),
        (Allocate, "allocate"),
        (Deallocate, "deallocate"),
    )


class WorldInfo(Sized):
    _fields_ = _fields((c_int, "rank world_size local_rank local_size"), (c_char_p, "address"), (c_int, "port threads"))


class TensorSpec(Sized):
    _fields_ = _fields(
        (c_char_p, "name"),
        (c_int, "unit group dims"),
        (c_int64 * MAX_DIMS, "shape"),
        (c_bool, "frozen resident"),
        (c_int, "dtype"),
        (c_bool, "has_dtype"),
    )


class RunCounts(Sized):
    _fields_ = _fields(
        (c_uint64, "run last_save"),
        (c_int64, "last_save_ms resumed_at_ms"),
        (c_uint64, "steps skipped_steps samples saves updates"),
        (c_int64, "micro_batches"),
        (c_double, "loss_scale"),
        (c_int64, "overflow_credit clean_steps hopeless_skips"),
    )


class TensorCounts(Sized):
    _fields_ = _fields((c_uint64, "updates"), (c_bool, "has_gradient"))


class OptimizerRun(Sized):
    _fields_ = _fields(
        (c_size_t, "count"),
        (c_void_p, "weights grads"),
        (c_void_p * MAX_STATES, "state"),
        (c_int, "group"),
        (c_uint64, "updates"),
        (c_double, "lr weight_decay"),
        (c_int, "tensor"),
        (c_size_t, "first"),
    )


class EngineInfo(Sized):
    _fields_ = _fields(
        (c_int, "zero_stage"),
        (c_char_p, "backend config"),
        (c_int, "dtype grad_dtype unit_count tensor_count group_count"),
        (c_int64, "batch_size micro_batch_size accumulation_steps"),
        (c_bool, "reproducible trains"),
        (c_uint64, "gathers reductions"),
        (c_bool, "window_ends"),
        (c_uint64, "steps skipped_steps samples saves"),
        (c_int, "pipe_stages pipe_stage replicas replica"),
    )


class Memory(Sized):
    _fields_ = _fields((c_uint64, "parameters gradients optimizer buffers saved on_host on_disk activations"))


def _record(*groups: tuple[Any, str]) -> type[ctypes.Structure]:
    return type("Record", (ctypes.Structure,), {"_fields_": _fields(*groups)[1:]})


class Figures(Sized):
    _fields_ = _fields(
        (c_uint64, "step skipped_steps samples loss_scale_changes"),
        (c_double, "loss rank_loss grad_norm lr loss_scale step_s forward_s backward_s update_s waiting_s idle_share"),
        (_record((c_uint64, "count bytes"), (c_double, "seconds")), "gathers reductions updates swaps"),
        (c_uint64, "zero_stage pipe_stage pipe_stages"),
        (c_char_p, "precision offload_optimizer offload_param"),
        (_record((c_uint64, "device host disk")), "parameters gradients optimizer buffers activations"),
        (c_uint64, "shard_elements saved_bytes recomputed_layers recompute_saved_bytes"),
        (
            _record(
                (
                    _record((c_char_p, "waits_for"), (c_uint64, "queued")),
                    "param_owner grad_bucketer optimizer swapper pipeline_stage sequencer",
                )
            ),
            "actors",
        ),
    )


def as_plain(value: Any) -> Any:
    """A struct as a dict, with None for what is not known."""
    if isinstance(value, ctypes.Structure):
        return {field[0]: as_plain(getattr(value, field[0])) for field in value._fields_ if field[0] != "size"}
    if isinstance(value, bytes):
        return value.decode()
    return value if math.isfinite(value) else None


class Attachment(Sized):
    _fields_ = _fields(
        (c_char_p, "name dtype"),
        (c_int, "dims"),
        (c_int64 * MAX_DIMS, "shape"),
        (c_void_p, "data"),
        (c_bool, "is_buffer"),
    )


class SaveOptions(Sized):
    _fields_ = _fields(
        (c_char_p, "folder tag"),
        (ctypes.POINTER(Attachment), "attachments"),
        (c_size_t, "attachment_count"),
        (c_bool, "leaves_latest without_frozen"),
    )


class LoadOptions(Sized):
    _fields_ = _fields(
        (c_char_p, "folder tag"), (c_bool, "falls_back lenient without_optimizer without_schedule without_counters")
    )


class OffloadOptions(Sized):
    _fields_ = _fields((ctypes.c_uint, "include"), (c_bool, "to_disk pin_memory non_blocking"))


class StepReport(Sized):
    _fields_ = _fields(
        (c_bool, "boundary skipped"), (c_uint64, "steps skipped_steps"), (c_double, "grad_norm lr loss_scale")
    )


class LayerFacts(Sized):
    _fields_ = _fields(
        (c_char_p, "type"),
        (c_double, "seconds"),
        (c_uint64, "input_bytes kept_bytes"),
        (c_int, "pipe_stage"),
        (c_bool, "recomputed"),
    )


class Activation(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "data"), (c_size_t, "bytes"), (c_int, "dims"), (c_int64 * MAX_DIMS, "shape"), (c_uint64, "note")
    )[1:]


class Pass(Sized):
    _fields_ = _fields(
        (c_int, "kind layer micro_batch"),
        (c_bool, "keeps replays splits leaves"),
        (ctypes.POINTER(Activation), "inputs output_grads"),
        (c_int, "input_count output_grad_count"),
        (c_void_p, "kept stream"),
        (c_char_p, "failure"),
    )


LayerCall = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, ctypes.POINTER(Pass))
Optimizer = ctypes.CFUNCTYPE(None, c_void_p, ctypes.POINTER(OptimizerRun))

_here = Path(__file__).parent
_installed = _here / "libzerocast-core.so"
_built = os.environ.get("ZEROCAST_LIBRARY") or _here.parent.parent / "build" / "libzerocast.so"  # for a checkout
raw = ctypes.CDLL(str(_installed if _installed.exists() else _built))
raw.zc_version.restype = raw.zc_last_error.restype = c_char_p
raw.zc_backward_seed.restype = c_double

# Raised within a callback, where it cannot travel through C; the call that fails for it raises it instead.
held_exceptions: list[BaseException] = []


def _check(status: int, *_: Any) -> Any:
    if not status:
        return None
    if held_exceptions:
        raise held_exceptions.pop()
    error = ZerocastError(raw.zc_last_error().decode(errors="replace"))
    error.status = status
    raise error


class _Checked:
    """`call.step(...)` is zc_step, with a failure as an exception. Wrap whatever is no int in its ctypes type."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        function: Any = raw[f"zc_{name}"]
        function.errcheck = _check
        setattr(self, name, function)
        return function


call = _Checked()


def version() -> str:
    return raw.zc_version().decode()


_somewhere = c_int64()


def address_of(tensor: torch.Tensor) -> c_void_p:
    # An empty tensor has no address, and the runtime takes none for a mistake.
    return c_void_p(tensor.data_ptr() or ctypes.addressof(_somewhere))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor in host memory, without a copy."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(address_of(tensor).value or 0))


def borrow(address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor on the runtime's memory, without a copy."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device=device)
    # A failed backward keeps tensors past Python's end, when freeing one made by torch.frombuffer would crash.
    storage = torch._C._construct_storage_from_data_pointer(address, device, count * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload]
