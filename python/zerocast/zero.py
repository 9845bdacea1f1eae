"""DeepSpeed's `zero`: building a model in shards, and using its sharded parameters."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from . import batches, edits, initial_shards, saved_weights, world
from ._library import ZerocastError
from .absent import refuser
from .config import loaded, resolve
from .distributed import order_collectives
from .generation import gathered_for_generation as unwrap_model_for_generation
from .initial_shards import InitialShard, SpillFile, spill_file_for
from .mesh import Axis, Mesh
from .parallel.degrees import ask_mpu
from .parameters import ZeroParamStatus
from .placement import Placement, placement_of
from .rendezvous import Place
from .splits import holders_of, split_of
from .state import Slot, State, by_unit
from .storages import unobserved
from .tiling import TiledLinear
from .units import external_parameters

__all__ = [
    "GatheredParameters",
    "Init",
    "TiledLinear",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
    "unwrap_model_for_generation",
]
__getattr__ = refuser(__name__)


def _choose_spill_file(source: Any, remote_device: str | None) -> SpillFile | None:
    offload: dict[str, Any] = {}
    # A config may need the optimizer that only `initialize` gets, which reports its faults.
    with contextlib.suppress(ZerocastError), loaded({} if source is None else source) as config:
        offload = resolve(config, world.current().first_size)["zero_optimization"]["offload_param"]
    return spill_file_for(offload | {"device": "nvme"} if remote_device == "nvme" else offload, world.current())


def _building_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A default device that the caller has chosen stays."""
    return device if torch.get_default_device().type == "cpu" != device.type else contextlib.nullcontext()


def _holders(place: world.World, group: Any, mpu: Any) -> Axis | None:
    """Collective."""
    ranks = None if group is None else distributed.get_process_group_ranks(group)
    slices = place.size // len(ranks) if ranks else ask_mpu(mpu, "tensor", "world_size", 1)
    holders = Mesh.with_degrees(place, tensor=slices).tensor.holders if slices > 1 else None
    if ranks and ranks != (expected := holders.ranks if holders else list(range(place.size))):
        raise ValueError(f"zero.Init was given a data_parallel_group of the ranks {ranks}, and can take {expected}")
    return holders


def Init(
    module: nn.Module | None = None,
    data_parallel_group: Any = None,
    mem_efficient_linear: bool = True,
    remote_device: str | None = None,
    pin_memory: bool = False,
    config_dict_or_path: Any = None,
    config: Any = None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    mpu: Any = None,
) -> contextlib.AbstractContextManager[None]:
    """Collective. A context in which each new parameter is sharded, so that no rank holds the whole model.

    Build the model within it, and then call `initialize`, which applies the config and its precision. Until then the
    shards are in host memory, or on the disk to which `config` offloads parameters.

    - A `module` that is built already is sharded at once, without `with`.
    - A model that splits itself must give its `mpu`, or the `data_parallel_group` of the ranks that have the same
      slices.
    - With `enabled=False` the context does nothing.
    """
    if not enabled:
        return _sharding(None)

    def begin() -> Callable[[Any, str, Any], None]:
        world.init_distributed()
        order_collectives(place := world.current())
        file = _choose_spill_file(config if config_dict_or_path is None else config_dict_or_path, remote_device)
        return functools.partial(_shard, place, file, _holders(place, data_parallel_group, mpu))

    if module is not None:
        shard = begin()
        for name, parameter in module.named_parameters():
            shard(module, name, parameter)
        with unobserved():
            initial_shards.shard_oldest(world.current(), kept=0)
    return _sharding(begin)


def _shard(
    place: world.World, file: SpillFile | None, holders: Axis | None, _module: Any, name: str, parameter: Any
) -> None:
    if type(parameter) is nn.Parameter and parameter.is_floating_point() and not parameter.is_meta:
        placement = Placement(parameter, name)
        with unobserved():
            placement.label()
            initial_shards.shard(placement, InitialShard(place, file, holders_of(parameter) or holders))


@contextlib.contextmanager
def _sharding(begin: Callable[[], Callable[[Any, str, Any], None]] | None) -> Iterator[None]:
    if not begin:
        yield
        return
    shard, place = begin(), world.current()
    with nn.modules.module.register_module_parameter_registration_hook(shard), _building_on(place.device):
        yield
    with unobserved():
        initial_shards.shard_oldest(place, kept=0)


