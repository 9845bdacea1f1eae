"""Where ranks wait for each other, and meanwhile do what only some of them asked for.

A round is one all-reduce. A rank comes to it for one of three reasons:

- It is at a collective call, and stays until all ranks are there.
- It alone wants a whole gradient or optimizer state, which all ranks then read for it.
- It has called zero_grad, and is about to make new gradients. Only the ranks that ran a backward pass know whether
  that call drops anything. So it stays until the others have called zero_grad as often, or are at a collective call.

A pass that needs a new plan is a collective call that any rank may skip. If one has, the others leave without meeting.

Ranks that come from a signal handler of the script's wait for the others to run theirs first.

The runtime serves the other ranks' gathers and reductions during any round.
"""

from __future__ import annotations

import enum
import itertools
import math
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import handlers
from ._library import DTYPES, MAX, Handle, call

NOTHING = -(1 << 62)
RANK_BITS, TENSOR_BITS, PART_BITS = 24, 24, 4
PATIENCE_S = 10  # for a signal that other ranks have had
INT64 = DTYPES[torch.int64]


class Place(enum.Enum):
    """What a rank may wait in, as an error message names them."""

    BARRIER = "zerocast.barrier"
    SYNC_TENSOR = "zerocast.sync_tensor"
    ALL_GATHER = "zerocast.all_gather"
    DISTRIBUTED = "a collective of torch.distributed"
    INITIALIZE = "initialize"
    STEP = "a step that ends a window"
    BATCH = "train_batch or eval_batch"
    OPTIMIZER_STEP = "optimizer.step"
    REPLAN = "the move to a new plan, after a change of the parameters or of what is trained"
    PASS = "a pass that needs a new plan"
    EDIT = "the storing of edited weights"
    EDIT_STATE = "an edit of a gradient or of the optimizer's state"
    GATHERED = "the end of GatheredParameters with a modifier_rank"
    SAFE = "one of the safe_get_ and safe_set_ calls"
    SAVE = "a save"
    WEIGHTS = "iter_weights"
    LOAD = "load_checkpoint"
    OFFLOAD = "offload_states or reload_states"
    DESTROY = "engine.destroy"
    ZERO_GRAD = "the backward pass or step that follows a zero_grad"
    READ = "a read of a whole gradient, state or weight"
    SHUTDOWN = "shutdown, or at the end of its program"


PLACES = list(Place)
NUMBERS = {place: number for number, place in enumerate(PLACES)}
NAMES = {place: place.value.encode() for place in PLACES}  # the runtime keeps pointers to these


class Member(Protocol):
    """An engine. The last two calls are collective."""

    def awaits_step(self) -> bool: ...

    def drop_window(self, restarts: bool) -> None: ...

    def read_part(self, tensor: int, part: int) -> Tensor: ...


class Round(NamedTuple):
    """What the ranks said, each number as its maximum. A minimum travels negated."""

    fewest_zero_grads: int = NOTHING  # among the ranks that are not at a collective call
    last_place: int = NOTHING  # with the rank, in the low bits
    first_place: int = NOTHING
    request: int = NOTHING
    earliest_pass: int = NOTHING  # the fewest zero_grads among the ranks whose pass needs a new plan
    most_zero_grads: int = 0
    has_drops: int = 0
    awaits_step: int = 0
    flag: int = 0
    micro_batches: int = 0
    is_signalled: int = 0
    in_handler: int = 0  # at a collective call, in a signal handler of the script's
    outside_handler: int = 0
    is_out_of_patience: int = 0


