"""A module's parameters as the tensors of a runtime engine."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_double, c_size_t, c_void_p
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import _library as library
from ._library import DTYPES, WEIGHTS, EngineInfo, LayerFacts, TensorSpec, address_of, call, raw
from .homes import Stash, fill, home_of, label, move_in, stash
from .world import World

SETTLED_BETWEEN_TRIMS = 4_000_000  # parameters


@dataclass
class Outline:
    """A model as the runtime is to know it. All but `units` is for layers."""

    units: dict[str, dict[str, nn.Parameter]]
    facts: dict[int, LayerFacts] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)  # from a further use to the first
    roots: dict[int, int] = field(default_factory=dict)  # the rank whose values a unit starts from, if not 0
    layer_call: Any = None


class Slot:
    """One parameter's place in an engine."""

    def __init__(self, state: State, name: str, unit: int, parameter: nn.Parameter, shape: torch.Size) -> None:
        self.state, self.name, self.unit, self.parameter, self.shape = state, name, unit, parameter, shape
        self.index = len(state.slots)
        self.original, self.is_here, self.resident, self.lent = self, True, False, 0

    def read(self, part: int = WEIGHTS) -> Tensor:
        whole = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        call.tensor_read(self.state.handle, self.index, part, address_of(whole), c_size_t(whole.numel()))
        return whole

    def write(self, whole: Tensor, part: int = WEIGHTS) -> None:
        values = whole.detach().to("cpu", torch.float32).contiguous()
        # The runtime learns from a call with our stream that earlier kernels may be reading the weights.
        call.end_backward(self.state.handle, self.state.world.stream())
        call.tensor_write(self.state.handle, self.index, part, address_of(values), c_size_t(values.numel()))

    def hand_in(self, grad: Tensor) -> None:
        dense, state = (grad.to_dense() if grad.is_sparse else grad).contiguous(), self.state
        call.grad_put(state.handle, self.index, address_of(dense), DTYPES.index(dense.dtype), state.world.stream())

    def borrow(self) -> Tensor:
        """The weights in the runtime's memory. The unit must be acquired."""
        address = c_void_p()
        call.weights(self.state.handle, self.index, byref(address))
        flat = library.borrow(address.value or 0, self.shape.numel(), self.state.dtype, self.state.world.device)
        return flat.view(self.shape)


