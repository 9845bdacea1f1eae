"""DeepSpeed's adapter, which turns the loaders of a sequence group into one loader of slices."""

from __future__ import annotations

import copy
import functools
import io
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .sequence_calls import adapted, cut_inputs, tokens_in
from .sequence_exchange import Slices, lengths_of
from .sequence_groups import axis_of
from .sequence_model import split_models_that_get_slices
from .wrapped_models import IGNORED, shifted

ENDED, FAULTY = 0, -1  # in place of a slice's size
SKIPPERS = ("accelerate", "accelerate.accelerator", "accelerate.data_loader", "transformers.trainer")


def _padded(batch: dict[str, Any], length: int) -> dict[str, Any]:
    """A sequence with fewer tokens than there are ranks, none of which may be left without one."""
    shape = tokens_in(batch).shape[:2]
    if batch.get("attention_mask") is None:
        batch = batch | {"attention_mask": torch.ones(shape, dtype=torch.long)}

    def pad(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or (name != "position_ids" and value.shape[:2] != shape):
            return value
        after = (0, 0) * (0 if name == "position_ids" else value.dim() - 2)
        return nn.functional.pad(value, (*after, 0, length - shape[1]), value=IGNORED * (name == "shift_labels"))

    return {name: pad(name, value) for name, value in batch.items()}


def slices_of(batch: Any, ranks: int) -> list[dict[str, Any]]:
    """`labels` become `shift_labels`, since the label of a slice's last token is in the next."""
    if not isinstance(batch, Mapping) or tokens_in(batch) is None or tokens_in(batch).dim() < 2:
        found = f"the keys {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
        raise ValueError(f"a batch must be a mapping with input_ids of [batch, sequence], but the loader gave {found}")
    whole = tree_map_only(Tensor, Tensor.cpu, dict(batch))
    if (labels := whole.pop("labels", None)) is not None and whole.get("shift_labels") is None:
        if labels.shape != tokens_in(whole).shape[:2]:
            raise ValueError(f"labels has the shape {list(labels.shape)}, and must have one for each token")
        whole["shift_labels"] = shifted(labels)
    if tokens_in(whole).shape[1] < ranks:
        whole = _padded(whole, ranks)
    lengths = lengths_of(tokens_in(whole).shape[1], ranks)
    return [cut_inputs(whole, sum(lengths[:index]), length) for index, length in enumerate(lengths)]


def _as_bytes(part: object) -> bytes:
    stream = io.BytesIO()
    torch.save(tree_map_only(Tensor, Tensor.clone, part), stream)  # a view would take all of its storage along
    return stream.getvalue()


class UlyssesSPDataLoaderAdapter:
    """Serves each member's batch in turn, cut along the sequence. So it is `sp_world_size` times as long as `dl`.

    Each batch costs the same two collectives, so that the ranks can replay a step whoever's turn it is.
    """

    def __init__(self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any) -> None:
        self.dl, self.sp_rank, self.sp_group, self.sp_world_size, self.device = (
            dl,
            sp_rank,
            sp_group,
            sp_world_size,
            device,
        )
        self._axis, self._skipped = axis_of(sp_group), 0
        self._batches: Iterator[dict[str, Any]] | None = None
        if (sp_rank, sp_world_size) != (self._axis.index, self._axis.size):
            raise ValueError(
                f"sp_rank is {sp_rank} and sp_world_size {sp_world_size}, but this rank is number {self._axis.index} "
                f"of {self._axis.size} in sp_group"
            )
        split_models_that_get_slices()
        _let_accelerate_skip()

    def __len__(self) -> int:
        return max(len(self.dl) * self.sp_world_size - self._skipped, 0)

    @property
    def batch_sampler(self) -> Any:
        """Trainer sets the epoch of the sampler within."""
        return getattr(self.dl, "batch_sampler", None)

    @property
    def dataset(self) -> NoReturn:
        """A loader that was built anew from it would serve whole batches."""
        raise AttributeError("the adapter has no dataset; read its dl.dataset, or call accelerator.skip_first_batches")

    def set_epoch(self, epoch: int) -> None:
        for part in (self.dl, getattr(self.dl, "sampler", None)):
            if part is not None and hasattr(part, "set_epoch"):
                return part.set_epoch(epoch)
        return None

    def _serve(self, batch: Any, source: int) -> dict[str, Any] | None:
        """Collective. This rank's slice of the batch that the member `source` has, if it has one."""
        axis, device = self._axis, self._axis.world.device
        parts, fault = [], None
        if axis.index == source and batch is not None:
            try:
                slices = slices_of(batch, axis.size)
                parts = [_as_bytes((part, tuple(tokens_in(its).shape[1] for its in slices))) for part in slices]
            except ValueError as error:
                fault = error
        told = torch.tensor([FAULTY if fault else max(map(len, parts), default=ENDED)], device=device)
        if (width := int(axis.all_gather(told)[source])) == FAULTY:
            raise fault or ValueError(f"the batch of rank {axis.ranks[source]} cannot be cut; its error says why")
        if width == ENDED:
            return None
        # Each part begins with its length.
        framed = bytearray().join(len(part).to_bytes(8, "little") + part.ljust(width) for part in parts)
        sent = torch.frombuffer(framed, dtype=torch.uint8).to(device) if parts else None
        frame = bytearray(8 + width)
        torch.frombuffer(frame, dtype=torch.uint8).copy_(axis.scatter(sent, len(frame), source))
        part, lengths = torch.load(io.BytesIO(frame[8 : 8 + int.from_bytes(frame[:8], "little")]), weights_only=False)
        part = tree_map_only(Tensor, lambda its: its.to(self.device), part)
        adapted[tokens_in(part)] = Slices(axis, lengths)
        return part

    def _epoch(self) -> Iterator[dict[str, Any]]:
        own, members = iter(self.dl), range(self.sp_world_size)
        while True:
            batch, has_served = next(own, None), False
            # Accelerate ends a window of accumulation at the loader's last batch, which is now the last member's.
            is_last = getattr(self.dl, "end_of_dataloader", False)
            for source in members:
                if is_last:
                    self.dl.end_of_dataloader = source == members[-1]
                if (part := self._serve(batch, source)) is not None:
                    has_served = True
                    yield part
            if not has_served:
                return

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return itertools.islice(self._epoch(), self._skipped, None)

    def __next__(self) -> dict[str, Any]:
        self._batches = self._batches or iter(self)
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = None
            raise


def _let_accelerate_skip() -> None:
    """A resumed run skips batches with `skip_first_batches`, which knows only PyTorch's loaders."""
    for module in filter(None, map(sys.modules.get, SKIPPERS)):
        if (skip := vars(module).get("skip_first_batches")) and not hasattr(skip, "is_ours"):
            vars(module)["skip_first_batches"] = _also_for_adapters(skip)


def _also_for_adapters(skip: Any) -> Any:
    @functools.wraps(skip)
    def wrapper(dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, UlyssesSPDataLoaderAdapter):
            return skip(dataloader, num_batches)
        rest = copy.copy(dataloader)
        rounds, rest._skipped = divmod(dataloader._skipped + num_batches, dataloader.sp_world_size)
        rest.dl, rest._batches = skip(dataloader.dl, rounds), None
        return rest

    wrapper.is_ours = True  # type: ignore[attr-defined]
    return wrapper
