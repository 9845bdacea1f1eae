"""Stores the caller's edits in the runtime, once the ranks are known to have made the same ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import torch
import xxhash
from torch import Tensor

from ._library import bytes_of
from .placement import Memory, Placement
from .rendezvous import NOTHING, RANK_BITS
from .state import STORED_WEIGHTS
from .storages import unobserved
from .world import World

if TYPE_CHECKING:
    from .state import Slot, State

SAME_EDITS = "make the same edit on every rank"
ONE_RANKS_EDIT = f"{SAME_EDITS}, or make it inside zero.GatheredParameters(..., modifier_rank=0)"


def agree(
    world: World, what: str, values: Tensor | None, shape: torch.Size, dtype: torch.dtype, cure: str = SAME_EDITS
) -> Tensor:
    """Collective. The values that all ranks have, in host memory. A rank that passes None takes the others'."""
    votes = [NOTHING, NOTHING, 1]
    if values is not None:
        values = values.detach().to("cpu").contiguous()
        seed = xxhash.xxh32_intdigest(f"{what} {values.dtype} {values.numel()}".encode())
        vote = xxhash.xxh3_64_intdigest(bytes_of(values), seed) >> (RANK_BITS + 3) << RANK_BITS | world.rank
        votes = [vote, -vote, 0]
    last, first, some_have_none = world.largest(votes)
    (digest, rank), (other_digest, other) = divmod(last, 1 << RANK_BITS), divmod(-first, 1 << RANK_BITS)
    if digest != other_digest:
        raise RuntimeError(f"ranks {min(rank, other)} and {max(rank, other)} have edited {what} differently; {cure}")
    if values is None:
        values = torch.empty(shape, dtype=dtype, device="cpu")
    if some_have_none:
        world.broadcast(values, rank)
    return values


def refuse_shared_memory(tensors: Iterable[tuple[str, Tensor, bool]]) -> None:
    """Of each a name, its values, and whether it is trained. An engine would part them without a word."""
    seen: dict[int, tuple[str, bool]] = {}
    for name, values, is_trained in tensors:
        other, other_is_trained = seen.setdefault(values.data_ptr(), (name, is_trained))
        if other != name and values.numel() and (is_trained or other_is_trained):
            raise ValueError(
                f"{other} and {name} are two parameters with the same memory; to tie them, use one Parameter in both "
                "places, and to part them, clone the values"
            )


def _is_edited(slot: Slot) -> bool:
    return slot.placement.home is slot and slot.placement.has_edits() and slot.fits()


def has_edits(state: State) -> bool:
    with unobserved():
        return any(_is_edited(slot) for slot in state.slots if slot.placement.values is not None)


def _store(slot: Slot, values: Tensor) -> None:
    state = slot.state
    uses = [use for use in state.slots if use.original is slot.original] if state.pipe_stages > 1 else [slot]
    placements = {use.placement for use in uses if use.is_here}
    for placement in placements:
        placement.rescue_displaced()
    slot.write(values, STORED_WEIGHTS)
    for placement in placements:
        accept(placement, values)


def accept(placement: Placement, values: Tensor) -> None:
    """The runtime has these values now, so the parameter's own are no edit any more."""
    slot = placement.home
    if placement.is_resident:
        if placement.memory is not Memory.RESIDENT:
            slot.state.show(slot)
    elif placement.memory is Memory.OWN:
        placement.values.copy_(values)
    else:
        placement.describe(slot.shape, slot.dtype, slot.state.world.device)
        placement.drop()
        if placement.uses:
            placement.point_at(values.to(placement.device, copy=True), Memory.OWN)
    placement.is_approximate = False
    placement.forget_edits()


def store_edits(state: State, only: list[Slot] | None = None) -> None:
    """Collective."""
    state.release()
    with unobserved():
        slots = state.slots if only is None else only
        whole = [slot for slot in slots if slot.placement.values is not None]
        refuse_shared_memory(
            (slot.name, slot.placement.values, slot.trainable) for slot in whole if slot.placement.home is slot
        )
        lacking = [slot.is_here and (slot.placement.values is None or slot.placement.is_approximate) for slot in slots]
        flags = state.world.largest([*map(_is_edited, slots), *lacking])
        for slot, is_edited, is_lacked, lacks in zip(slots, flags, flags[len(slots) :], lacking, strict=False):
            if is_edited:
                stored = slot.read(STORED_WEIGHTS) if is_lacked else None
                mine = stored if lacks else slot.placement.values if slot.is_here else None
                _store(slot, agree(state.world, slot.name, mine, slot.shape, slot.dtype, ONE_RANKS_EDIT))
    state.planner.edited_bytes.clear()
    state.release()


def store_values_of(rank: int, state: State, placements: Collection[Placement]) -> None:
    """Collective. All ranks take this one's values of these parameters, which are whole."""
    world, replicas = state.world, state.describe().replicas
    state.release()
    with unobserved():
        chosen = world.largest([slot.placement in placements and slot.placement.home is slot for slot in state.slots])
        for slot in (slot for slot, is_chosen in zip(state.slots, chosen, strict=True) if is_chosen):
            placement, speaks = slot.placement, slot.is_here and world.rank % replicas == rank % replicas
            values = agree(world, slot.name, placement.values if speaks else None, placement.shape, placement.dtype)
            if slot.fits():
                _store(slot, values)
            else:
                placement.values.copy_(values)
