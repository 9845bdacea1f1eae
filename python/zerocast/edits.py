"""Stores the caller's edits in the runtime, once the ranks are known to have made the same ones."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor

from ._library import EVERY_RANK, bytes_of
from .batches import as_bytes, from_root, speaker_for
from .mesh import Axis
from .placement import Memory, Placement
from .rendezvous import NOTHING, RANK_BITS
from .storages import unobserved
from .world import World

if TYPE_CHECKING:
    from .state import Slot, State

SAME_EDITS = "make the same edit on every rank"
ONE_RANKS_EDIT = f"{SAME_EDITS}, or make it inside zero.GatheredParameters(..., modifier_rank=0)"


def _disagreement(rank: int, other: int, what: str, cure: str) -> RuntimeError:
    return RuntimeError(f"ranks {min(rank, other)} and {max(rank, other)} have edited {what} differently; {cure}")


def agree(
    world: World,
    what: str,
    values: Tensor | None,
    shape: torch.Size,
    dtype: torch.dtype,
    cure: str = SAME_EDITS,
    holders: Axis | None = None,
) -> Tensor:
    """Collective. The values that all ranks have, or all `holders` of a slice, in host memory. A rank that passes None
    takes the others'."""
    slices, votes = holders.stride if holders else 1, [NOTHING, NOTHING, 1]
    if values is not None:
        values = values.detach().to("cpu").contiguous()
        seed = xxhash.xxh32_intdigest(f"{what} {values.dtype} {values.numel()}".encode())
        vote = xxhash.xxh3_64_intdigest(bytes_of(values), seed) >> (RANK_BITS + 3) << RANK_BITS | world.rank
        votes = [vote, -vote, 0]
    mine = world.rank % slices
    said = world.largest([vote if index == mine else NOTHING for index in range(slices) for vote in votes])
    if values is None:
        values = torch.empty(shape, dtype=dtype, device="cpu")
    for index, (last, first, some_have_none) in enumerate(zip(said[::3], said[1::3], said[2::3], strict=True)):
        (digest, rank), (other_digest, other) = divmod(last, 1 << RANK_BITS), divmod(-first, 1 << RANK_BITS)
        if digest != other_digest:
            raise _disagreement(rank, other, what, cure)
        if some_have_none:
            world.broadcast(values if index == mine else torch.empty_like(values), rank)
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


def _placements_here(state: State) -> dict[Slot, set[Placement]]:
    """By the first use of each tensor."""
    here: dict[Slot, set[Placement]] = {slot.original: set() for slot in state.slots}
    for slot in state.slots:
        here[slot.original] |= {slot.placement} if slot.is_here else set()
    return here


def _first_uses(slots: Iterable[Slot]) -> list[Slot]:
    """Of a tensor that several stages of a pipeline have, the first one's values count."""
    first: dict[Slot, Slot] = {}
    for slot in slots:
        first.setdefault(slot.original, slot)
    return list(first.values())


def _store(state: State, wholes: dict[Slot, Any], here: dict[Slot, set[Placement]], root: int = EVERY_RANK) -> None:
    changed = {placement: values for slot, values in wholes.items() for placement in here[slot.original]}
    for placement in changed:
        placement.rescue_displaced()
    state.write_weights([*wholes], [*wholes.values()], root=root)
    state.show(its.home for its in changed if its.is_resident and its.memory is not Memory.RESIDENT)
    for placement, values in changed.items():
        _accept(placement, values)


def _accept(placement: Placement, values: Tensor) -> None:
    """The runtime has these values now, so the parameter's own are no edit any more."""
    slot = placement.home
    if placement.memory is Memory.OWN:
        placement.values.copy_(values)
    elif not placement.is_resident:
        placement.describe(slot.shape, slot.dtype, slot.state.world.device)
        placement.drop()
        if placement.uses:
            placement.point_at(values.to(placement.device, copy=True), Memory.OWN)
    placement.is_approximate = False
    placement.forget_edits()


