"""zerocast.h, through the extension in python/binding. `call.step(...)` is zc_step, with a failure as an exception."""

from __future__ import annotations

import ctypes
import importlib.machinery
import importlib.util
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from .call_names import in_users_terms


class ZerocastError(RuntimeError):
    """A `RuntimeError` for a failure in the runtime. Its message names the cause, and `status` is its `zc_status`."""

    status = 0


class RecoveryNeeded(ZerocastError):
    """Under `zerocast.recovery`: ranks are lost, or want to join or leave. Call `engine.recover()`."""

    status = 10


# Raised within a callback, where it cannot travel through C; the call that fails for it raises it instead.
held_exceptions: list[BaseException] = []


def _raise_failure(status: int, sentence: bytes) -> NoReturn:
    if held_exceptions:
        raise held_exceptions.pop()
    error = (RecoveryNeeded if status == call.ERR_RECOVER else ZerocastError)(in_users_terms(sentence))
    error.status = status
    raise error


def _find(installed: str, built: str | Path) -> str:
    """Beside this file, or for a checkout in its build."""
    here = Path(__file__).parent
    return str(here / installed if (here / installed).exists() else built)


def _load() -> Any:
    build = Path(__file__).parent.parent.parent / "build"
    path = _find("_binding.abi3.so", build / "python" / "_binding.abi3.so")
    if not os.path.exists(path):
        raise ImportError(f"{path} is missing; run ./dev build, which needs the headers of Python 3.10 or later")
    loader = importlib.machinery.ExtensionFileLoader("zerocast._binding", path)
    binding = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
    library = _find("libzerocast-core.so", os.environ.get("ZEROCAST_LIBRARY") or build / "libzerocast.so")
    binding.load_library(os.fsencode(library), _raise_failure)
    return binding


call = _load()

Activation: Any = call.Activation
Attachment: Any = call.Attachment
Double: Any = call.Double
EngineInfo: Any = call.EngineInfo
Figures: Any = call.Figures
Handle: Any = call.Handle
LayerFacts: Any = call.LayerFacts
LoadOptions: Any = call.LoadOptions
Memory: Any = call.Memory
OffloadOptions: Any = call.OffloadOptions
OptimizerRun: Any = call.OptimizerRun
OwnedTensor: Any = call.OwnedTensor
Pass: Any = call.Pass
RunCounts: Any = call.RunCounts
SaveOptions: Any = call.SaveOptions
StepReport: Any = call.StepReport
TensorCounts: Any = call.TensorCounts
TensorSpec: Any = call.TensorSpec
Text: Any = call.Text
WholeTensor: Any = call.WholeTensor
WorldInfo: Any = call.WorldInfo
WorldOptions: Any = call.WorldOptions

WEIGHTS, GRADIENT, FIRST_MOMENT = call.WEIGHTS, call.GRADIENT, call.FIRST_MOMENT
UPDATE_DEFAULT, UPDATE_MUON, UPDATE_ADAMW = call.UPDATE_DEFAULT, call.UPDATE_MUON, call.UPDATE_ADAMW
STORED_WEIGHTS, EVERY_RANK = call.STORED_WEIGHTS, call.EVERY_RANK
SUM, MAX = call.SUM, call.MAX
FORWARD, BACKWARD = call.FORWARD, call.BACKWARD
BACKWARD_INPUTS, BACKWARD_WEIGHTS = call.BACKWARD_INPUTS, call.BACKWARD_WEIGHTS
MAX_DIMS, MAX_STATES, FIND_NODES = call.MAX_DIMS, call.MAX_STATES, call.FIND_NODES
ERR_INPUT, ERR_CHECKPOINT = call.ERR_INPUT, call.ERR_CHECKPOINT
WEIGHT_DTYPES = {torch.float32: call.F32, torch.bfloat16: call.BF16, torch.float16: call.F16}
DTYPES = WEIGHT_DTYPES | {torch.float64: call.F64, torch.int64: call.I64, torch.uint8: call.U8}


def version() -> str:
    return call.version()


def as_plain(struct: Any) -> dict[str, Any]:
    """As nested dicts, with None for what is not known."""
    plain: dict[str, Any] = {}
    for path, value in struct.as_dict().items():
        *outer, name = path.split(".")
        inner = plain
        for part in outer:
            inner = inner.setdefault(part, {})
        is_known = value is not None and (isinstance(value, bytes) or math.isfinite(value))
        inner[name] = value.decode() if isinstance(value, bytes) else value if is_known else None
    del plain["size"]
    return plain


_somewhere = ctypes.c_int64()


def address_of(tensor: torch.Tensor) -> int:
    # An empty tensor has no address, and the runtime takes none for a mistake.
    return tensor.data_ptr() or ctypes.addressof(_somewhere)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor in host memory, without a copy."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(address_of(tensor)))


def borrow(address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor on the runtime's memory, without a copy."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device=device)
    # A failed backward keeps tensors past Python's end, when freeing one made by torch.frombuffer would crash.
    storage = torch._C._construct_storage_from_data_pointer(address, device, count * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape)  # type: ignore[call-overload]