def return_freed_memory() -> None:
    """The C library keeps what PyTorch frees, and a model's worth of it would count against the peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """For what every step frees and needs again: giving it to the system and faulting it back in costs 5% of a step."""
    trim_threshold, mmap_threshold = -1, -3
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (option := getattr(ctypes.CDLL(None), "mallopt", None)):
        option(trim_threshold, (1 << 31) - 1)
        option(mmap_threshold, 32 << 20)


class State:
    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self.world, self.dtype, self.handle = world, dtype, c_void_p()
        self.slots: list[Slot] = []
        self.weights_are_away = False
        self.state_names: list[str] | None = None  # of an optimizer that runs itself

    def describe(self) -> EngineInfo:
        info = EngineInfo()
        call.engine_describe(self.handle, byref(info))
        return info

    def _declare(self, model: c_void_p, outline: Outline, groups: list[dict[str, Any]]) -> None:
        by_name: dict[str, Slot] = {}
        group_of: dict[Tensor, int] = {}
        for number, group in enumerate(groups, 1):
            call.model_add_group(model, c_double(group.get("lr", -1)), c_double(group.get("weight_decay", -1)), None)
            group_of |= dict.fromkeys(group["params"], number)
        for unit, (unit_name, parameters) in enumerate(outline.units.items()):
            call.model_add_unit(model, (unit_name or "root").encode(), None)
            if unit in outline.facts:
                call.model_describe_layer(model, unit, byref(outline.facts[unit]))
            for name, parameter in parameters.items():
                home = home_of(parameter)
                if isinstance(home, Slot):
                    raise ValueError(f"{name} already belongs to an engine; destroy that one first")
                shape = home.shape if home else parameter.shape
                extents = shape if len(shape) <= library.MAX_DIMS else [shape.numel()]
                spec = TensorSpec(name=name.encode(), unit=unit, group=group_of.get(parameter, 0), dims=len(extents))
                spec.shape[: len(extents)] = extents
                spec.frozen = not parameter.requires_grad or parameter not in group_of
                slot = by_name[name] = Slot(self, name, unit, parameter, shape)
                self.slots.append(slot)
                if name in outline.ties:
                    slot.original = by_name[outline.ties[name]]
                    call.model_tie(model, name.encode(), unit, slot.original.index, None)
                else:
                    call.model_add_tensor(model, byref(spec), None)
        if outline.layer_call:
            call.model_set_layers(model, outline.layer_call, None)

    def layer(self, unit: int) -> LayerFacts:
        facts = LayerFacts()
        call.layer_describe(self.handle, unit, byref(facts))
        return facts

    def _check_sizes_agree(self) -> None:
        """Stashing moves whole tensors, before the runtime gets to compare the models."""
        mine = torch.tensor([len(self.slots), sum(slot.shape.numel() for slot in self.slots)])
        extremes = torch.cat([mine, -mine])
        call.all_reduce(self.world.handle, address_of(extremes), c_size_t(4), DTYPES.index(torch.int64), library.MAX)
        if not torch.equal(extremes[:2], -extremes[2:]):
            raise library.ZerocastError(
                f"the models differ: ranks have from {-extremes[2]} to {extremes[0]} tensors, and from {-extremes[3]} "
                f"to {extremes[1]} parameters"
            )

    def build(self, config: c_void_p, outline: Outline, groups: list[dict[str, Any]], optimizer: Any) -> None:
        """Moves rank 0's weights into a new engine. On failure the parameters have them still."""
        model = c_void_p()
        call.model_new(byref(model))
        were_whole = []
        try:
            self._declare(model, outline, groups)
            if optimizer:
                self.state_names = optimizer.state_names
                call.model_set_optimizer(model, optimizer.callback, len(optimizer.state_names), None)
            self._check_sizes_agree()
            for slot in self.slots:
                if not home_of(slot.parameter) and slot.original is slot:
                    stash(self.world, slot.parameter, self.dtype, root=outline.roots.get(slot.unit, 0))
                    were_whole.append(slot.parameter)
            return_freed_memory()
            call.engine_new(self.world.handle, config, model, byref(self.handle))
        except library.ZerocastError:
            for parameter in were_whole:
                fill(parameter, home_of(parameter).read().to(parameter))
                move_in(parameter, None)
            raise
        finally:
            raw.zc_model_destroy(byref(model))
        info = self.describe()
        settled = 0
        # The engine and the stash together are a job's peak, so the large copies come when the stash has shrunk.
        for slot in sorted(self.slots, key=lambda slot: slot.shape.numel()):
            slot.is_here = self.layer(slot.unit).pipe_stage == info.pipe_stage
            self._settle(slot, home_of(slot.parameter), info.zero_stage == 3)
            if (settled := settled + slot.shape.numel()) >= SETTLED_BETWEEN_TRIMS:
                return_freed_memory()
                settled = 0
        self.show_weights()
        return_freed_memory()

    def _settle(self, slot: Slot, stashed: Stash, sharded: bool) -> None:
        if slot.original is slot:
            slot.write(stashed.read().to(self.dtype))
        move_in(slot.parameter, slot.original)
        spec = TensorSpec()
        call.tensor_describe(self.handle, slot.index, byref(spec))
        slot.resident, slot.parameter.grad = spec.resident and slot.is_here, None
        slot.parameter.data = torch.empty(0, dtype=self.dtype, device=self.world.device)
        if sharded:
            label(slot.parameter, slot.shape)
        fill(slot.parameter, None)

    def show_weights(self) -> None:
        """Points the resident parameters at the runtime's memory."""
        for slot in self.slots:
            if slot.resident:
                call.acquire(self.handle, slot.unit, self.world.stream())
                fill(slot.parameter, slot.borrow())
                call.release(self.handle, slot.unit, self.world.stream())
        self.weights_are_away = False

    def hide_weights(self) -> None:
        for slot in self.slots:
            fill(slot.parameter, None)
        self.weights_are_away = True

    def let_go(self, keep_weights: bool) -> None:
        """Leaves no parameter pointing into the runtime's memory."""
        for slot in self.slots:
            parameter = slot.parameter
            if slot.resident and keep_weights:
                copy = parameter.detach().clone()
                # Where PyTorch can, this also rescues the views that others hold, such as a state_dict.
                swap = getattr(parameter.untyped_storage(), "_swap_data_ptr_", None)
                if swap and parameter.numel():
                    swap(copy.untyped_storage())
                else:
                    parameter.data = copy
            else:
                fill(parameter, None)
            move_in(parameter, None)
        self.slots = []
