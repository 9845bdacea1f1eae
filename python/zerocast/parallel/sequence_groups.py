"""The sequence axis as DeepSpeed's `mpu` for Ulysses shows it."""

from __future__ import annotations

import sys
from typing import Any

from torch import distributed

from .. import world
from ..mesh import Axis, Mesh


def nearest_divisors(total: int, wanted: int) -> str:
    divisors = [its for its in range(1, total + 1) if total % its == 0]
    nearest = [its for its in divisors if its < wanted][-1:] + [its for its in divisors if its > wanted][:1]
    return " or ".join(map(str, nearest))


def _tensor_degree_ahead() -> int:
    """Accelerate asks for the group before `initialize`, and by then has the config."""
    plugin = None
    if (accelerate := sys.modules.get("accelerate.state")) and accelerate.AcceleratorState._shared_state:
        plugin = accelerate.AcceleratorState().deepspeed_plugin
    return max(plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 1), 1) if plugin else 1


class Registration:
    """Its members depend on the degree of tensor parallelism, so they are settled as late as can be: by `initialize`,
    or by the first call that needs them, which is then collective."""

    def __init__(self, size: int) -> None:
        self.size, self.world = size, world.current()
        self._axis: Axis | None = None
        self.has_engine = self.disable_in_eval = False

    def __deepcopy__(self, memo: object) -> Registration:
        return self

    @property
    def axis(self) -> Axis:
        if self._axis is None:
            self._axis = Mesh.with_degrees(self.world, _tensor_degree_ahead(), self.size).sequence
        return self._axis

    def settle(self, axis: Axis) -> None:
        if axis.size != self.size:
            raise ValueError(
                f"the model is registered for {self.size} sequence ranks, but the engine has {axis.size}; pass what "
                "register_with_transformers returned to initialize as mpu"
            )
        if self._axis not in (None, axis) and not self.has_engine:
            raise ValueError(
                f"the sequence group was asked for before initialize, as ranks {self.axis.ranks}, but tensor "
                f"parallelism makes it {axis.ranks}; ask for it, and make the loader's adapter, after initialize"
            )
        self._axis, self.has_engine = axis, True

    def initialize_sequence_parallel(self, sequence_parallel_size: int) -> None:
        register(sequence_parallel_size)

    def get_sequence_parallel_group(self) -> Any:
        return self.axis.process_group()

    def get_sequence_parallel_world_size(self) -> int:
        return self.size

    def get_sequence_parallel_rank(self) -> int:
        return self.axis.index

    get_model_parallel_group = get_sequence_parallel_group
    get_model_parallel_world_size = get_sequence_parallel_world_size
    get_model_parallel_rank = get_sequence_parallel_rank


_newest: Registration | None = None


def register(sequence_parallel_size: int) -> Registration:
    global _newest
    size = sequence_parallel_size
    world.init_distributed()
    ranks = world.current().size
    if size < 1 or ranks % size:
        raise ValueError(
            f"sequence_parallel_size {size} does not divide {ranks} ranks; use {nearest_divisors(ranks, size)}"
        )
    _newest = Registration(size)
    return _newest


def follow(axis: Axis) -> Registration:
    """For an engine that was given no registration."""
    global _newest
    registration = Registration(axis.size)
    registration.settle(axis)
    # A second engine without the axis, such as a reference model's, leaves a living engine's groups in force.
    is_in_use = any(state.mesh.sequence.size > 1 for state in world.engine_states())
    if axis.size > 1 or (newest().has_engine and not is_in_use):
        _newest = registration
    return registration


def newest() -> Registration:
    """A registration counts also before its engine is there. None outlasts the job that it was made in."""
    return _newest if _newest and _newest.world is world.current() else Registration(1)


def axis_of(group: Any) -> Axis:
    """The runtime's group with the members of one of torch.distributed. Collective, unless an engine has it."""
    ranks, place = distributed.get_process_group_ranks(group), world.current()
    known = [state.mesh.sequence for state in world.engine_states()] + [newest()._axis]
    if axis := next((its for its in known if its and its.world is place and its.ranks == ranks), None):
        return axis
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if place.size % (stride * len(ranks)) == 0:
        axis = Mesh.with_degrees(place, stride, len(ranks)).sequence
    if not axis or axis.ranks != ranks:
        raise ValueError(f"ranks {ranks} are no sequence group of a mesh; take engine.mesh.sequence.process_group()")
    return axis
