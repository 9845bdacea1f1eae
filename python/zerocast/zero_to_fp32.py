"""A checkpoint's whole weights, without an engine."""

from __future__ import annotations

import json
import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ._library import ZerocastError, bytes_of
from .checkpoints import safetensors_header
from .command import PROGRAM
from .import_deepspeed.source import Source, find_checkpoint

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "convert_zero_checkpoint_to_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]
OUTPUT_TYPES = {
    "float32": torch.float32, "fp32": torch.float32, "float16": torch.float16, "fp16": torch.float16,
    "bfloat16": torch.bfloat16, "bf16": torch.bfloat16,
}  # fmt: skip


def _read_ours(folder: Path, without_frozen: bool) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as scratch:
        path, flags = Path(scratch) / "weights.safetensors", ["--exclude-frozen-parameters"] * without_frozen
        done = subprocess.run(
            [PROGRAM, "checkpoint", "export", folder.absolute(), path, *flags], capture_output=True, text=True
        )
        if done.returncode:
            raise ZerocastError(done.stderr.strip())
        with safe_open(path, "pt") as file:  # which maps it, so the tensors outlive its name
            return {name: file.get_tensor(name) for name in file.offset_keys()}


class Pieces:
    """A weight that is still in the files of DeepSpeed's ranks. `contiguous()` reads it, as for a mapped tensor."""

    def __init__(self, pieces: list[Tensor], shape: Sequence[int]) -> None:
        self.pieces, self.shape, self.dtype = pieces, torch.Size(shape), torch.float32

    def contiguous(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for place, piece in zip(whole.view(-1).split([*map(len, self.pieces)]), self.pieces, strict=True):
            place.copy_(piece)
        return whole


def _read_deepspeeds(folder: Path, without_frozen: bool) -> dict[str, Any]:
    source = Source(folder)
    weights = {
        name: Pieces(found.weights, found.shape)
        for name, found in source.parameters.items()
        if not (without_frozen and found.frozen)
    }
    weights |= {alias: weights[name] for alias, name in source.aliases.items() if name in weights}
    return weights | source.buffers


def _type_of(value: Any, dtype: torch.dtype) -> torch.dtype:
    return dtype if value.dtype.is_floating_point else value.dtype


def _in_memory(value: Any, dtype: torch.dtype) -> Tensor:
    return value.contiguous().to(_type_of(value, dtype), copy=isinstance(value, Tensor))


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | Path, tag: str | None = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    """From a checkpoint of Zerocast's, which passes through a temporary file, or of DeepSpeed's. With `lazy_mode` a
    value takes memory only once its `contiguous()` is read."""
    folder = find_checkpoint(Path(checkpoint_dir), tag)
    read = _read_ours if (folder / "manifest.json").exists() else _read_deepspeeds
    values = read(folder, exclude_frozen_parameters)
    return values if lazy_mode else {name: _in_memory(value, torch.float32) for name, value in values.items()}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: str | Path, tag: str | None = None
) -> nn.Module:
    """Moves the model to the CPU, and loads the weights whose names it has."""
    weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not weights.keys() & model.state_dict(keep_vars=True).keys():
        raise ValueError(f"the model has none of the names in {checkpoint_dir}, such as {next(iter(weights), None)}")
    model.cpu().load_state_dict(weights, strict=False)
    return model


def _bytes_in(size: int | str | None) -> float:
    if size is None:
        return math.inf
    if not (found := re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(size).strip().upper())):
        raise ValueError(f"max_shard_size is {size!r}; it must be a size such as 5GB")
    number, prefix, is_binary = found.groups()
    return float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " ")


def _cut_into_files(sizes: dict[str, int], most: float) -> list[list[str]]:
    files: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if files[-1] and used + size > most:
            files.append([])
            used = 0
        files[-1].append(name)
        used += size
    return files


def _write(path: Path, values: dict[str, Any], dtype: torch.dtype) -> None:
    if path.suffix != ".safetensors":
        torch.save({name: _in_memory(value, dtype) for name, value in values.items()}, path)
        return
    names = sorted(values, key=lambda name: -_type_of(values[name], dtype).itemsize)  # which keeps each one aligned
    layout = {name: (_type_of(values[name], dtype), values[name].shape) for name in names}
    with path.open("wb") as file:
        file.write(safetensors_header(layout, format="pt"))
        for name in names:
            whole = _in_memory(values[name], dtype)
            file.write(bytes_of(whole))


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes the files that Transformers' `from_pretrained` reads, with at most one of them in memory."""
    if (wanted := OUTPUT_TYPES.get(str(dtype).removeprefix("torch."))) is None:
        raise ValueError(f"dtype is {dtype}; it must be one of {', '.join(OUTPUT_TYPES)}")
    most, folder = _bytes_in(max_shard_size), Path(output_dir)
    values = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters, lazy_mode=True)
    sizes = {name: value.shape.numel() * _type_of(value, wanted).itemsize for name, value in values.items()}
    files = _cut_into_files(sizes, most)
    stem, ending = ("model", "safetensors") if safe_serialization else ("pytorch_model", "bin")
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file = f"{stem}-{number:05}-of-{len(files):05}.{ending}" if len(files) > 1 else f"{stem}.{ending}"
        _write(folder / file, {name: values[name] for name in names}, wanted)
        places |= dict.fromkeys(names, file)
    # What an earlier conversion left under the other name would be read in place of this one.
    index = folder / f"{stem}.{ending}.index.json"
    (folder / f"{stem}.{ending}" if len(files) > 1 else index).unlink(missing_ok=True)
    if len(files) > 1:
        index.write_text(json.dumps({"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}, indent=2))


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: str | Path,
    output_dir: str | Path,
    max_shard_size: int | str | None = "5GB",
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    convert_zero_checkpoint_to_state_dict(
        checkpoint_dir, output_dir, torch.float32, max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    )
