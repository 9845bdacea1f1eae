"""Models that split themselves over an mpu's tensor group, and mark their slices as Megatron does."""

from __future__ import annotations

import torch
import xxhash
from torch import Tensor, nn

from .. import initial_shards
from .._library import bytes_of
from ..initial_shards import InitialShard
from ..mesh import Axis
from ..placement import placement_of
from ..splits import Split, mark_partial, mark_split, split_of
from ..storages import unobserved
from ..world import all_gather

HOW_TO_MARK = "set its tensor_model_parallel to True, and its partition_dim to the dimension that is cut"


def _read_mark(name: str, parameter: Tensor, axis: Axis) -> None:
    if not (getattr(parameter, "tensor_model_parallel", False) or getattr(parameter, "model_parallel", False)):
        if getattr(parameter, "sequence_parallel", False):  # Megatron's norms, of which each rank sees some tokens
            mark_partial(parameter)
        return
    dim, packed = getattr(parameter, "partition_dim", None), getattr(parameter, "partition_stride", 1)
    if not isinstance(dim, int) or not -parameter.dim() <= dim < parameter.dim():
        raise ValueError(f"{name} is marked as a slice, but its partition_dim is {dim}; {HOW_TO_MARK}")
    if packed < 1 or parameter.shape[dim] % packed:
        raise ValueError(f"{name} has a partition_stride of {packed}, which does not divide {parameter.shape[dim]}")
    home = getattr(placement_of(parameter), "home", None)
    if isinstance(home, InitialShard) and not home.holders:
        raise ValueError(f"zero.Init has given every rank the first one's slice of {name}; call zero.Init(mpu=mpu)")
    sections = (parameter.shape[dim] // packed * axis.size,) * packed if packed > 1 else ()
    mark_split(parameter, Split(axis, dim % parameter.dim(), sections))


def _digest(parameter: Tensor) -> int:
    """Collective under zero.Init. Values that all ranks share out are the same on all."""
    home = getattr(placement_of(parameter), "home", None)
    if parameter.is_meta or nn.parameter.is_lazy(parameter) or (home and not home.holders):
        return 0
    values = parameter.detach().to("cpu", copy=bool(home)).contiguous()
    return xxhash.xxh3_64_intdigest(bytes_of(values)) >> 1


def read_marks(module: nn.Module, axis: Axis) -> None:
    """Collective. All ranks will take rank 0's values of an unmarked parameter, which would destroy a slice."""
    for name, parameter in module.named_parameters():
        if not split_of(parameter):
            _read_mark(name, parameter, axis)
    unmarked = {name: _digest(parameter) for name, parameter in module.named_parameters() if not split_of(parameter)}
    digests = axis.all_gather(torch.tensor([0, *unmarked.values()], device=axis.world.device))[:, 1:].cpu()
    complaint = ""
    for member, number in (digests != digests[0]).nonzero()[:1].tolist():
        complaint = (
            f"{list(unmarked)[number]} differs between ranks {axis.ranks[0]} and {axis.ranks[member]}, which are of "
            f"one tensor group. If it is a slice, {HOW_TO_MARK}; otherwise seed those ranks alike"
        )
    if axis.world.largest([bool(complaint)])[0]:
        raise ValueError(next(filter(None, all_gather(complaint))))


def share_among_all(module: nn.Module) -> None:
    """Collective. `zero.Init(mpu=...)` has had to take every parameter for a slice; this undoes it for the others."""
    for parameter in module.parameters():
        placement = placement_of(parameter)
        if placement and isinstance(home := placement.home, InitialShard) and home.holders and not split_of(parameter):
            with unobserved():
                values = placement.values if initial_shards.forget(placement) else initial_shards.read_all([home])[0]
                home.holders = None
                initial_shards.write_all([home], [placement], [values], root=0)
                placement.drop()
