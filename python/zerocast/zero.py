"""DeepSpeed's `zero`: building a model in shards, and using its sharded parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from . import world
from ._library import ZerocastError
from .absent import refuser
from .config import loaded, resolve
from .homes import Shelf, Stash, ZeroParamStatus, fill, home_of, label, shelf_for, stash
from .state import Slot
from .units import external_parameters

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]
__getattr__ = refuser(__name__)


class _ShardWhileBuilding(TorchFunctionMode):
    """Keeps only the parameters that were used last whole. Any operation on another makes it whole again first, so a
    parent that initialises its children's weights gets what it would without sharding."""

    KEPT = 4

    def __init__(self, shelf: Shelf | None) -> None:
        super().__init__()
        self.world, self.shelf = world.current(), shelf
        self.whole: dict[int, Tensor] = {}

    def use(self, parameters: list[Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for parameter in parameters:
                if self.whole.pop(id(parameter), None) is None and (home := home_of(parameter)):
                    fill(parameter, home.read().to(parameter.device))
                self.whole[id(parameter)] = parameter
            for parameter in list(self.whole.values())[: -max(self.KEPT, len(parameters))]:
                # Writes through a view that someone still holds would be lost. The two are its own and this call's.
                if torch._C._storage_Use_Count(parameter.untyped_storage()._cdata) <= 2:
                    self.shard(parameter)

    def shard(self, parameter: Tensor) -> None:
        label(parameter, parameter.shape)
        stash(self.world, self.whole.pop(id(parameter)), parameter.dtype, self.shelf)

    def register(self, _module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        with torch._C.DisableTorchFunction():
            if parameter is not None and parameter.is_floating_point() and not parameter.is_meta:
                self.use([parameter])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves((args, kwargs))
        if used := [leaf for leaf in leaves if id(leaf) in self.whole or isinstance(home_of(leaf), Stash)]:
            self.use(used)
        return func(*args, **(kwargs or {}))


def _choose_shelf(source: Any, remote_device: str | None) -> Shelf | None:
    offload: dict[str, Any] = {}
    # A config may need the optimizer that only `initialize` gets, which reports its faults.
    with contextlib.suppress(ZerocastError), loaded({} if source is None else source) as config:
        offload = resolve(config, world.get_world_size())["zero_optimization"]["offload_param"]
    return shelf_for(offload | {"device": "nvme"} if remote_device == "nvme" else offload, world.current())


@contextlib.contextmanager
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
) -> Iterator[None]:
    """Collective. Shards each parameter as the model is built. Until `initialize`, which applies the config and
    its type, the shards are in host memory, or on the disk to which the config offloads parameters."""
    if not enabled:
        yield
        return
    if data_parallel_group is not None or mpu is not None:
        raise ValueError("zero.Init shards over all ranks; remove data_parallel_group and mpu")
    world.init_distributed()
    mode = _ShardWhileBuilding(
        _choose_shelf(config if config_dict_or_path is None else config_dict_or_path, remote_device)
    )
    for parameter in module.parameters() if module else ():
        mode.use([parameter])
    with nn.modules.module.register_module_parameter_registration_hook(mode.register), mode:
        yield
    for whole in list(mode.whole.values()):
        mode.shard(whole)


@contextlib.contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor], modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> Iterator[None]:
    """Collective. Within it the parameters are whole, and copies. Only the edits of `modifier_rank` last."""
    given = [params] if isinstance(params, Tensor) else list(params if enabled and params is not None else ())
    homes = {parameter: home_of(parameter) for parameter in given if enabled and home_of(parameter)}
    before = {parameter: parameter.data for parameter in homes}
    for parameter, home in homes.items():
        fill(parameter, home.read().to(parameter))
        home.lent += 1
    try:
        yield
        for parameter, home in homes.items() if modifier_rank is not None else ():
            whole = parameter.detach().cpu().contiguous()
            world.current().broadcast(whole, modifier_rank or 0)
            home.write(whole)
            if home.lent > 1:
                before[parameter].copy_(whole)
    finally:
        for parameter, home in homes.items():
            home.lent -= 1
            fill(parameter, before[parameter] if before[parameter].numel() else None)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Says that the module uses another's parameter, which then belongs to a unit around both."""
    if any(parameter is known for known in (*external_parameters(module), *module.parameters())):
        return
    if isinstance(home_of(parameter), Slot):
        raise RuntimeError("call register_external_parameter before initialize, which chooses the units")
    vars(module)["_zerocast_external"] = [*external_parameters(module), parameter]
