"""DeepSpeed's import paths for sequence parallelism and tiling. A package stands before its members."""

from __future__ import annotations

from typing import Any

from . import groups, sequence, sequence_groups, tiles


def _named(module: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def get_sequence_parallel_group() -> Any:
    return sequence_groups.newest().get_sequence_parallel_group()


def get_sequence_parallel_rank() -> int:
    return sequence_groups.newest().get_sequence_parallel_rank()


def get_sequence_parallel_world_size() -> int:
    return sequence_groups.newest().get_sequence_parallel_world_size()


_CALLS = {
    its.__name__: its
    for its in (get_sequence_parallel_group, get_sequence_parallel_rank, get_sequence_parallel_world_size)
}
GROUPS = {f"_{name}": call for name, call in _CALLS.items()}
MODULES: dict[str, dict[str, Any]] = {
    "deepspeed.runtime.sequence_parallel": {},
    "deepspeed.runtime.sequence_parallel.parallel_state_sp": {
        "initialize_sequence_parallel": sequence_groups.register,
        **_CALLS,
        **{name.replace("sequence", "model"): call for name, call in _CALLS.items()},
        **{name[1:]: call for name, call in vars(groups).items() if name.startswith("_get_sequence_data")},
    },
    "deepspeed.runtime.sequence_parallel.ulysses_sp": {
        **_named(sequence, "UlyssesSPAttentionHF", "UlyssesSPDataLoaderAdapter"),
        **_named(tiles, "TiledFusedLogitsLoss", "TiledMLP", "sequence_tiled_compute"),
    },
    "deepspeed.sequence": {},
    "deepspeed.sequence.layer": _named(sequence, "DistributedAttention"),
}
