"""Lightning turns a checkpoint into one file by opening two of DeepSpeed's with `torch.load`: one for the ZeRO stage,
and one for its own state. A checkpoint of ours has no such files, so they are made in memory."""

from __future__ import annotations

import io
import json
import struct
from pathlib import Path
from typing import Any

import torch

from .. import plain_values
from ..checkpoints import HOST_STATE, STORED_TYPES


def _manifest_in(folder: Path) -> dict[str, Any] | None:
    path = folder / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else None


def _as_file(contents: dict[str, Any]) -> io.BytesIO:
    torch.save(contents, file := io.BytesIO())
    file.seek(0)
    return file


def _attachments_in(path: Path) -> dict[str, torch.Tensor]:
    types, tensors = {name: dtype for dtype, name in STORED_TYPES.items()}, {}
    with path.open("rb") as file:
        header = json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))
        data = torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)[file.tell() :]
    for name, entry in header.items():
        if name.startswith("host/"):
            aligned = data[slice(*entry["data_offsets"])].clone()
            tensors[name.removeprefix("host/")] = aligned.view(types[entry["dtype"]]).view(entry["shape"])
    return tensors


def _deepspeeds_files(folder: Path, pattern: str) -> list[str]:
    if not (paths := [str(path) for path in folder.glob(pattern)]):
        raise FileNotFoundError(f"{folder} has neither a manifest.json nor DeepSpeed's {pattern}")
    return sorted(paths, key=lambda path: (len(path), path))  # rank 10 comes after rank 9


def get_optim_files(checkpoint_dir: str | Path) -> list[Any]:
    """For a checkpoint of ours there is one, which holds only the stage."""
    if not (manifest := _manifest_in(Path(checkpoint_dir))):
        return _deepspeeds_files(Path(checkpoint_dir), "*_optim_states.pt")
    return [_as_file({"optimizer_state_dict": {"zero_stage": manifest["config"]["zero_optimization"]["stage"]}})]


def get_model_state_file(checkpoint_dir: str | Path, zero_stage: int) -> Any:
    """For a checkpoint of ours it holds only rank 0's `client_state`."""
    folder = Path(checkpoint_dir)
    if not (manifest := _manifest_in(folder)):
        return _deepspeeds_files(folder, "zero_pp_rank_0_" * (zero_stage == 3) + "mp_rank_00_model_states.pt")[0]
    tensors = _attachments_in(folder / Path(f"{manifest['run']}-{manifest['id']}-00000.safetensors").name)
    text = tensors.get(HOST_STATE)
    stored = None if text is None else json.loads(bytes(text.tolist())).get("client_state")
    return _as_file(plain_values.decode(stored, lambda number: tensors[f"tensor{number}"]) or {})
