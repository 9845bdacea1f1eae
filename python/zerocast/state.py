"""A module's parameters as the tensors of a runtime engine."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _library as library
from . import initial_shards
from ._library import (
    DTYPES,
    EVERY_RANK,
    STORED_WEIGHTS,
    WEIGHTS,
    EngineInfo,
    Handle,
    LayerFacts,
    RunCounts,
    TensorCounts,
    TensorSpec,
    WholeTensor,
    address_of,
    call,
)
from .allocator import return_freed_memory
from .batches import batch_limit, in_batches
from .gathering import NO_UNIT, Gatherer, is_in_forward
from .initial_shards import InitialShard, SpillFile
from .mesh import Mesh
from .optimizers import update_rule
from .owned_state import OWNED_STATE
from .placement import Memory, Placement, Spare, placement_of
from .splits import holders_of, is_partial, split_of
from .storage_types import as_stored
from .storages import unobserved
from .world import World

if TYPE_CHECKING:
    from .optimizer_state import OptimizerState
    from .planning import Planner
    from .window import Window

GLOBAL_WEIGHTS = 13  # as a part that a rank asks for: the stored weights of a split tensor, with all its slices
STORED_UNIT = 14  # likewise: the stored weights of all of a unit's tensors


@dataclass
class Outline:
    """A model as the runtime is to know it. `ties`, `roots` and `layer_call` are for a pipeline."""

    units: dict[str, dict[str, Any]]
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    facts: dict[int, LayerFacts] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)  # from a further use to the first
    roots: dict[int, int] = field(default_factory=dict)  # the rank whose values a unit starts from, if not 0
    layer_call: Any = None


class Slot:
    """One parameter's place in an engine. The calls that take or give a whole tensor are collective."""

    placement: Placement
    # Only for a sharded one.
    position: int  # among those of its unit
    spares: dict[int, Spare]  # by address

    def __init__(self, state: State, name: str, unit: int, parameter: Any, dtype: torch.dtype, group: int) -> None:
        self.state, self.name, self.unit, self.parameter, self.group = state, name, unit, parameter, group
        self.index, self.shape, self.dtype = len(state.slots), parameter.shape, dtype
        self.original, self.is_here, self.resident, self.is_lossy = self, True, False, False
        self.pipe_stage, self.split, self.holders = 0, split_of(parameter), holders_of(parameter)
        self.global_shape = self.split.global_shape(self.shape) if self.split else self.shape
        self.trainable = bool(group) and parameter.requires_grad

    def new_shard(self, whole: Tensor, file: SpillFile | None = None) -> InitialShard:
        """Of values in its shape, such as its weights or its optimizer's state."""
        return InitialShard(self.state.world, file, self.holders).write(whole)

    def read(self, part: int = WEIGHTS) -> Tensor:
        """In fp32, and in host memory."""
        whole = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        call.tensor_read(self.state.handle, self.index, part, address_of(whole), whole.numel())
        return whole

    def write(self, whole: Tensor, part: int = WEIGHTS) -> None:
        on_host = whole.detach().to("cpu", torch.float32).contiguous()
        self.state.prepare_for_writes()
        call.tensor_write(self.state.handle, self.index, part, address_of(on_host), on_host.numel())

    def as_global(self, mine: Tensor) -> Tensor:
        """Collective if it is split."""
        return self.split.gather(mine) if self.split else mine

    def as_whole(self, values: Tensor | None) -> bytes:
        """For the runtime. The values are contiguous, and on the rank's device."""
        dtype, address = (self.dtype, None) if values is None else (values.dtype, address_of(values))
        shape, dtype = as_stored(self.shape, dtype)
        return bytes(WholeTensor(tensor=self.index, dtype=DTYPES[dtype], values=address, count=shape.numel()))

    def request(self, part: int) -> Tensor:
        """`read`, for a rank on its own. The others serve it when they next wait."""
        self.state.check_readable(self.name)
        return self.state.world.rendezvous.request(self.state.number, self.index, part)

    def counts(self) -> TensorCounts:
        call.get_tensor_counts(self.state.handle, self.index, counts := TensorCounts())
        return counts

    def set_counts(self, **values: int) -> None:
        counts = self.counts()
        for name, value in values.items():
            setattr(counts, name, value)
        call.set_tensor_counts(self.state.handle, self.index, counts)

    def hand_in(self, grad: Tensor) -> None:
        dense, state = (grad.to_dense() if grad.is_sparse else grad).contiguous(), self.state
        if dense.device != state.world.device:
            raise RuntimeError(
                f"{self.name} is on {dense.device}, and its engine on {state.world.device}; move the model back with "
                "model.to(engine.device) before training"
            )
        call.grad_put(state.handle, self.index, address_of(dense), DTYPES[dense.dtype], state.world.stream())

    def borrow(self, address: int) -> Tensor:
        """The weights in the runtime's memory."""
        return library.borrow(address, self.shape, self.dtype, self.state.world.device)

    def new_spare(self, address: int) -> Spare:
        storage = (values := self.borrow(address)).untyped_storage()
        return values, storage, storage._cdata

    def fits(self) -> bool:
        """False once the caller has given the parameter another shape or type."""
        return self.placement.shape == self.shape and self.placement.dtype == self.dtype

    def can_gather(self, exact: bool) -> bool:
        state = self.state
        if exact and self.is_lossy:
            return False
        if state.pipe_stages > 1 or state.world.rendezvous.is_closed:
            return state.world.rendezvous.is_closed
        # One rank may read alone between passes, and a gather would take it off the path of its group.
        return not state.is_in_lockstep or is_in_forward() or torch._C._current_graph_task_id() != -1

    def fetch(self, placement: Placement, exact: bool) -> None:
        state = self.state
        if state.world.is_forked or state.weights_are_away:
            state.check_readable(self.name)
        if (state.gathers_exactly and not state.is_in_lockstep) or self.can_gather(exact):
            state.gatherer.fetch((self,))
            placement.is_approximate = self.is_lossy
        else:
            self.keep(self.request(STORED_WEIGHTS))

    def keep(self, values: Tensor) -> None:
        self.placement.point_at(values, Memory.OWN)
        self.state.gatherer.kept[self.placement] = None

    def refuse_lossy_edit(self) -> None:
        if self.placement.is_approximate and self.placement.has_edits():
            self.placement.drop()
            self.state.release()
            call.empty_partition_cache(self.state.handle)
            raise RuntimeError(
                f"{self.name} was edited after a gather in 8 bits, so the edit is dropped; make it inside "
                "zero.GatheredParameters"
            )

    def take_back(self, placement: Placement) -> None:
        self.refuse_lossy_edit()
        if placement.memory in (Memory.OWN, Memory.CALLERS):
            self.state.gatherer.kept[placement] = None
            if not placement.is_needed():
                placement.drop()
        if placement.has_edits() and self.fits():
            self.state.planner.note_edit(self)