def _are_same_bits(mine: Tensor, theirs: Tensor) -> bool:
    is_alike = (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and torch.equal(as_bytes(mine.to(theirs.device).contiguous()), as_bytes(theirs))


def _agree_on_device(
    state: State, slots: list[Slot], lacked: list[Slot], lacking: set[Slot], root: int
) -> list[Tensor]:
    """Collective. The root's weights, which every rank that holds them must have too. One that lacks them, since it has
    not gathered them exactly, has the stored ones."""
    world, stored = state.world, dict(zip(lacked, state.read_weights(lacked), strict=True))
    mine = [stored[slot] if slot in lacking else slot.placement.values if slot.is_here else None for slot in slots]
    fitting = [values if slot in lacking or slot.fits() else None for slot, values in zip(slots, mine, strict=True)]
    roots = from_root(world, slots, fitting, root, [slot.holders for slot in slots])
    differs = [its is not None and not _are_same_bits(its, theirs) for its, theirs in zip(mine, roots, strict=True)]
    for slot, other in zip(slots, world.largest([world.rank if its else -1 for its in differs]), strict=True):
        if other >= 0:
            slices = slot.holders.stride if slot.holders else 1
            raise _disagreement(root - root % slices + other % slices, other, slot.name, ONE_RANKS_EDIT)
    return roots


def store_edits(state: State, only: list[Slot] | None = None) -> None:
    """Collective."""
    state.release()
    with unobserved():
        slots = state.slots if only is None else only
        whole = [slot for slot in slots if slot.placement.values is not None]
        refuse_shared_memory(
            (slot.name, slot.placement.values, slot.trainable) for slot in whole if slot.placement.home is slot
        )
        lacking = {
            its for its in slots if its.is_here and (its.placement.values is None or its.placement.is_approximate)
        }
        flags = state.world.largest([*map(_is_edited, slots), *(slot in lacking for slot in slots)])
        edited = _first_uses(itertools.compress(slots, flags))
        lacked, here = set(itertools.compress(slots, flags[len(slots) :])), _placements_here(state)
        for root, batch in _by_speaker(state, edited, 0):
            agreed = _agree_on_device(state, batch, [slot for slot in batch if slot in lacked], lacking, root)
            _store(state, dict(zip(batch, agreed, strict=True)), here)
    state.planner.edited_bytes.clear()
    state.release()


def _by_speaker(state: State, slots: list[Slot], rank: int) -> Iterator[tuple[int, list[Slot]]]:
    """Batches, each with the rank that has this one's place on their stage of a pipeline."""
    replicas = state.world.size // state.pipe_stages
    for stage in sorted({slot.pipe_stage for slot in slots}):
        for batch in state.batches(slot for slot in slots if slot.pipe_stage == stage):
            yield stage * replicas + rank % replicas, batch


def _room_for(slot: Slot, is_root: bool, is_wanted: bool) -> Tensor | None:
    """The root's values, and where another rank takes them. A tensor of the caller's is not ours to overwrite."""
    placement, device = slot.placement, slot.state.world.device
    if is_root or (slot.is_here and placement.memory in (Memory.OWN, Memory.RESIDENT)):
        return placement.values.to(device).contiguous()
    return torch.empty(slot.shape, dtype=slot.dtype, device=device) if is_wanted else None


def store_values_of(rank: int, state: State, placements: Collection[Placement]) -> None:
    """Collective. All ranks take this one's values of these parameters, which are whole."""
    world, slots, replicas = state.world, state.slots, state.world.size // state.pipe_stages
    state.release()
    with unobserved():
        mine = {slot for slot in slots if slot.placement in placements and slot.placement.home is slot}
        for slot in mine:
            slot.placement.has_edits()  # it notices other memory, as after set_
        speaks = {
            slot
            for slot in slots
            if slot.is_here and world.rank % replicas == speaker_for(rank, slot.holders) % replicas
        }
        flags = world.largest(
            [
                *(slot in mine for slot in slots),
                *(slot in mine and not slot.fits() for slot in slots),
                *(slot in speaks and slot.placement.values is None for slot in slots),
            ]
        )
        chosen, misfits, lacked = (dict.fromkeys(itertools.compress(slots, flags[n * len(slots) :])) for n in range(3))
        if absent := next((slot for slot in chosen if slot in lacked), None):
            raise ValueError(
                f"rank {rank} is the modifier_rank, but has not gathered {absent.name}; give GatheredParameters the "
                "same parameters on every rank"
            )
        for slot in misfits:  # until the next plan, the runtime has no place for it
            its = slot.placement
            spoken = its.values if slot in speaks else None
            its.values.copy_(agree(world, slot.name, spoken, its.shape, its.dtype, holders=slot.holders))
        here = _placements_here(state)
        for root, batch in _by_speaker(state, _first_uses(slot for slot in chosen if slot not in misfits), rank):
            wholes = {
                slot: _room_for(slot, world.rank == speaker_for(root, slot.holders), bool(here[slot.original]))
                for slot in batch
            }
            _store(state, wholes, here, root)
