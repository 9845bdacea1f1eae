"""DeepSpeed's pipeline engine, at any ZeRO stage."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from .. import checkpoints
from .._library import Double, call
from ..compilation import CompiledLayers
from ..engine import Engine
from ..errors import PipelineError
from ..planning import Planner
from ..rendezvous import Place
from ..utils import RepeatingLoader
from ..world import all_gather


class PipelineEngine(Engine):
    """The engine for a `PipelineModule`. It has the two calls below in place of forward, backward and step."""

    module: Any

    def __init__(self, planner: Planner, scheduler: Any) -> None:
        super().__init__(planner, scheduler)
        assert planner.passes
        self._passes = planner.passes
        self.data_iterator: Iterator[Any] | None = None
        self.batch_fn: Callable[[Any], Any] | None = None
        self._passes.attach(self._around_forward)

    def _watch_module(self) -> None:
        """The runtime calls the layers, so they need no hooks."""
        if self._compile_options is not None:
            self._hooks.append(CompiledLayers(self.module.forwards, self._compile_options))

    def _adopt_plan(self) -> None:
        super()._adopt_plan()
        self._passes.attach(self._around_forward)

    def _count_step(self, lr_kwargs: dict[str, Any] | None) -> None:
        self.micro_steps += self.gradient_accumulation_steps() - 1
        super()._count_step(lr_kwargs)

    def iter_weights(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError(
            "a pipeline's layers have no Transformers names for iter_weights; use save_16bit_model"
        )

    def _keep_sharded_state(self) -> None:
        """A PipelineModule serves one engine."""

    def _set_aside(self) -> None:
        raise ValueError("these layers belong to a pipeline's engine, which cannot hand them on; build them anew")

    def _of_each_stage(self, value: Any) -> list[Any]:
        ranks = self.mesh.ranks_per_stage
        speaks = self.global_rank % ranks == 0 or self._state.world.is_new
        mine = tree_map_only(Tensor, lambda x: x.detach().cpu().clone(), value) if speaks else None
        return all_gather(mine)[::ranks]

    def _broadcast(self, tensors: list[Tensor]) -> None:
        if self.mesh.ranks_per_stage > 1:
            for tensor, values in zip(tensors, self._of_each_stage(tensors)[self.module.stage_id], strict=True):
                tensor.data.copy_(values)

    def _run_batch(self, function: Any, *arguments: Any) -> None:
        self._state.release()
        rendezvous = self._state.world.rendezvous
        rendezvous.is_closed = True
        try:
            function(*arguments)
        finally:
            rendezvous.is_closed = False

    def _entries(self) -> checkpoints.Entries:
        """Of all stages, so that a checkpoint resumes on any split."""
        _, own_buffers, own_extras = super()._entries()
        buffers: dict[str, Tensor] = {}
        extras: dict[str, Any] = {}
        for its_buffers, its_extras in self._of_each_stage((own_buffers, own_extras)):
            buffers |= its_buffers
            extras |= its_extras
        return {slot.name: slot.original for slot in self._state.slots}, buffers | own_buffers, extras | own_extras

    def is_first_stage(self) -> bool:
        return 0 in self.module.forwards

    def is_last_stage(self) -> bool:
        return self._passes.last in self.module.forwards

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        self.training_dataloader, self.data_iterator = loader, RepeatingLoader(loader)

    def set_dataiterator(self, iterator: Iterator[Any]) -> None:
        self.training_dataloader, self.data_iterator = None, iterator

    def set_batch_fn(self, fn: Callable[[Any], Any]) -> None:
        """It turns what the iterator yields into (inputs, labels)."""
        self.batch_fn = fn

    def reset_activation_shape(self) -> None:
        """Never needed, since each activation's shape travels ahead of it."""

    def _draw(self, iterator: Iterator[Any] | None, count: int) -> tuple[list[Any], list[Any]]:
        """All of a step's data comes first, so that its end changes nothing and the job can go on."""
        draws = self.is_first_stage() or self.is_last_stage()
        batches = list(itertools.islice(iterator, count)) if draws and iterator is not None else []
        if self._state.world.rendezvous.meet(Place.BATCH, lambda: draws and len(batches) < count):
            shortest = min(all_gather((len(batches) if draws else count, self.module.stage_id, self.global_rank)))
            raise StopIteration("the data ran out at micro-batch {} on pipeline stage {} (rank {})".format(*shortest))
        batches = [self.batch_fn(batch) for batch in batches] if self.batch_fn else batches
        if not all(isinstance(batch, tuple | list) and batch for batch in batches):
            raise TypeError("the iterator must yield (inputs, labels); set_batch_fn can make that of something else")
        if draws:
            self._planner.same_batch.compare(batches)
        inputs = self._before_forward([batch[0] for batch in batches])
        return inputs, [batch[1] if len(batch) > 1 else None for batch in batches]

    def _count_work(self, inputs: Any) -> None:
        for micro_batch in inputs if self.is_first_stage() else ():
            self._work.count(micro_batch if isinstance(micro_batch, tuple | list) else [micro_batch], {})

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Collective. Runs one accumulation window and its update, and returns the mean loss on every rank.

        The first and the last stage draw pairs of inputs and labels from the iterator `data_iter`.
        """
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        self.module.train()
        self._check_members()
        count, loss = self.gradient_accumulation_steps(), Double()
        self._passes.begin(*self._draw(self.data_iterator, count), trains=True, computes_loss=True, keeps_outputs=False)
        self._update(functools.partial(self._run_batch, call.train_batch), loss)
        self._attend_to_signals()
        return torch.tensor(loss.value, device=self.device)

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Collective. Runs forward alone on one window's micro-batches, and returns the mean loss on every rank.

        With `compute_loss=False`, the last stage gets the mean of the outputs instead, and the other stages None.
        """
        if reduce_output not in ("avg", None):
            raise ValueError(f"reduce_output is {reduce_output!r}; it must be 'avg' or None")
        self.module.eval()
        self._check_joined()
        count, loss = self._most_micro_batches() if num_micro_batches is None else num_micro_batches, Double()
        passes = self._passes
        passes.begin(*self._draw(data_iter, count), False, compute_loss, return_logits or not compute_loss)
        self._planner.synchronize(Place.EDIT)
        self._run_batch(call.eval_batch, self._state.handle, count, loss, self._state.world.stream())
        result: Any = (passes.losses if compute_loss else passes.outputs) or None
        if reduce_output and compute_loss:
            result = torch.tensor(loss.value, device=self.device) if bcast_loss or self.is_last_stage() else None
        elif reduce_output:
            result = self._mean_over_replicas(result)
        return (result, passes.outputs[-1] if passes.outputs else None) if return_logits else result

    def _mean_over_replicas(self, outputs: list[Any] | None) -> Any:
        def mean(*values: Tensor) -> Tensor:
            return torch.stack([value.to(self.device) for value in values]).mean(0)

        means = all_gather(outputs and tree_map(mean, *outputs))
        return outputs and tree_map(mean, *(means[rank] for rank in self.mesh.data.ranks))

    def forward(self, *_: Any, **__: Any) -> Any:
        raise PipelineError("a pipeline runs in train_batch and eval_batch, and has no forward, backward or step")

    backward = scale = step = forward
