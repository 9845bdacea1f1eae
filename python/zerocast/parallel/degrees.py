"""The ways to ask for a mesh besides the config: `mpu`, `mesh_param` and `tp_model_init`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from .._library import Handle, call
from ..config import loaded, override, resolve
from ..mesh import Axis, Mesh

KEYS = {"tensor": "tensor_parallel.autotp_size", "sequence": "sequence_parallel_size"}
# What an mpu's calls name each axis. The first that it has counts, since Megatron's "model" may include the pipeline.
MPU_WORDS = {
    "tensor": ("tensor_model", "slice", "model"),
    "sequence": ("sequence",),
    "expert": ("expert_model",),
    "pipeline": ("pipeline_model", "pipe"),
}


class Asked(NamedTuple):
    """What `tp_model_init` notes on a model."""

    size: int
    dtype: torch.dtype | None
    ranks: list[int] | None


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: torch.dtype | None = None, config: Any = None, tp_group: Any = None
) -> nn.Module:
    """Asks for `tp_size` tensor ranks, as `tensor_parallel.autotp_size` does, and returns the model.

    The model is split only by `initialize`; see docs/tensor-parallelism.md.
    """
    if not isinstance(tp_size, int) or tp_size < 1:
        raise ValueError(f"tp_size is {tp_size!r}; it must be a whole number from 1")
    ranks = None if tp_group is None else distributed.get_process_group_ranks(tp_group)
    vars(model)["_zerocast_tensor_degree"] = Asked(tp_size, dtype, ranks)
    return model


def ask_mpu(mpu: Any, axis: str, what: str, default: Any = None) -> Any:
    """`what` is "world_size" or "rank"."""
    if hasattr(mpu, "initialize_sequence_parallel") and (axis, what) != ("sequence", "world_size"):
        return default  # that of Ulysses, whose "model" is the sequence axis, and which follows the engine's mesh
    calls = (getattr(mpu, f"get_{word}_parallel_{what}", None) for word in MPU_WORDS[axis])
    return next((ask() for ask in calls if ask), default)


def _configured(source: Any, ranks: int) -> dict[str, int]:
    """The config's own degrees. Its batch may add up only once the others are known."""
    with loaded(source) as config:
        for key in (b"train_batch_size", b"data_parallel_size", b"scheduler"):
            call.config_set(config, key, b"null")
        override(config, "optimizer", {"type": "SGD"})
        resolved = resolve(config, ranks)
    return {"tensor": resolved["tensor_parallel"]["autotp_size"], "sequence": resolved["sequence_parallel_size"]}


@dataclass
class Degrees:
    model: nn.Module
    mpu: Any
    mesh_param: Any
    splits_itself: bool = False  # over the tensor axis
    splits_sequences: bool = False  # the script does, since it has asked for their groups as DeepSpeed's do

    def _asked(self) -> Asked | None:
        return next(
            (its for module in self.model.modules() if (its := vars(module).get("_zerocast_tensor_degree"))), None
        )

    def _wishes(self) -> list[tuple[str, str, int]]:
        """Each is an axis, who asks, and the degree."""
        wishes = [(axis, "the mpu", size) for axis in KEYS if (size := ask_mpu(self.mpu, axis, "world_size", 1)) > 1]
        if self.mesh_param is not None:
            pair = self.mesh_param if isinstance(self.mesh_param, tuple | list) else ()
            if len(pair) != 2 or not all(isinstance(size, int) and size > 0 for size in pair):
                raise ValueError(f"mesh_param is {self.mesh_param!r}; it must be (data ranks, sequence ranks)")
            wishes.append(("sequence", "mesh_param", pair[1]))
        return wishes + ([("tensor", "tp_model_init", asked.size)] if (asked := self._asked()) else [])

    def write_into(self, config: Handle, source: Any, ranks: int) -> None:
        if self.mpu is not None and not any(ask_mpu(self.mpu, axis, "world_size") for axis in KEYS):
            raise ValueError("an mpu needs get_model_parallel_world_size or get_sequence_parallel_world_size")
        if not (wishes := self._wishes()):
            return
        known = {axis: (f"the config's {KEYS[axis]}", n) for axis, n in _configured(source, ranks).items() if n > 1}
        is_automatic = "tensor" in known or self._asked()
        for axis, who, size in wishes:
            other, its = known.setdefault(axis, (who, size))
            if its != size:
                raise ValueError(f"{who} asks for {size} {axis} ranks, but {other} for {its}; make them agree")
            call.config_set(config, KEYS[axis].encode(), str(size).encode())
        self.splits_itself = "tensor" in known and not is_automatic

    def _check_place(self, axis: Axis) -> None:
        size, index = ask_mpu(self.mpu, axis.name, "world_size", 1), ask_mpu(self.mpu, axis.name, "rank", axis.index)
        if size > 1 and size != axis.size:
            cure = "give it a PipelineModule" if axis.name == "pipeline" else "use the config's expert_parallel"
            raise ValueError(f"the mpu has {size} {axis.name} ranks, but the engine {axis.size}; {cure}")
        if size > 1 and index != axis.index:
            raise ValueError(
                f"the mpu makes rank {axis.world.rank} number {index} of its {axis.name} group, but the engine's group "
                f"is of the ranks {axis.ranks}; order the axes as pipeline, data, sequence, tensor"
            )

    def settle(self, mesh: Mesh, config: Handle, dtype: torch.dtype) -> None:
        """Checks that the caller's idea of the groups is the engine's."""
        self.splits_sequences = mesh.sequence.size > 1 and (
            self.mesh_param is not None
            or ask_mpu(self.mpu, "sequence", "world_size", 1) > 1
            or "data_parallel_size" in resolve(config, mesh.data.world.first_size)
        )
        for axis in MPU_WORDS:
            self._check_place(getattr(mesh, axis))
        if self.mesh_param is not None and self.mesh_param[0] != mesh.data.size:
            raise ValueError(
                f"mesh_param is {tuple(self.mesh_param)}, but {mesh.data.world.size} ranks leave {mesh.data.size} for "
                f"the data; pass ({mesh.data.size}, {mesh.sequence.size})"
            )
        if not (asked := self._asked()):
            return
        if asked.ranks not in (None, mesh.tensor.ranks):
            raise ValueError(f"tp_group has the ranks {asked.ranks}, but this tensor group has {mesh.tensor.ranks}")
        kept = {parameter.dtype for parameter in self.model.parameters()} if dtype == torch.float32 else set()
        if asked.dtype not in {None, dtype, *kept}:
            raise ValueError(
                f"tp_model_init was given {asked.dtype}, but the engine trains in {dtype}; set the config's "
                "bf16.enabled or fp16.enabled to match"
            )
