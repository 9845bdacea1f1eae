"""Keeps the runtime's plan in step with the module and its optimizer.

When the caller unfreezes a layer, adds a group, replaces a module or casts the model, all state moves out of the
runtime into initial shards, and from there into an engine with a new plan.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import edits, gathering, quantized
from ._library import Handle, call
from .config import resolve
from .costs import Cost, measure_units
from .handover import Progress, take_from_engines
from .initial_shards import InitialShard, spill_file_for
from .leaf_modules import mark_as_configured
from .optimizer_state import OptimizerState
from .optimizers import fixed_settings, sees_slices
from .own_optimizer import OwnOptimizer, choose
from .parallel import apply
from .parallel.degrees import Degrees
from .parallel.same_batch import SameBatch
from .parallel.sequence_model import takes_whole_batches
from .parameters import set_real_grad
from .placement import Placement, placement_of
from .rendezvous import Place
from .splits import holders_of, split_of
from .state import Outline, Slot, State
from .storage_types import StorageTypes, can_hold
from .storages import unobserved
from .units import ROOT, find_layers, find_units
from .window import Window

if TYPE_CHECKING:
    from .pipe.passes import Passes

OUTSIDE = "outside_model"  # names the optimizer's parameters that the module lacks
NEW_PARAMETER = "it is new, so seed the ranks alike, or run forward through the engine, which takes rank 0's values"
MOST_EDITED_BYTES = 256 << 20  # of sharded weights, which a rank holds whole until it stores them


class Registrations:
    """Counts the changes to any module, so that a plan looks for a replaced one only after there was one."""

    count = 0

    @classmethod
    def note(cls, *_: Any) -> None:
        cls.count += 1


nn.modules.module.register_module_module_registration_hook(Registrations.note)
nn.modules.module.register_module_parameter_registration_hook(Registrations.note)


class Planner:
    def __init__(
        self, state: State, module: Any, optimizer: Any, config: Handle, classes: Collection[str], degrees: Degrees
    ) -> None:
        self.state, self.module, self.optimizer, self.config, self.classes = state, module, optimizer, config, classes
        self.passes: Passes | None = None
        self.own_optimizer: OwnOptimizer | None = None
        self.is_in_graph = self.has_other_leaves = False
        self.follows_module = False  # its one group is all of the module's parameters
        self.degrees, self.same_batch = degrees, SameBatch(state.mesh.tensor, degrees.splits_itself)
        self.found_changes = False
        self.costs: dict[str, Cost] = {}
        self.base_rates: list[float] = []
        self.edited_bytes: dict[Slot, int] = {}
        self.before_move: Callable[[], None] = lambda: None
        self.after_move: Callable[[], None] = lambda: None
        state.planner, state.window, state.optimizer_state = self, Window(state), OptimizerState(state, optimizer)

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups if self.optimizer else []

    def parameters(self) -> list[Tensor]:
        return [*self.module.parameters(), *(parameter for group in self.groups for parameter in group["params"])]

    def trains_by_backward(self) -> bool:
        return self.optimizer is not None and self.passes is None and self.state.engine is not None

    def _choose_optimizer(self) -> OwnOptimizer | None:
        return choose(self.optimizer, self.module, self.state, self.config)

    def _outline(self, trained: Collection[int]) -> Outline:
        types, in_groups = StorageTypes(self.module, self.state.dtype), [p for g in self.groups for p in g["params"]]
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        others = [parameter for parameter in dict.fromkeys(in_groups) if parameter not in names]
        outside = {f"{OUTSIDE}.{number}": parameter for number, parameter in enumerate(others)}
        wanted = {id(parameter) for parameter in in_groups if parameter.requires_grad or id(parameter) in trained}
        dtypes, whole = {}, []
        for name, parameter in [*((name, parameter) for parameter, name in names.items()), *outside.items()]:
            home = getattr(placement := placement_of(parameter), "home", None)
            if isinstance(home, Slot) and home.state is not self.state:
                raise ValueError(f"{name} has joined this model while it belongs to another engine; destroy that first")
            dtype = (
                types.of(name, parameter) if not self.is_in_graph and not isinstance(home, Slot) else parameter.dtype
            )
            if can_hold(name, parameter, dtype, id(parameter) in wanted):
                dtypes[name] = dtype
                if (values := placement.values if placement else parameter) is not None:
                    whole.append((name, values, id(parameter) in wanted))
            elif split_of(parameter):
                raise ValueError(f"{name} is {dtype}; only float32, bfloat16 and float16 can be split, so cast it")
        edits.refuse_shared_memory(whole)
        outside = {name: parameter for name, parameter in outside.items() if name in dtypes}
        layers = find_layers(self.module, self.classes, lambda parameter: names[parameter] in dtypes)
        units = find_units(self.module, layers)
        units = {ROOT: units.pop(ROOT, {}) | outside} | units if outside else units
        facts = {
            unit: self.costs.get(path, Cost()).as_facts(
                type(self.module.get_submodule(path)).__name__, self.state.dtype
            )
            for unit, path in enumerate(units)
            if path and path in layers
        }
        return Outline(units, dtypes, facts)

    def _build(self, outline: Outline, groups: list[dict[str, Any]], masters: dict[int, InitialShard | None]) -> None:
        state = self.state
        # A config's scheduler starts from the rate that a group was given, which it has replaced since.
        self.base_rates += [float(group.get("lr", -1)) for group in groups[len(self.base_rates) :]]
        known = set(masters)
        state.build(
            self.config, outline, [g | {"lr": r} for g, r in zip(groups, self.base_rates, strict=False)], masters
        )
        self.paths, self.layers = list(outline.units), set(outline.facts)
        self.resolved = json.loads(state.describe().config)
        state.optimizer_state.describe(self.own_optimizer, self.resolved.get("optimizer"))
        for slot in state.slots:
            if id(slot.parameter) not in known:
                set_real_grad(slot.parameter, None)
        trained = {id(slot.parameter) for slot in state.slots if slot.trainable}
        self.frozen = [p for group in self.groups for p in group["params"] if id(p) not in trained]
        self.planned, self.members = self._wishes(), dict(self.module.named_parameters())
        self.registrations, self.descriptions = Registrations.count, -1
        self.has_other_leaves = False
        self.edited_bytes.clear()

    def _split_model(self) -> None:
        """Collective. It leaves alone what is split already."""
        resolved = resolve(self.config, self.state.world.first_size)
        optimizer = self.optimizer if sees_slices(self.optimizer) else None
        apply.split_model(self.module, optimizer, self.state.mesh, resolved, self.degrees, bool(self.passes))
        self.state.averages_sequences = takes_whole_batches(self.module)

    def start(self, example: Any) -> None:
        """Collective. Makes the first plan."""
        apply.check_splits(self.module, self.state.mesh)
        take_from_engines(self.parameters())
        mesh = self.state.mesh
        mark_as_configured(self.module, resolve(self.config, self.state.world.first_size))
        quantized.prepare(self.module, resolve(self.config, self.state.world.first_size)["zero_optimization"])
        if example is not None:
            self.costs = measure_units(self.module, find_layers(self.module, self.classes), example, mesh.splits_model)
        self._split_model()
        self.own_optimizer = self._choose_optimizer()
        if self.passes:
            recovers = resolve(self.config, self.state.world.first_size)["zerocast"]["recovery"] != "off"
            outline, groups = self.passes.outline(self.groups, recovers)
        else:
            outline, groups = self._outline(trained=()), self.groups
        self._build(outline, groups, {})
        self.state.number = self.state.world.rendezvous.join(self.state)

    def set_aside(self) -> Progress:
        """Collective. Before the runtime's engine ends, keeps all that `resume` needs."""
        state, zero = self.state, self.resolved["zero_optimization"]
        self.synchronize(Place.INITIALIZE)
        progress = Progress.take(state, file := spill_file_for(zero["offload_optimizer"], state.world))
        state.optimizer_state.shard(file)
        self.keep_sharded_state()
        state.last_info = state.describe()
        return progress

    def resume(self, progress: Progress) -> None:
        """Collective. Plans anew, with the weights as they are now."""
        state, rendezvous = self.state, self.state.world.rendezvous
        rendezvous.meet(Place.INITIALIZE)
        apply.check_splits(self.module, state.mesh)
        take_from_engines(self.parameters())
        self._split_model()
        self._follow_module()
        self.own_optimizer = self._choose_optimizer()
        self._build(self._outline(progress.masters), self.groups, progress.masters)
        state.number, state.last_info = rendezvous.join(state), None
        progress.put_into(state)

    def _follow_module(self) -> None:
        if self.follows_module:
            members = list(self.module.parameters())
            old, now, first = {*map(id, self.members.values())}, {*map(id, members)}, self.groups[0]["params"]
            held = {id(parameter) for group in self.groups for parameter in group["params"]}
            for group in self.groups:
                group["params"][:] = [p for p in group["params"] if id(p) not in old or id(p) in now]
            first += [p for p in members if id(p) not in old and id(p) not in held]

    def _wishes(self) -> object:
        return [[*map(id, group["params"])] for group in self.groups], self.optimizer and fixed_settings(self.optimizer)

    def change(self, looks_closely: bool) -> str:
        """What the plan no longer provides for, if anything."""
        if looks_closely or self.registrations != Registrations.count:
            named = dict(self.module.named_parameters())
            members = list(named.values())
            if [*named] != [*self.members] or [*map(id, members)] != [*map(id, self.members.values())]:
                self._follow_module()
                return "the module has other parameters"
            self.registrations = Registrations.count
        if self.has_other_leaves:
            return "the leaf modules have changed"
        if self._wishes() != self.planned:
            return "the optimizer has other parameters or settings"
        with torch._C.DisableTorchFunction():
            thawed = next((parameter for parameter in self.frozen if parameter.requires_grad), None)
        if thawed is not None:
            return f"{getattr(placement_of(thawed), 'name', 'a parameter')} has been unfrozen"
        if self.descriptions != Placement.descriptions:
            if misfit := next((slot for slot in self.state.slots if not slot.fits()), None):
                return f"{misfit.name} has another shape or type"
            self.descriptions = Placement.descriptions
        return ""

    def _needs_move(self, looks_closely: bool) -> bool:
        if (change := self.change(looks_closely)) and self.passes:
            raise RuntimeError(f"{change} since initialize, and a pipeline keeps its plan; save, and start anew")
        return bool(change)

    def update(self, looks_closely: bool = False) -> None:
        """Collective if anything has changed."""
        if self._needs_move(looks_closely):
            self.move()
        elif self.state.window.unplanned:
            self.state.window.hand_in_unplanned(self.state.window.take_unplanned())

    def update_for_pass(self, is_in_graph: bool) -> bool:
        """`is_in_graph` says that a forward pass has used the parameters. False if the plan is still the old one,
        because some rank has skipped this pass: that rank may have changed more since, so the next step moves."""
        return not self._needs_move(looks_closely=False) or self.move(place=Place.PASS, is_in_graph=is_in_graph)

    def move(self, also_trained: Collection[int] = (), place: Place = Place.REPLAN, is_in_graph: bool = False) -> bool:
        """Collective. Moves all state to a new plan, also in the middle of a window or of a graph."""
        state = self.state
        state.check_readable("the model")
        were_used = state.world.rendezvous.meet(place, lambda: is_in_graph or state.window.unplanned)
        if were_used is None:
            return False
        self.is_in_graph = were_used
        try:
            self._move(also_trained)
        finally:
            self.is_in_graph = False
        return True

    def _move(self, also_trained: Collection[int]) -> None:
        state, world = self.state, self.state.world
        if not self.is_in_graph:
            self._split_model()
        apply.check_splits(self.module, state.mesh)
        trained = {*also_trained, *(id(slot.parameter) for slot in state.slots if slot.trainable)}
        outline, own_optimizer = self._outline(trained), self._choose_optimizer()
        resolve(self.config, world.first_size)
        edits.store_edits(state)
        for slot in state.slots:
            if not slot.fits():
                edits.agree(
                    world, slot.name, slot.placement.values, slot.shape, slot.dtype, edits.ONE_RANKS_EDIT, slot.holders
                )
        for name, parameter in (pair for unit in outline.units.values() for pair in unit.items()):
            if self.is_in_graph and not placement_of(parameter):
                edits.agree(
                    world, name, parameter, parameter.shape, parameter.dtype, NEW_PARAMETER, holders_of(parameter)
                )
        zero = self.resolved["zero_optimization"]
        file = spill_file_for(zero["offload_optimizer"], world)
        progress = Progress.take(state, file)
        state.optimizer_state.shard(file)
        for slot in state.slots if self.optimizer else ():
            if slot.placement.shape != slot.shape:
                self.optimizer.state.pop(slot.parameter, None)
        former, unplanned = state.slots, state.window.take_unplanned()
        self.before_move()
        state.shard_weights(former, spill_file_for(zero["offload_param"], world))
        state.let_go(keep_weights=True)
        call.engine_destroy(state.handle)
        staying = {id(parameter) for parameters in outline.units.values() for parameter in parameters.values()}
        with unobserved():
            for placement in (slot.placement for slot in former if id(slot.parameter) not in staying):
                placement.leave(placement.home.read() if placement.home else placement.values)
        self.own_optimizer = own_optimizer
        progress.masters = dict.fromkeys(also_trained) | progress.masters
        self._build(outline, self.groups, progress.masters)
        progress.put_into(state)
        state.optimizer_state.take_in_changes()
        self.after_move()
        state.window.hand_in_unplanned(unplanned)

    def keep_sharded_state(self) -> None:
        """Collective. Before the engine ends, moves what is to outlast it into initial shards."""
        state, zero = self.state, self.resolved["zero_optimization"]
        sharded = [slot for slot in state.slots if not slot.resident]
        edits.store_edits(state, sharded)
        if state.world.largest([state.optimizer_state.was_exported])[0]:
            state.optimizer_state.shard(spill_file_for(zero["offload_optimizer"], state.world))
        state.shard_weights(sharded, spill_file_for(zero["offload_param"], state.world))
        with unobserved():
            for placement in (slot.placement for slot in sharded):
                if not placement.home:
                    placement.release()
                elif not placement.uses:
                    placement.drop()

    def note_edit(self, slot: Slot) -> None:
        """Bounds the memory of a loop that edits every sharded weight."""
        self.edited_bytes[slot] = slot.shape.numel() * slot.dtype.itemsize
        rendezvous = self.state.world.rendezvous
        is_free = not (gathering.is_in_forward() or rendezvous.is_closed or self.state.pipe_stages > 1)
        if is_free and sum(self.edited_bytes.values()) > MOST_EDITED_BYTES:
            rendezvous.meet(Place.EDIT)
            edits.store_edits(self.state)

    def synchronize(self, place: Place, is_needed: Callable[[], bool] = lambda: True) -> bool:
        """Collective. Tells the runtime all that the caller has changed. False if the need to meet has passed."""
        state = self.state
        self.same_batch.check()
        self.update(looks_closely=place in (Place.SAVE, Place.LOAD))
        state.window.catch_up()
        if state.is_in_lockstep and place is Place.STEP:
            state.release()  # so that every view of a weight is known
        has_changes = edits.has_edits(state) or state.optimizer_state.has_changes() or state.has_lone_views()
        any_has_changes = state.world.rendezvous.meet(place, lambda: has_changes, is_needed, state.window.micro_batches)
        self.found_changes = bool(any_has_changes)
        if any_has_changes:
            edits.store_edits(state)
            state.optimizer_state.take_in_changes()
        return any_has_changes is not None


def unheld_parameters(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if not placement_of(parameter)]
