"""DeepSpeed's `utils.groups`, for the mesh of the newest engine. Asking for a group is collective the first time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import world
from ..absent import refuser
from ..mesh import Mesh, process_group_of

__getattr__ = refuser("deepspeed.utils.groups")
_mesh: Mesh | None = None


def use(mesh: Mesh) -> None:
    global _mesh
    _mesh = mesh


def current() -> Mesh | None:
    return _mesh if _mesh and world.has_joined() and _mesh.data.world is world.current() else None


def _size_and_stride(kind: str) -> tuple[int, int]:
    """Without a mesh, all ranks are data ranks."""
    if not (mesh := current()):
        return world.get_world_size() if kind.endswith("data") else 1, 1
    if inner := {"sequence_data": mesh.tensor, "expert_data": mesh.expert}.get(kind):
        return mesh.ranks_per_stage // inner.size, inner.size
    return getattr(mesh, kind).size, getattr(mesh, kind).stride


def _calls(kind: str) -> tuple[Callable[..., Any], Callable[..., int], Callable[..., int]]:
    """DeepSpeed's calls for experts take the name of a group. A mesh has only one."""

    def group(group_name: str = "") -> Any:
        return process_group_of(world.current(), *_size_and_stride(kind))

    def rank(group_name: str = "") -> int:
        size, stride = _size_and_stride(kind)
        return world.get_rank() // stride % size

    def world_size(group_name: str = "") -> int:
        return _size_and_stride(kind)[0]

    return group, rank, world_size


get_data_parallel_group, get_data_parallel_rank, get_data_parallel_world_size = _calls("data")
get_model_parallel_group, get_model_parallel_rank, get_model_parallel_world_size = _calls("tensor")
get_tensor_model_parallel_group, get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size = _calls("tensor")
_get_data_parallel_group, _get_data_parallel_rank, _get_data_parallel_world_size = _calls("data")
_get_model_parallel_world_size = get_model_parallel_world_size
_get_sequence_parallel_group, _get_sequence_parallel_rank, _get_sequence_parallel_world_size = _calls("sequence")
_get_expert_parallel_group, _get_expert_parallel_rank, _get_expert_parallel_world_size = _calls("expert")
_get_sequence_data_parallel_group, _get_sequence_data_parallel_rank, _get_sequence_data_parallel_world_size = _calls(
    "sequence_data"
)
_get_expert_data_parallel_group, _get_expert_data_parallel_rank, _get_expert_data_parallel_world_size = _calls(
    "expert_data"
)


def get_tensor_model_parallel_src_rank() -> int:
    return world.get_rank() - get_tensor_model_parallel_rank()


__all__ = [name for name in dir() if name.lstrip("_").startswith("get_")]
