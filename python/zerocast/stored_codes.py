"""Loads a checkpoint that has a quantized layer's codes and scales as buffers, into an engine that holds them itself.

Format version 1 has them so, and so does an 8-bit model's checkpoint below stage 3.
"""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from ._library import LoadOptions
from .import_deepspeed.source import find_checkpoint
from .state import Slot, State
from .storage_types import PACKED


def kept_as_buffers(state: State, slots: dict[str, Slot], options: LoadOptions) -> list[str]:
    """Collective, before a load. Their names in the state dict. If the checkpoint lacks no other tensor of the engine
    and has no further one, this lets the load go on without them. For any fault, the load itself gives the error."""
    packed = {key: slot.name for key, slot in slots.items() if hasattr(slot.parameter, PACKED)}
    if not state.world.largest([bool(packed)])[0]:
        return []
    ours = listed = {slot.name for slot in state.slots}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        folder = find_checkpoint(Path(os.fsdecode(options.folder)), options.tag and os.fsdecode(options.tag))
        listed = {tensor["name"] for tensor in json.loads((folder / "manifest.json").read_bytes())["tensors"]}
    missing = {slot.name for slot in slots.values()} - listed
    any_missing, differs = state.world.largest([bool(missing), bool(missing - set(packed.values()) or listed - ours)])
    options.lenient |= bool(any_missing and not differs)
    return [key for key, name in packed.items() if name in missing]


def restore(module: nn.Module, codes: dict[str, Tensor]) -> list[str]:
    """Returns the names of those that have another shape."""
    entries = module.state_dict() if codes else {}
    with torch.no_grad():
        for key, values in codes.items():
            if entries[key].shape == values.shape:
                entries[key].copy_(values)
    return [key for key, values in codes.items() if entries[key].shape != values.shape]