def by_unit(slots: Iterable[Slot]) -> dict[int, list[Slot]]:
    units: dict[int, list[Slot]] = {}
    for slot in slots:
        units.setdefault(slot.unit, []).append(slot)
    return units


class Gone:
    """The home of a parameter whose values went with the runtime."""

    def fetch(self, placement: Placement, exact: bool) -> None:
        raise RuntimeError(f"the values of {placement.name} went with its engine; save or copy them before shutdown")

    def take_back(self, placement: Placement) -> None:
        """There is nowhere to put them, so they stay."""


class State:
    planner: Planner
    window: Window
    optimizer_state: OptimizerState
    engine: Any = None  # until initialize has succeeded
    last_info: Any = None  # while another engine has the model

    def __init__(self, world: World, dtype: torch.dtype, mesh: Mesh) -> None:
        self.world, self.dtype, self.mesh, self.handle = world, dtype, mesh, Handle()
        self.slots: list[Slot] = []
        self.gatherer = Gatherer(self)
        self.weights_are_away = self.is_lossy = False
        self.gathers_exactly = False  # any weight, at any time
        # The ranks of a group on the mesh must gather the same units in one order, whatever each has whole already.
        self.is_in_lockstep = mesh.splits_model
        self.averages_sequences = False  # each rank of a sequence group has the whole loss
        self.number, self.pipe_stages = -1, 1

    def describe(self) -> EngineInfo:
        if self.last_info and not self.handle:
            return self.last_info
        info = EngineInfo()
        call.engine_describe(self.handle, info)
        return info

    def mean_micro_batches(self) -> float:
        """Of a rank in a window. After a recovery the ranks may differ in theirs."""
        info = self.describe()
        return info.batch_size / (info.micro_batch_size * info.replicas)

    def counts(self) -> RunCounts:
        call.get_run_counts(self.handle, counts := RunCounts())
        return counts

    def set_counts(self, **values: int) -> None:
        counts = self.counts()
        for name, value in values.items():
            setattr(counts, name, value)
        call.set_run_counts(self.handle, counts)

    def layer(self, unit: int) -> LayerFacts:
        facts = LayerFacts()
        call.layer_describe(self.handle, unit, facts)
        return facts

    def check_readable(self, name: str) -> None:
        if self.world.is_forked:
            raise RuntimeError(
                f"a forked process, such as a data loader's worker, cannot read {name}, which is in its parent's "
                "engine; give it a copy, made with detach().clone()"
            )
        if self.weights_are_away:
            raise RuntimeError(f"offload_states has taken {name} away; call reload_states first")

    def awaits_step(self) -> bool:
        return self.window.awaits_step

    def read_part(self, tensor: int, part: int) -> Any:
        with unobserved():
            if part == STORED_UNIT:
                slots = [slot for slot in self.slots if slot.unit == tensor]
                return dict(zip(slots, self.read_weights(slots), strict=True))
            if part == OWNED_STATE:
                return self.optimizer_state.owned.parts[tensor].broadcast()
            if part == STORED_WEIGHTS:
                return self.read_weights([self.slots[tensor]])[0]
            if part == GLOBAL_WEIGHTS:
                slot = self.slots[tensor]
                stored, placement = self.read_weights([slot])[0], slot.placement
                return slot.as_global(placement.values if placement.has_edits() and slot.fits() else stored)
        return self.slots[tensor].read(part)

    def batches(self, slots: Iterable[Slot]) -> Iterator[list[Slot]]:
        return in_batches(slots, batch_limit(self.slots))

    def read_global(self, slots: Sequence[Slot], wants_copy: bool) -> Iterator[Any]:
        """Collective, as is each step. As `read_weights`, but a split tensor is joined, one at a time."""
        device = self.world.device
        parts = [
            torch.empty(its.shape, dtype=its.dtype, device=device) if wants_copy or its.split else None for its in slots
        ]
        self.read_weights_into(slots, parts)
        for slot in slots:
            whole = slot.as_global(parts.pop(0))  # type: ignore[arg-type]
            yield whole if wants_copy else None

    def read_weights(self, slots: Sequence[Slot], wants_copy: bool = True) -> list[Any]:
        """Collective. New tensors on the rank's device, in the model's types; or a None for each."""
        device = self.world.device
        wholes = [torch.empty(its.shape, dtype=its.dtype, device=device) if wants_copy else None for its in slots]
        self.read_weights_into(slots, wholes)
        return wholes

    def read_weights_into(self, slots: Sequence[Slot], wholes: Sequence[Tensor | None]) -> None:
        if listed := b"".join(map(Slot.as_whole, slots, wholes)):
            call.tensors_read(self.handle, STORED_WEIGHTS, listed, len(slots), self.world.stream())

    def write_weights(
        self, slots: Sequence[Slot], wholes: Sequence[Any], part: int = STORED_WEIGHTS, root: int = EVERY_RANK
    ) -> None:
        """Collective. With a root, the other ranks' tensors get its values, and may be None."""
        self.release()
        if listed := b"".join(map(Slot.as_whole, slots, wholes)):
            call.tensors_write(self.handle, part, listed, len(slots), root, self.world.stream())

    def request_unit(self, slots: list[Slot]) -> None:
        """Makes several of one unit whole, which no gather can give exactly."""
        self.check_readable(slots[0].name)
        wholes: Any = self.world.rendezvous.request(self.number, slots[0].unit, STORED_UNIT)
        for slot in slots:
            slot.keep(wholes[slot])

    def drop_window(self, restarts: bool) -> None:
        self.window.drop(restarts)

    def release(self) -> None:
        with unobserved():
            self.gatherer.release()

    def prepare_for_writes(self) -> None:
        self.release()
        # The runtime learns from a call with our stream that earlier kernels may be reading the weights.
        call.end_backward(self.handle, self.world.stream())

    def has_lone_views(self) -> bool:
        """Whether the next `refresh` may need the other ranks for this one's sake."""
        with unobserved():
            return self.is_in_lockstep and any(its.has_views() or its.uses for its in self.gatherer.kept)

    def _refresh_together(self) -> None:
        flags = self.world.largest([slot.placement in self.gatherer.kept for slot in self.slots])
        for batch in self.batches(itertools.compress(self.slots, flags)):
            for placement, fresh in zip([slot.placement for slot in batch], self.read_weights(batch), strict=True):
                if placement in self.gatherer.kept and placement.values is not None and not placement.has_edits():
                    placement.values.copy_(fresh)
                    placement.forget_edits()

    def refresh(self, any_has_views: bool = True) -> None:
        """After the runtime has changed the weights: the sharded ones that are whole here get the new values. In
        lockstep it is collective, unless the ranks know that none has `has_lone_views`."""
        with unobserved():
            for placement in self.gatherer.kept:
                placement.is_kept = False
            self.gatherer.release()
            if self.is_in_lockstep:
                return self._refresh_together() if any_has_views else None
            for placement in [its for its in self.gatherer.kept if not its.has_edits()]:
                slot = placement.home
                fresh = self.gatherer.borrow(slot) if slot.can_gather(exact=True) else slot.request(STORED_WEIGHTS)
                if placement.values is not None:
                    placement.values.copy_(fresh)
                    placement.forget_edits()

    def count_change(self, changed: Iterable[Placement]) -> None:
        """Lets autograd refuse a backward pass whose forward saw other weights, as it does without an engine."""
        placements = list(changed)
        with unobserved():
            torch.autograd.graph.increment_version([placement.parameter for placement in placements])
        for placement in placements:
            placement.seen += 1

    def _declare(self, model: Handle, outline: Outline, groups: list[dict[str, Any]], trained: set[int]) -> None:
        by_name: dict[str, Slot] = {}
        group_of: dict[Tensor, int] = {}
        call.model_average_in_update(model)
        call.model_promise(model, call.PUTS_GRADIENTS | call.SPLITS_SEQUENCES | call.KEEPS_PLACE | call.TAKES_SNAPSHOTS)
        if self.averages_sequences:
            call.model_promise(model, call.AVERAGES_SEQUENCES)
        for number, group in enumerate(groups, 1):
            call.model_add_group(model, group.get("lr", -1), group.get("weight_decay", -1), None)
            group_of |= dict.fromkeys(group["params"], number)
        for unit, (unit_name, parameters) in enumerate(outline.units.items()):
            call.model_add_unit(model, (unit_name or "root").encode(), None)
            if unit in outline.facts:
                call.model_describe_layer(model, unit, outline.facts[unit])
            for name, parameter in parameters.items():
                slot = Slot(self, name, unit, parameter, outline.dtypes[name], group_of.get(parameter, 0))
                slot.trainable |= bool(slot.group) and id(parameter) in trained
                self.slots.append(by_name.setdefault(name, slot))
                if name in outline.ties:
                    slot.original = by_name[outline.ties[name]]
                    slot.trainable, slot.dtype = slot.original.trainable, slot.original.dtype
                    call.model_tie(model, name.encode(), unit, slot.original.index, None)
                    continue
                shape, dtype = as_stored(slot.shape, slot.dtype)
                extents = shape if len(shape) <= library.MAX_DIMS else [shape.numel()]
                spec = TensorSpec(name=name.encode(), unit=unit, group=slot.group, dims=len(extents), shape=extents)
                spec.frozen, spec.dtype, spec.has_dtype = not slot.trainable, DTYPES[dtype], True
                spec.update = update_rule(self.planner.optimizer, slot.group if slot.trainable else 0)
                if slot.split:
                    slot.split.declare(spec, dtype.itemsize // slot.dtype.itemsize)
                elif is_partial(parameter):
                    spec.partial_gradient = True
                call.model_add_tensor(model, spec, None)
        if outline.layer_call:
            call.model_set_layers(model, outline.layer_call)

    def _check_sizes_agree(self) -> None:
        """The initial shards are made from whole tensors, before the runtime gets to compare the models."""
        mine = [len(self.slots), sum(slot.shape.numel() for slot in self.slots)]
        most_tensors, most, fewest_tensors, fewest = map(abs, self.world.largest([*mine, *(-n for n in mine)]))
        if (most_tensors, most) != (fewest_tensors, fewest):
            raise library.ZerocastError(
                f"the models differ: ranks have from {fewest_tensors} to {most_tensors} tensors, and from {fewest} "
                f"to {most} parameters"
            )

    def _shard(self, slots: list[Slot], root: int) -> None:
        """Gives these a home that has the root's values, unless theirs is up to date."""
        for batch in self.batches(
            [slot for slot in slots if not slot.placement.home or initial_shards.forget(slot.placement)]
        ):
            homes = [slot.placement.home or InitialShard(self.world, None, slot.holders) for slot in batch]
            initial_shards.write_all(homes, batch, [slot.placement.values for slot in batch], root)
            for placement, home in zip([slot.placement for slot in batch], homes, strict=True):
                if self.planner.is_in_graph:  # which may hold the parameter itself
                    placement.point_at(placement.values.to(self.world.device, copy=True).contiguous(), Memory.OWN)
                    placement.edited, placement.is_kept = False, True
                else:
                    placement.drop()
                placement.move_out(home)

    def build(
        self, config: Handle, outline: Outline, groups: list[dict[str, Any]], masters: dict[int, InitialShard | None]
    ) -> None:
        """Moves rank 0's weights into a new engine. On failure the parameters have them still.

        `masters` has the parameters that an earlier plan trained, by their id, and their master weights if any.
        """
        model, were_plain = Handle(), []
        call.model_new(model)
        try:
            self._declare(model, outline, groups, set(masters))
            if self.planner.own_optimizer:
                self.planner.own_optimizer.declare(model)
            self._check_sizes_agree()
            by_root: dict[int, list[Slot]] = {}
            for slot in self.slots:
                if not placement_of(slot.parameter):
                    were_plain.append(Placement(slot.parameter, slot.name))
                slot.placement = placement_of(slot.parameter)
                if slot.original is slot:
                    by_root.setdefault(outline.roots.get(slot.unit, 0), []).append(slot)
            with unobserved():
                for root, slots in by_root.items():
                    self._shard(slots, root)
            return_freed_memory()
            self.world.accelerator.empty_cache()  # the plan counts only free memory
            call.engine_new(self.world.handle, config, model, self.handle)
        except library.ZerocastError:
            self.slots = []
            with unobserved():
                for placement in were_plain:
                    placement.leave(placement.home.read() if placement.home else placement.values)
            raise
        finally:
            call.model_destroy(model)
        with unobserved():
            self._place_all(masters)

    def _find_places(self) -> None:
        info = self.describe()
        zero, self.pipe_stages = json.loads(info.config)["zero_optimization"], info.pipe_stages
        for slot in self.slots:
            call.tensor_describe(self.handle, slot.index, spec := TensorSpec())
            slot.pipe_stage = self.layer(slot.unit).pipe_stage
            slot.is_here, slot.resident = slot.pipe_stage == info.pipe_stage, spec.resident
            quantized = zero["zero_quantized_weights"] or (zero["zero_quantized_nontrainable_weights"] and spec.frozen)
            slot.is_lossy = quantized and not slot.resident
            if slot.is_here and not slot.resident:
                self.gatherer.add(slot)
        self.is_lossy = any(slot.is_lossy for slot in self.slots)
        self.gathers_exactly = not self.is_lossy and self.pipe_stages == 1

    def _place_all(self, masters: dict[int, InitialShard | None]) -> None:
        self._find_places()
        info = self.describe()
        # The engine and the initial shards together are a job's peak, so the large copies come when those have shrunk.
        for batch in self.batches(sorted(self.slots, key=lambda slot: slot.shape.numel())):
            self._fill([slot for slot in batch if slot.original is slot], masters)
            for slot in batch:
                self._place(slot, labels=info.zero_stage == 3)
            return_freed_memory()
        self.show_weights()
        return_freed_memory()

    def _fill(self, slots: list[Slot], masters: dict[int, InitialShard | None]) -> None:
        trained = {
            slot: master
            for slot in slots
            if (master := masters.pop(id(slot.parameter), None)) and master.shape == slot.shape and slot.trainable
        }
        self.write_weights([*trained], initial_shards.read_all([*trained.values()]), WEIGHTS)
        homes = [slot.placement.home for slot in slots]
        self.write_weights(slots, initial_shards.read_all(homes, [slot.dtype for slot in slots]))

    def _place(self, slot: Slot, labels: bool) -> None:
        placement = slot.placement
        if isinstance(placement.home, Slot):  # a further use of one parameter, on the same stage
            return
        placement.name = slot.name
        placement.describe(slot.shape, slot.dtype, self.world.device)
        placement.move_out(slot)
        if labels:
            placement.label()
        if placement.values is not None and not slot.resident:
            self.gatherer.kept[placement] = None

    def show_weights(self) -> None:
        """Points the resident parameters at the runtime's memory."""
        self.weights_are_away = False
        with unobserved():
            self.show([slot for slot in self.slots if slot.resident and slot.placement.home is slot])

    def show(self, slots: Iterable[Slot]) -> None:
        """A unit at a time, since asking for an address may gather the rest of it."""
        stream = self.world.stream()
        for unit, members in by_unit(slots).items():
            addresses = call.switch_unit(self.handle, NO_UNIT, unit, tuple(slot.index for slot in members), stream)
            for slot, address in zip(members, addresses, strict=True):
                slot.placement.describe(slot.shape, slot.dtype, self.world.device)
                slot.placement.move_in(slot.borrow(address))
            call.switch_unit(self.handle, unit, NO_UNIT, (), stream)

    def hide_weights(self) -> None:
        self.release()
        with unobserved():
            for slot in self.slots:
                slot.placement.move_out(slot.placement.home)
        self.weights_are_away = True

    def abandon_weights(self) -> None:
        """Before a recovery, which undoes all edits, and after which the runtime has other memory."""
        with unobserved():
            for placement in (slot.placement for slot in self.slots if slot.placement.home is slot and slot.fits()):
                placement.forget_edits()
                placement.is_kept = False
                placement.move_out(placement.home)
        self.gatherer, self.weights_are_away = Gatherer(self), True

    def find_weights(self) -> None:
        """Collective, after a recovery."""
        with unobserved():
            self._find_places()
            for slot in self.slots:
                if slot.placement.values is not None and slot.is_here and not slot.resident:
                    self.gatherer.kept[slot.placement] = None
        self.show_weights()
        self.count_change(slot.placement for slot in self.slots)
        self.refresh()

    def shard_weights(self, slots: Iterable[Slot], file: SpillFile | None) -> None:
        """Collective. Moves their values to initial shards. One that no longer fits its slot stays as it is."""
        self.release()
        with unobserved():
            for batch in self.batches(slots):
                sharded = [slot for slot in batch if slot.fits() and not slot.resident]
                wholes = dict(zip(sharded, self.read_weights(sharded), strict=True))
                for slot in batch:
                    placement = slot.placement
                    home = slot.new_shard(wholes.pop(slot, placement.values), file) if slot.fits() else None
                    self.gatherer.kept.pop(placement, None)
                    placement.is_kept |= slot.resident and self.planner.is_in_graph and "ds_id" in vars(slot.parameter)
                    placement.move_out(home)

    def let_go(self, keep_weights: bool) -> None:
        """Leaves no parameter pointing into the runtime's memory."""
        with contextlib.suppress(library.ZerocastError):  # a failed job has said so
            self.release()
        with unobserved():
            for slot in self.slots:
                if slot.placement.home is not slot:
                    continue
                if slot.resident and keep_weights and slot.placement.values is not None:
                    slot.placement.release()
                else:
                    slot.placement.move_out(Gone())
        self.slots, self.gatherer = [], Gatherer(self)
