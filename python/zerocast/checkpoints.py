"""What a PyTorch host adds to the runtime's checkpoint: buffers, and its own state."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import secrets
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from . import plain_values
from ._library import MAX_DIMS, Attachment, LoadOptions, SaveOptions, Text, ZerocastError, address_of, call
from .exports import export_files
from .placement import placement_of
from .state import Slot, State
from .to_fp32 import leave_script
from .world import barrier, sync_tensor

HOST_STATE = "state.json"
# In the host's state: what a tensor's owner saves and loads, by that tensor's name and its own.
OF_TENSORS = "of_tensors"
STORED_TYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.complex64: "C64",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL",
    torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2",
}  # fmt: skip


Entries = tuple[dict[str, Slot], dict[str, Tensor], dict[str, Any]]


def entries_of(module: nn.Module) -> Entries:
    """The state dict in three: what the runtime holds, other tensors, and modules' extra state."""
    slots, buffers, extras = {}, {}, {}
    for name, value in module.state_dict(keep_vars=True).items():
        if isinstance(slot := getattr(placement_of(value), "home", None), Slot):
            slots[name] = slot
        elif name.endswith("_extra_state"):
            extras[name] = value
        else:
            buffers[name] = value
    return slots, buffers, extras


def as_text(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def _on_host(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in STORED_TYPES or tensor.dim() > MAX_DIMS:
        raise TypeError(f"{name} has {tensor.dim()} dimensions of {tensor.dtype}, which a checkpoint cannot hold")
    return tensor.detach().cpu().contiguous()


def host_files(host_state: dict[str, Any]) -> dict[str, Tensor]:
    tensors: list[Tensor] = []
    parts = {key: plain_values.encode(value, tensors, key) for key, value in host_state.items()}
    return {HOST_STATE: as_text(parts)} | {f"tensor{number}": tensor for number, tensor in enumerate(tensors)}


def _collect(
    state: State, module: nn.Module, entries: Entries, host_state: dict[str, Any]
) -> dict[tuple[str, bool], Tensor]:
    slots, buffers, extras = entries
    own = host_files(host_state | {"extras": extras})
    if state.world.rank == 0:
        files = export_files(module, {name: slot.name for name, slot in slots.items()})
        own |= {name: as_text(value) for name, value in files.items()}
    kinds = ((own, False), (buffers, True))
    return {(name, is_buffer): _on_host(name, tensor) for named, is_buffer in kinds for name, tensor in named.items()}


def save(state: State, module: nn.Module, entries: Entries, host_state: dict[str, Any], options: SaveOptions) -> None:
    refusal: Exception | None = None
    try:
        owned = {key: _on_host(key[0], its) for key, its in host_state.pop(OF_TENSORS, {}).items()}
        tensors = _collect(state, module, entries, host_state)
    except (TypeError, ValueError) as error:
        refusal = error
    if sync_tensor(torch.tensor(int(refusal is not None)), "sum"):
        raise refusal or ValueError("another rank has state that a checkpoint cannot hold")
    listed = [(name, is_buffer, None, tensor) for (name, is_buffer), tensor in tensors.items()]
    attachments = [
        Attachment(
            name=name.encode(),
            dtype=STORED_TYPES[tensor.dtype].encode(),
            dims=tensor.dim(),
            shape=tensor.shape,
            data=address_of(tensor),
            is_buffer=is_buffer,
            of_tensor=of_tensor,
        )
        for name, is_buffer, of_tensor, tensor in listed + [(n, False, t.encode(), x) for (t, n), x in owned.items()]
    ]
    options.attachments, options.attachment_count = b"".join(map(bytes, attachments)), len(attachments)
    call.save_checkpoint(state.handle, options)
    if state.world.rank == 0:
        leave_script(Path(os.fsdecode(options.folder)))


def _attachments(state: State) -> Iterator[tuple[tuple[str, bool | str], Tensor]]:
    """By name, and by whether each is a buffer or else by the tensor that it belongs to."""
    types = {name: dtype for dtype, name in STORED_TYPES.items()}
    for index in itertools.count():
        call.loaded_attachment(state.handle, index, found := Attachment())
        if not found.name:
            return
        tensor = torch.empty(found.shape[: found.dims], dtype=types[found.dtype.decode()], device="cpu")
        ctypes.memmove(address_of(tensor), found.data, tensor.nbytes)
        yield (found.name.decode(), found.of_tensor.decode() if found.of_tensor else found.is_buffer), tensor


class Loaded(NamedTuple):
    path: str
    host_state: dict[str, Any]
    other_buffers: list[str]
    codes: dict[str, Tensor]


def _restore_buffers(buffers: dict[str, Tensor], stored: dict[str, Tensor]) -> list[str]:
    """Returns those that only one side has, or that have another shape."""
    fitting = {name for name, tensor in stored.items() if name in buffers and buffers[name].shape == tensor.shape}
    for name in fitting:
        buffers[name].data.copy_(stored[name])
    return sorted((buffers.keys() | stored.keys()) - fitting)


def _decode(files: dict[str, Tensor]) -> dict[str, Any]:
    text = files.get(HOST_STATE)
    parts = {} if text is None else json.loads(ctypes.string_at(address_of(text), text.nbytes))
    return {key: plain_values.decode(part, lambda n: files[f"tensor{n}"]) for key, part in parts.items()}


def read_host_state(folder: Path, rank: int) -> dict[str, Any]:
    """Without an engine, which would refuse a checkpoint of other shapes."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    own = f"{manifest['run']}-{manifest['id']}-{rank if rank < manifest['files'] else 0:05}.safetensors"
    with safe_open(folder / Path(own).name, "pt") as file:
        names = [name for name in file.keys() if name.startswith("host/")]  # noqa: SIM118
        return _decode({name.removeprefix("host/"): file.get_tensor(name).clone() for name in names})


def load(state: State, module: nn.Module, entries: Entries, options: LoadOptions, codes: list[str]) -> Loaded | None:
    """The buffers that `codes` names are handed back. One that is missing counts as another buffer."""
    try:
        call.load_checkpoint(state.handle, options, path := Text())
    except ZerocastError as error:
        if any((folder := Path(os.fsdecode(options.folder or b""))).glob("*/*_model_states.pt")):
            advice = f"{folder} has a checkpoint of DeepSpeed's; convert it with python -m zerocast.import_deepspeed"
            error.args = (f"{error}. {advice}",)
        raise
    if not path.value:
        return None
    tensors = dict(_attachments(state))
    owned = {(of, name): tensors.pop((name, of)) for name, of in list(tensors) if isinstance(of, str)}
    buffers = {name: tensor for (name, buffer), tensor in tensors.items() if buffer}
    found = {name: buffers.pop(name) for name in codes if name in buffers}
    other_buffers = _restore_buffers(entries[1], buffers) + [name for name in codes if name not in found]
    host_state = _decode({name: tensor for (name, buffer), tensor in tensors.items() if not buffer})
    here = entries_of(module)[2]
    for name, extra in host_state.pop("extras", {}).items():
        if name in here:
            module.get_submodule(name.rpartition(".")[0]).set_extra_state(extra)
    return Loaded(os.fsdecode(path.value), host_state | {OF_TENSORS: owned}, other_buffers, found)


def safetensors_header(layout: dict[str, tuple[torch.dtype, torch.Size]], **metadata: str) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in layout.items():
        begin, end = end, end + shape.numel() * dtype.itemsize
        entries[name] = {"dtype": STORED_TYPES[dtype], "shape": list(shape), "data_offsets": [begin, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _weights_for_rank_0(state: State, slots: Iterable[Slot]) -> Iterator[Any]:
    """Collective. They cross to host memory there alone; the other ranks get a None for each."""
    for batch in state.batches(slots):
        for whole in state.read_global(batch, wants_copy=state.world.rank == 0):
            yield None if whole is None else whole.cpu()


def whole_state_dict(state: State, entries: Entries, without_frozen: bool) -> dict[str, Any] | None:
    """For rank 0, in the model's type and in host memory. Tied names share a tensor."""
    slots, buffers, extras = entries
    wanted = {name: slot for name, slot in slots.items() if slot.parameter.requires_grad or not without_frozen}
    distinct = dict.fromkeys(wanted.values())
    whole = dict(zip(distinct, _weights_for_rank_0(state, distinct), strict=True))
    if state.world.rank != 0:
        return None
    copies = {name: buffer.detach().to("cpu", copy=True) for name, buffer in buffers.items()}
    return {name: whole[slot] for name, slot in wanted.items()} | copies | extras


def save_whole_weights(state: State, entries: Entries, path: Path) -> None:
    """Rank 0 writes them in the model's type: to safetensors a batch at a time, and otherwise with torch.save."""
    slots, buffers, extras = entries
    layout = {name: (slot.dtype, slot.global_shape) for name, slot in slots.items()}
    layout |= {name: (buffer.dtype, buffer.shape) for name, buffer in buffers.items()}
    layout = dict(sorted(layout.items(), key=lambda item: -item[1][0].itemsize))
    weights = _weights_for_rank_0(state, [slots[name] for name in layout if name in slots])
    values = (next(weights) if name in slots else _on_host(name, buffers[name]) for name in layout)
    part = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")  # another job may write the same file
    try:
        if state.world.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
            with part.open("wb") as file:
                if path.suffix == ".safetensors":
                    file.write(safetensors_header(layout, format="pt"))
                    file.writelines(ctypes.string_at(address_of(value), value.nbytes) for value in values)
                else:
                    torch.save(dict(zip(layout, values, strict=True)) | extras, file)
                file.flush()
                os.fsync(file.fileno())
            part.replace(path)
    finally:
        with contextlib.suppress(OSError):
            part.unlink()
        for _ in weights:  # each read is collective
            pass
        barrier()
