"""A checkpoint's whole weights, without an engine."""

from __future__ import annotations

import json
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ._library import ZerocastError
from .checkpoints import STORED_TYPES
from .command import PROGRAM
from .import_deepspeed.source import Source, find_checkpoint

__all__ = ["get_fp32_state_dict_from_zero_checkpoint"]


def _map_safetensors(path: Path) -> dict[str, Tensor]:
    data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)
    with path.open("rb") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        data = data[file.tell() :]
    header.pop("__metadata__")
    types = {name: dtype for dtype, name in STORED_TYPES.items()}
    return {
        name: data[slice(*entry["data_offsets"])].view(types[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }


def _read_ours(folder: Path, without_frozen: bool) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        path, flags = Path(scratch) / "weights.safetensors", ["--exclude-frozen-parameters"] * without_frozen
        done = subprocess.run(
            [PROGRAM, "checkpoint", "export", folder.absolute(), path, *flags], capture_output=True, text=True
        )
        if done.returncode:
            raise ZerocastError(done.stderr.strip())
        return _map_safetensors(path)


def _read_deepspeeds(folder: Path, without_frozen: bool) -> dict[str, Tensor]:
    source = Source(folder)
    wanted = {name: found for name, found in source.parameters.items() if not (without_frozen and found.frozen)}
    weights = {name: torch.empty(parameter.shape) for name, parameter in wanted.items()}
    for name, parameter in wanted.items():
        places = weights[name].view(-1).split([len(piece) for piece in parameter.weights])
        for place, piece in zip(places, parameter.weights, strict=True):
            place.copy_(piece)
    weights |= {alias: weights[name] for alias, name in source.aliases.items() if name in wanted}
    return weights | source.buffers


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | Path, tag: str | None = None, exclude_frozen_parameters: bool = False
) -> dict[str, Tensor]:
    """From a checkpoint of Zerocast's, which passes through a temporary file, or of DeepSpeed's."""
    folder = find_checkpoint(Path(checkpoint_dir), tag)
    read = _read_ours if (folder / "manifest.json").exists() else _read_deepspeeds
    return {
        name: value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)
        for name, value in read(folder, exclude_frozen_parameters).items()
    }