def _engines_of(placements: list[Placement]) -> Iterable[State]:
    return dict.fromkeys(its.home.state for its in placements if isinstance(its.home, Slot))


def _refuse_edits_of_one_slice(rank: int, placements: list[Placement]) -> None:
    """Collective. The usual `if rank == 0:` around an edit would change one slice, where it meant the whole tensor."""
    place = world.current()
    mine = [its for its in placements if (split := split_of(its.parameter)) and rank in split.axis.ranks]
    with unobserved():
        edited = {its for its in mine if its.has_edits()}
    names = [[its.name for its in mine if its in edited], [its.name for its in mine if its not in edited]]
    if not all(place.largest([*map(len, names)])):
        return
    said = world.all_gather(names)
    for name in sorted({name for its in said for name in its[0]} & {name for its in said for name in its[1]}):
        raise RuntimeError(
            f"{name} is split, and only some ranks of the group of rank {rank} have edited their slices; edit it on "
            "all ranks, within GatherReplacedLayerParams if that needs the global tensor"
        )


def _take_values_of(rank: int, placements: list[Placement]) -> None:
    place = world.current()
    if not 0 <= rank < place.size:
        raise ValueError(f"modifier_rank is {rank}, but the job has {place.size} ranks")
    if place.rendezvous.meet(Place.GATHERED, lambda: any(split_of(its.parameter) for its in placements)):
        _refuse_edits_of_one_slice(rank, placements)
    for state in _engines_of(placements):
        edits.store_values_of(rank, state, set(placements))
    unplanned = [its for its in placements if isinstance(its.home, InitialShard)]
    batches.broadcast(place, [its.values for its in unplanned], rank, [its.home.holders for its in unplanned])
    for placement in unplanned:
        placement.edited = True


def _fetch_together(placements: list[Placement]) -> list[Placement]:
    """Returns them a unit after the other, so that the rest take one gather for each. A rank may do that alone."""
    initial_shards.fetch_all([its for its in placements if isinstance(its.home, InitialShard)])
    ordered = dict.fromkeys(its for its in placements if not isinstance(its.home, Slot))
    for state in _engines_of(placements):
        homes = [its.home for its in placements if isinstance(its.home, Slot) and its.home.state is state]
        for slots in by_unit(homes).values():
            ordered |= dict.fromkeys(slot.placement for slot in slots)
            if len(lacking := [s for s in slots if s.placement.values is None and not s.can_gather(exact=True)]) > 1:
                state.request_unit(lacking)
    return list(ordered)


@contextlib.contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor], modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> Iterator[None]:
    """A context that keeps one parameter or several whole, so that many uses cost one gather.

    With `modifier_rank` it is collective, and at its end all ranks take that rank's values. Without, all ranks must
    make the same edits; see docs/pytorch.md#editing-weights. With `enabled=False` the context does nothing.
    """
    given = [params] if isinstance(params, Tensor) else list(params if enabled and params is not None else ())
    placements = [*{its: None for parameter in given if enabled and (its := placement_of(parameter)) and its.home}]
    with unobserved():
        placements = _fetch_together(placements)
    with contextlib.ExitStack() as stack:
        for placement in placements:
            stack.enter_context(placement.in_use(escapes=False, exact=True))
            placement.leave_pool()
        if sharded := [placement for placement in placements if not placement.is_resident]:
            stack.enter_context(saved_weights.by_reference(sharded))
        yield
        if placements and modifier_rank is not None:
            _take_values_of(modifier_rank, placements)
    if any(isinstance(placement.home, InitialShard) for placement in placements):
        with unobserved():
            initial_shards.shard_oldest(world.current(), initial_shards.KEPT_WHOLE)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Any module may use any parameter. Before `initialize`, this makes it whole for all of the module's forward."""
    if not any(parameter is known for known in (*external_parameters(module), *module.parameters())):
        vars(module)["_zerocast_external"] = [*external_parameters(module), parameter]


def unregister_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """An engine that has the module already goes on gathering the parameter for it, until its next plan."""
    if not any(parameter is known for known in (*external_parameters(module), *module.parameters())):
        raise RuntimeError(f"this parameter is not registered with the {type(module).__name__}")
    vars(module)["_zerocast_external"] = [known for known in external_parameters(module) if known is not parameter]


def is_zero_param(parameter: Any) -> bool:
    """Whether stage 3 or zero.Init has it."""
    return isinstance(parameter, Tensor) and hasattr(parameter, "ds_id")
