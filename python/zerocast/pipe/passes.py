"""The runtime's layer callback. Within a stage tensors pass from layer to layer as they are, without a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _library as library
from .._library import BACKWARD, BACKWARD_INPUTS, BACKWARD_WEIGHTS, FORWARD, Activation, Pass, call
from ..checkpointing import KeptBuffers
from ..checkpoints import STORED_TYPES
from ..gathering import Use
from ..optimizers import Group
from ..parallel.loss_terms import refuse_slices
from ..rng_tracker import SameStreams
from ..state import Outline, Slot, State
from ..storages import owner_of
from .graphs import Grads, Graph
from .module import PipelineModule
from .outline import outline_of

TYPES = [*STORED_TYPES, torch.complex128]
# An activation's note is its type, and these.
NEEDS_GRAD, IN_TUPLE, IS_NONE = 1 << 8, 1 << 9, 1 << 10
Bundle = list[tuple[Any, int]]


def _bundle(value: Any, whose: str, graph_is_missing: bool) -> Bundle:
    items = [value] if isinstance(value, Tensor) else value
    if (
        not isinstance(items, list | tuple)
        or not items
        or not all(item is None or isinstance(item, Tensor) for item in items)
    ):
        raise TypeError(f"{whose} must be a tensor or a tuple of tensors, not {type(value).__name__}")
    return [
        (
            item,
            NEEDS_GRAD
            * (
                item is not None
                and (item.requires_grad or (graph_is_missing and (item.is_floating_point() or item.is_complex())))
            )
            | IN_TUPLE * (items is value),
        )
        for item in items
    ]


class Passes:
    def __init__(self, module: PipelineModule, state: State) -> None:
        self.module, self.state, self.callback = module, state, self._on_pass
        self.accelerator, self.last = state.world.accelerator, len(module.specs) - 1
        self.begin([], [], trains=False, computes_loss=False, keeps_outputs=False)

    def outline(self, groups: list[Group], recovers: bool) -> tuple[Outline, list[Group]]:
        outline, groups = outline_of(self.module, groups, self.state.dtype, self.state.mesh, recovers)
        outline.layer_call = self.callback
        return outline, groups

    def attach(self, around_forward: Callable[[bool], contextlib.AbstractContextManager[Any]]) -> None:
        """Once the engine is there. `around_forward` is told whether the pass trains, and is no recomputation."""
        self.around_forward = around_forward
        self.slots: dict[int, list[Slot]] = {layer: [] for layer in self.module.forwards}
        for slot in self.state.slots:
            if slot.is_here:
                self.slots[slot.unit].append(slot)
        gathered = {layer: [slot for slot in slots if not slot.resident] for layer, slots in self.slots.items()}
        self.units = {layer: Use(self.state, slots) for layer, slots in gathered.items() if slots}
        self.recomputed = {layer for layer in self.slots if self.state.layer(layer).recomputed}

    def begin(
        self, inputs: list[Any], labels: list[Any], trains: bool, computes_loss: bool, keeps_outputs: bool
    ) -> None:
        self.inputs, self.labels = inputs, labels
        self.trains, self.computes_loss, self.keeps_outputs = trains, computes_loss, keeps_outputs
        self.outputs: list[Any] = []
        self.losses: list[Any] = []
        # By layer and micro-batch.
        self.handed_on: dict[tuple[int, int], Bundle] = {}
        self.handed_back: dict[tuple[int, int], Grads] = {}
        self.graphs: dict[tuple[int, int], Graph] = {}
        self.random_states: dict[tuple[int, int], tuple[list[Tensor], SameStreams]] = {}

    def _on_pass(self, work: Pass, inputs: list[Activation], output_grads: list[Activation]) -> bytes | None:
        """The runtime's callback. It returns why it has failed, if it has."""
        unit = self.units.get(work.layer)
        try:
            with unit.scope() if unit else contextlib.nullcontext():
                if work.kind == FORWARD:
                    self._forward(work, inputs)
                else:
                    self._backward(work, output_grads)
            if unit:
                self.state.release()
        except BaseException as error:
            error.__dict__.setdefault("__notes__", []).append(
                f"on pipeline stage {self.module.stage_id}, in layer {work.layer}, for micro-batch {work.micro_batch}"
            )
            library.held_exceptions.append(error)
            self.failure = repr(error).encode(errors="replace")
            return self.failure
        return None

    def _view(self, item: Activation) -> Tensor:
        shape = torch.Size(item.shape[: item.dims])
        return library.borrow(item.data, shape, TYPES[item.note & 0xFF], self.state.world.device)

    def _emit(self, bundle: Bundle) -> None:
        for tensor, flags in bundle:
            item = Activation(note=flags | IS_NONE)
            if tensor is not None:
                item = Activation(bytes=tensor.nbytes, dims=tensor.dim(), note=flags | TYPES.index(tensor.dtype))
                item.shape = tensor.shape[: library.MAX_DIMS]
            call.pass_emit(self.state.handle, item)
            if tensor is not None:
                self._view(item).copy_(tensor.detach())

    def _take(self, items: list[Activation]) -> Bundle:
        return [(None if item.note & IS_NONE else self._view(item), item.note & ~0xFF & ~IS_NONE) for item in items]

    def _on_device(self, value: Any, copies: bool = False) -> Any:
        return tree_map_only(Tensor, lambda x: x.detach().to(self.state.world.device, copy=copies), value)

    @contextlib.contextmanager
    def _as_the_first_time(self, key: tuple[int, int]) -> Iterator[None]:
        present, (first, streams) = self.accelerator.random_state(), self.random_states.pop(key)
        self.accelerator.set_random_state(first)
        with streams, KeptBuffers(self.module._modules.get(str(key[0]))):
            yield
        self.accelerator.set_random_state(present)

    def _gather_inputs(self, work: Pass, received: list[Activation], comes_again: bool) -> tuple[Any, Graph]:
        """A layer may change its input in place, so it gets a copy if it is to run again."""
        if work.layer == 0:
            return self._on_device(self.inputs[work.micro_batch], comes_again), Graph([], [])
        bundle = self.handed_on.pop((work.layer, work.micro_batch), None) or self._take(received)
        # In evaluation the runtime takes its memory back at once, and the layer's output may be a view of it.
        copies = not work.keeps and bool(received)
        values = [value.clone() if copies and value is not None else value for value, _ in bundle]
        graph = Graph(values, [work.keeps and bool(flags & NEEDS_GRAD) for _, flags in bundle])
        return tuple(graph.inputs) if bundle[0][1] & IN_TUPLE else graph.inputs[0], graph

    def _forward(self, work: Pass, received: list[Activation]) -> None:
        key, comes_again = (work.layer, work.micro_batch), self.trains and not work.keeps
        if comes_again:
            self.random_states[key] = self.accelerator.random_state(), SameStreams()
        with (
            torch.set_grad_enabled(work.keeps),
            self._as_the_first_time(key) if work.replays else contextlib.nullcontext(),
            self.around_forward(self.trains and not work.replays),
        ):
            inputs, graph = self._gather_inputs(work, received, comes_again)
            output = self.module.forwards[work.layer](inputs)
            output = self._loss_of(output, work) if work.layer == self.last else self._apart_from_weights(output)
        if work.keeps:
            self.graphs[key] = graph
        if output is None and work.layer == self.last:
            return
        bundle = _bundle(output, f"the output of layer {work.layer}", comes_again)
        graph.outputs = [tensor for tensor, _ in bundle]
        # The runtime keeps the inputs of a layer that runs again, and may move them to host memory.
        if (
            work.leaves
            or work.layer == self.last
            or (self.trains and work.layer + 1 in self.recomputed and not work.replays)
        ):
            self._emit(bundle)
        else:
            self.handed_on[work.layer + 1, work.micro_batch] = bundle

    @staticmethod
    def _apart_from_weights(output: Any) -> Any:
        """A view of the weights would keep them whole for as long as the micro-batch is in flight."""
        return tree_map_only(Tensor, lambda x: x.clone() if owner_of(x) else x, output)

    def _loss_of(self, output: Any, work: Pass) -> Tensor | None:
        if self.keeps_outputs:
            self.outputs.append(self._apart_from_weights(output))
        if not self.computes_loss:
            return None
        loss_fn = self.module.loss_fn
        loss = loss_fn(output, self._on_device(self.labels[work.micro_batch])) if loss_fn else output
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError("the loss must be a tensor with one element; give the PipelineModule a loss_fn")
        refuse_slices([loss], self.state)
        if not self.trains:
            self.losses.append(loss)
        return loss.float().reshape(1)

    def _received_grads(self, received: list[Activation]) -> Grads:
        """Copies: autograd may hand them on to the layers before, and the runtime lends them to this one alone."""
        return [grad if grad is None else grad.clone() for grad, _ in self._take(received)]

    def _backward(self, work: Pass, received: list[Activation]) -> None:
        key, slots = (work.layer, work.micro_batch), self.slots[work.layer]
        graph, parameters = self.graphs[key], [slot.parameter for slot in slots]
        if work.kind & BACKWARD_INPUTS:
            self.handed_on.pop((work.layer + 1, work.micro_batch), None)  # from the last layer of a replay
            if work.layer == self.last:
                graph.start_from([torch.full_like(graph.outputs[0], call.backward_seed(self.state.handle))])
            else:
                graph.start_from(self.handed_back.pop(key, ()) or self._received_grads(received))
            (graph.run_whole if work.kind == BACKWARD else graph.run_to_inputs)(parameters)
            if work.leaves:
                self._emit([(grad, 0) for grad in graph.input_grads])
            elif work.layer:
                self.handed_back[work.layer - 1, work.micro_batch] = graph.input_grads
        if work.kind & BACKWARD_WEIGHTS:
            self.graphs.pop(key).run_to_weights(parameters)
            for slot in slots:
                if slot.trainable and slot.parameter in graph.weight_grads:
                    slot.hand_in(graph.weight_grads[slot.parameter])
