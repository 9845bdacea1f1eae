"""Writes a checkpoint of one file, a few MiB at a time. docs/checkpoints.md has the format.

The runtime's writer needs an engine that holds the whole state. This one keeps to version 1 of the format, which no
release changes or drops.
"""

from __future__ import annotations

import ctypes
import json
import os
import secrets
import struct
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from ..checkpoints import as_text, host_files, safetensors_header
from .pickles import dense, page_out
from .source import Source

BLOCK = 1 << 20


@dataclass
class Entry:
    dtype: torch.dtype
    shape: torch.Size
    pieces: list[Tensor]
    less: float = 0


def _entries(source: Source) -> dict[str, Entry]:
    entries = {}
    groups = [{key: group[key] for key in group if key not in ("params", "step")} for group in source.groups]
    # Our Adagrad adds its initial value at each update, and PyTorch's keeps it in the sum.
    initial = groups[0].get("initial_accumulator_value", 0) if groups and source.family == "Adagrad" else 0
    for name, parameter in source.parameters.items():
        flat = torch.Size([parameter.shape.numel()])
        entries[f"weights/{name}@0"] = Entry(torch.float32, flat, parameter.weights)
        for number, pieces in enumerate(parameter.states):
            entries[f"state{number}/{name}@0"] = Entry(torch.float32, flat, pieces, initial)
    facts = source.facts
    host_state = {
        "client_state": source.client_state,
        "micro_steps": facts["global_steps"] * facts["ds_config"].get("gradient_accumulation_steps", 1),
        "param_groups": groups,
        "lr_scheduler": facts["lr_scheduler"],
        "extras": source.extras,
    }
    if source.family == "custom":
        host_state["on_shards"] = {name: parameter.counters for name, parameter in source.parameters.items()}
    host = host_files(host_state) | {"export.json": as_text({"aliases": source.aliases})}
    for prefix, tensors in (("host", host), ("buffer", source.buffers)):
        entries |= {f"{prefix}/{name}": Entry(x.dtype, x.shape, [dense(x).view(-1)]) for name, x in tensors.items()}
    return dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))


def _blocks(entries: Iterable[Entry]) -> Iterator[bytearray]:
    pending = bytearray()
    for entry in entries:
        for part in (part for piece in entry.pieces for part in piece.split(BLOCK)):
            values = part.to(entry.dtype) - entry.less if entry.less else part.to(entry.dtype)
            pending += ctypes.string_at(values.data_ptr(), values.nbytes)
            page_out(part)
            while len(pending) >= BLOCK:
                yield pending[:BLOCK]
                del pending[:BLOCK]
    if pending:
        yield pending


def _file_contents(entries: dict[str, Entry], name: str) -> Iterator[bytes | bytearray]:
    layout = {key: (entry.dtype, entry.shape) for key, entry in entries.items()}
    blocks = -(-sum(shape.numel() * dtype.itemsize for dtype, shape in layout.values()) // BLOCK)
    header = safetensors_header(layout | {"checksums": (torch.uint8, torch.Size([8 * (blocks + 1)]))}, name=name)
    yield header
    checksums = bytearray()
    for block in _blocks(entries.values()):
        checksums += struct.pack("<Q", xxh3_64_intdigest(block))
        yield block
    yield checksums + struct.pack("<Q", xxh3_64_intdigest(checksums, xxh3_64_intdigest(header[8:])))


def _manifest(source: Source, run: str, save: str) -> bytes:
    facts = source.facts
    contents: dict[str, Any] = {
        "format": "zerocast-checkpoint",
        "version": 1,
        "run": run,
        "id": save,
        "saved_at_ms": int(1000 * time.time()),
        "files": 1,
        "steps": facts["global_steps"],
        "skipped_steps": facts["skipped_steps"],
        "samples": int(facts.get("global_samples", 0)),
        "updates": source.updates,
        "optimizer": {"type": source.family, "states": len(source.state_names)},
        "scaler": source.scaler(),
        "groups": [],
        "tensors": [
            {
                "name": name,
                "shape": list(parameter.shape),
                "frozen": parameter.frozen or source.family == "none",
                "updates": int(parameter.counters.get("step", 0)),
                "slices": [[0, 1, parameter.shape.numel()]] if parameter.shape.numel() else [],
            }
            for name, parameter in source.parameters.items()
        ],
        "config": {"imported_from": f"DeepSpeed {facts.get('ds_version')}, stage {source.stage}"},
    }
    sealed = f'",\n{json.dumps(contents)[1:]}\n'.encode()
    return f'{{"checksum": "{xxh3_64_hexdigest(sealed)}'.encode() + sealed


def write_durably(path: Path, parts: Iterable[bytes | bytearray]) -> None:
    with path.open("xb") as file:
        file.writelines(parts)
        file.flush()
        os.fsync(file.fileno())


def write_checkpoint(source: Source, folder: Path) -> None:
    run, save = secrets.token_hex(8), secrets.token_hex(8)
    name = f"{run}-{save}-00000.safetensors"
    folder.mkdir()
    write_durably(folder / name, _file_contents(_entries(source), name))
    write_durably(folder / "manifest.json", [_manifest(source, run, save)])
