"""Reads DeepSpeed's pickles without DeepSpeed, and without running anything that they name."""

from __future__ import annotations

import argparse
import ctypes
import mmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MADV_PAGEOUT = 21
SCALERS = "deepspeed.runtime.fp16.loss_scaler"
RECORDS = (
    f"{SCALERS}.LossScaler",
    f"{SCALERS}.DynamicLossScaler",
    f"{SCALERS}.LossScaleConfig",
    "deepspeed.utils.tensor_fragment.fragment_address",
)
ENUMS = (f"{SCALERS}.LossScaleProfile", "deepspeed.runtime.zero.config.ZeroStageEnum")


class Refused(ValueError):
    """The checkpoint cannot be imported."""


def _allowed() -> list[Any]:
    """Each of DeepSpeed's classes is read as a bare record, or as its value. Python 3.11 pickles enums by getattr."""
    records = [(type("Record", (), {}), name) for name in RECORDS]
    values = [(lambda value: value, name) for name in ENUMS]
    return [*records, *values, (lambda _, name: name, "builtins.getattr"), argparse.Namespace]


def load(path: Path) -> dict[str, Any]:
    """Its tensors stay in the file."""
    if not path.is_file():
        raise Refused(f"{path} is missing")
    try:
        with torch.serialization.safe_globals(_allowed()):
            others = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            contents = None if others else torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # an unpickler raises nearly anything
        raise Refused(f"{path} cannot be read: {str(error)[-500:]!r}") from error
    if others:
        raise Refused(f"{path} holds objects that are not allowed, since loading them could run code: {sorted(others)}")
    if not isinstance(contents, dict):
        raise Refused(f"{path} is not DeepSpeed's")
    return contents


def dense(tensor: Tensor) -> Tensor:
    """A view can claim to be far larger than its file."""
    if tensor.nbytes > tensor.untyped_storage().nbytes():
        raise Refused(f"a tensor of {tuple(tensor.shape)} is larger than its storage")
    return tensor.detach().contiguous()


def page_out(tensor: Tensor) -> None:
    """Gives back the pages that reading it brought in."""
    lead = tensor.data_ptr() % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(
        ctypes.c_void_p(tensor.data_ptr() - lead), ctypes.c_size_t(tensor.nbytes + lead), MADV_PAGEOUT
    )
