"""Every rank must declare the whole model, so the stages tell each other of their layers."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._library import call
from ..mesh import Mesh
from ..optimizers import Group
from ..placement import placement_of
from ..splits import Split, is_partial, mark_partial, mark_split, split_of
from ..state import Outline
from ..storage_types import StorageTypes, can_hold
from ..world import all_gather
from .module import PipelineModule, TiedLayerSpec, kind_of


class Entry(NamedTuple):
    layer: int
    name: str
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    group: int | None
    tie: object  # equal for the uses of one weight
    split: tuple[str, int, tuple[int, ...]] | None  # its axis by name, its dimension and its sections
    is_partial: bool


def _own_entries(module: PipelineModule, groups: list[Group], types: StorageTypes) -> Iterator[Entry]:
    group_of = {parameter: number for number, group in enumerate(groups) for parameter in group["params"]}
    first_uses: dict[nn.Parameter, object] = {}
    for number, spec in enumerate(module.specs):
        layer = module._modules.get(str(number), spec)
        named = dict(layer.named_parameters()) if isinstance(layer, nn.Module) else {}
        tied = spec.tied_weight_attr if isinstance(spec, TiedLayerSpec) and number in module.forwards else []
        if missing := set(tied) - set(named):
            raise ValueError(f"layer {number} has no parameter {', '.join(sorted(missing))} to tie")
        for name, parameter in named.items():
            if placement_of(parameter):
                raise ValueError("a pipeline takes whole parameters; use LayerSpec in place of zero.Init")
            tie = first_uses.setdefault(parameter, ("key", spec.key, name) if name in tied else (number, name))
            dtype, is_trained = (
                types.of(f"{number}.{name}", parameter),
                parameter.requires_grad and parameter in group_of,
            )
            if number in module.forwards and can_hold(f"{number}.{name}", parameter, dtype, is_trained):
                cut = (split.axis.name, split.dim, split.sections) if (split := split_of(parameter)) else None
                facts = parameter.shape, dtype, parameter.requires_grad, group_of.get(parameter)
                yield Entry(number, name, *facts, tie, cut, is_partial(parameter))
            elif number in module.forwards and split_of(parameter):
                raise ValueError(f"{number}.{name} is {dtype}; only float32, bfloat16 and float16 can be split")


def _entries_of_all(own: list[Entry], mesh: Mesh, briefs: bool) -> list[Any]:
    """A rank that is to join a running job has them from that job's briefing."""
    world = mesh.data.world
    if world.is_new and not world.briefing:
        raise ValueError("the job that this rank is to join has another model, which is no pipeline")
    stages = pickle.loads(world.briefing) if world.is_new else all_gather(own)[:: mesh.ranks_per_stage]
    if world.is_new:
        stages[mesh.pipeline.index : mesh.pipeline.index + 1] = [own]  # so that a difference is noticed
    elif briefs:
        briefing = pickle.dumps(stages)
        call.set_briefing(world.handle, briefing, len(briefing))
    return sorted((entry for stage in stages for entry in stage), key=lambda entry: entry.layer)


def outline_of(
    module: PipelineModule, groups: list[Group], dtype: torch.dtype, mesh: Mesh, briefs: bool
) -> tuple[Outline, list[Group]]:
    """Collective. Other stages' parameters get stand-ins without memory, also in the groups that are returned."""
    ranks = mesh.ranks_per_stage
    entries = _entries_of_all(list(_own_entries(module, groups, StorageTypes(module, dtype))), mesh, briefs)
    outline = Outline({str(number): {} for number in range(len(module.specs))})
    for number, (spec, cost) in enumerate(zip(module.specs, module.costs, strict=True)):
        outline.facts[number], outline.roots[number] = (
            cost.as_facts(kind_of(spec), dtype),
            module.stage_of[number] * ranks,
        )
    groups = [{**group, "params": list(group["params"])} for group in groups]
    firsts: dict[object, Entry] = {}
    for entry in entries:
        name, first = f"{entry.layer}.{entry.name}", firsts.setdefault(entry.tie, entry)
        if first is not entry:
            outline.ties[name] = f"{first.layer}.{first.name}"
        if (first.split, first.is_partial) != (entry.split, entry.is_partial):
            raise ValueError(f"{name} is tied to {outline.ties[name]}, but is split in another way; split both alike")
        if first.shape != entry.shape:
            raise ValueError(f"{name} is tied to {outline.ties[name]}, but has another shape")
        if entry.layer in module.forwards:
            parameter = module.get_parameter(name)
        else:
            parameter = nn.Parameter(
                torch.zeros((), dtype=entry.dtype, device="cpu").expand(entry.shape), entry.requires_grad
            )
            if entry.split:
                mark_split(parameter, Split(getattr(mesh, entry.split[0]), *entry.split[1:]))
            if entry.is_partial:
                mark_partial(parameter)
            if entry.group is not None and entry.group < len(groups):
                groups[entry.group]["params"].append(parameter)
        outline.units[str(entry.layer)][name], outline.dtypes[name] = parameter, entry.dtype
    return outline, groups