class Rendezvous:
    def __init__(self, world: Handle, rank: int) -> None:
        self.world, self.rank = world, rank
        self.members: dict[int, Member] = {}
        self.numbers = itertools.count()
        self.zero_grads = self.reconciled = 0  # calls since the ranks were last known to be level
        self.drops: list[tuple[int, int, bool]] = []  # which call, of which member, and whether it restarts the window
        self.micro_batches = 0  # the most that any rank ran in the last window that ended
        self.is_closed = False  # within a pipeline's batch, where no rank may wait for all
        self.is_signalled = self.must_stop = False  # this rank has had a pre-emption's signal; all know of one

    def join(self, member: Any) -> int:
        self.members[number := next(self.numbers)] = member
        return number

    def leave(self, member: int) -> None:
        del self.members[member]
        self.drops = [drop for drop in self.drops if drop[1] != member]

    def start_afresh(self) -> None:
        """Before a recovery, which drops every window."""
        self.zero_grads = self.reconciled = 0
        self.drops, self.is_closed, self.must_stop = [], False, False

    def will_restart(self, member: int) -> bool:
        return any(its == member and restarts for _, its, restarts in self.drops)

    def largest(self, numbers: Sequence[int]) -> list[int]:
        values = array("q", [*numbers, 0])  # so that it has an address even without numbers
        call.all_reduce(self.world, values.buffer_info()[0], len(numbers), INT64, MAX)
        return values.tolist()[:-1]

    def note_zero_grad(self, member: int, drops: bool, restarts: bool) -> None:
        self.zero_grads += 1
        if drops:
            self.drops.append((self.zero_grads, member, restarts))

    def _drop_windows(self, up_to: int) -> bool:
        due = [drop for drop in self.drops if drop[0] <= up_to]
        self.drops = [drop for drop in self.drops if drop[0] > up_to]
        mine = [max((1 + restarts for _, its, restarts in due if its == number), default=0) for number in self.members]
        orders = self.largest(mine)
        for member, order in zip(self.members.values(), orders, strict=True):
            if order:
                member.drop_window(restarts=order == 2)
        return any(orders)

    def _hold_round(self, place: Place, mine: Round) -> tuple[Round, bool, Tensor | None]:
        """What all said, whether a window was dropped, and the tensor that was asked for."""
        call.name_calls(self.world, NAMES[place])
        try:
            said = Round(*self.largest(mine._replace(most_zero_grads=self.zero_grads, has_drops=bool(self.drops))))
        finally:
            call.name_calls(self.world, None)
        if -said.earliest_pass < said.most_zero_grads:  # that pass goes on, and a later zero_grad may drop it
            said = said._replace(fewest_zero_grads=max(said.fewest_zero_grads, said.earliest_pass))
        dropped = bool(said.has_drops) and self._drop_windows(-said.fewest_zero_grads)
        if said.request == NOTHING:
            return said, dropped, None
        rest, part = divmod(said.request, 1 << PART_BITS)
        member, tensor = divmod(rest, 1 << TENSOR_BITS)
        return said, dropped, self.members[member].read_part(tensor, part)

    def reconcile(self) -> None:
        """Applies the zero_grad calls so far, on all ranks alike."""
        while self.reconciled < self.zero_grads:
            self.reconciled = -self._hold_round(Place.ZERO_GRAD, Round(-self.zero_grads))[0].fewest_zero_grads

    def request(self, member: int, tensor: int, part: int) -> Tensor:
        mine = Round(-self.zero_grads, request=(member << TENSOR_BITS | tensor) << PART_BITS | part)
        while True:
            said, _, whole = self._hold_round(Place.READ, mine)
            if whole is not None and said.request == mine.request:
                return whole

    def meet(
        self,
        place: Place,
        flag: Callable[[], object] = bool,
        is_needed: Callable[[], bool] = lambda: True,
        micro_batches: Callable[[], int] = int,
    ) -> bool | None:
        """Waits until all ranks are here, and says whether any one's flag is true. None means that the need to
        meet has ended with a dropped window, or that some rank has skipped the pass."""
        number, gives_up_at = NUMBERS[place] << RANK_BITS, math.inf
        while True:
            awaits_step = any(member.awaits_step() for member in self.members.values())
            mine = Round(NOTHING, number + self.rank, -number - self.rank, awaits_step=awaits_step, flag=bool(flag()))
            mine = mine._replace(
                earliest_pass=-self.zero_grads if place is Place.PASS else NOTHING,
                micro_batches=micro_batches(),
                is_signalled=self.is_signalled,
                in_handler=handlers.is_running(),
                outside_handler=not handlers.is_running(),
                is_out_of_patience=time.monotonic() > gives_up_at,
            )
            said, dropped, _ = self._hold_round(place, mine)
            if dropped and not is_needed():
                return None
            if said.in_handler and said.outside_handler and not said.is_out_of_patience:
                time.sleep(handlers.RETRY_S)
                has_run = handlers.run_postponed(sys._getframe())
                gives_up_at = math.inf if has_run else min(gives_up_at, time.monotonic() + PATIENCE_S)
                continue
            (last, its_rank), (first, other) = (divmod(n, 1 << RANK_BITS) for n in (said.last_place, -said.first_place))
            if place is Place.PASS and (first != last or self.zero_grads < said.most_zero_grads):
                return None
            all_are_here = not dropped and said.fewest_zero_grads == NOTHING
            if all_are_here and (first == last or said.earliest_pass == NOTHING):
                break
        # Otherwise a rank that has failed may be past a zero_grad that the others have yet to come to.
        if place is Place.STEP or not (said.awaits_step or place in (Place.REPLAN, Place.PASS)):
            self.zero_grads = self.reconciled = 0
        if first != last:
            raise RuntimeError(
                f"rank {its_rank} waits in {PLACES[last].value}, while rank {other} waits in {PLACES[first].value}; "
                "all ranks must make these calls, and in one order"
            )
        if place is Place.STEP:
            self.micro_batches = said.micro_batches
        self.must_stop |= place is Place.STEP and bool(said.is_signalled)
        return bool(said.flag)
