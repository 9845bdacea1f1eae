"""Where a parameter's values are right now, and whether the caller has edited them.

A sharded parameter is whole only while something needs it: an operation, a view that is still alive, or an edit that
is not stored yet. Edits show in PyTorch's version counters, so finding them takes no pass over memory.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from . import storages
from .lazy import Lazy, stand_in
from .parameters import LABELS, classes_for, real_data, set_real_data
from .storages import owners, unobserved

MOST_SPARES = 256  # of one shape and type
OWN_USES = 3  # of a storage: by the parameter, by `values`, and by its own Python object
_ids = itertools.count()
Spare = tuple[Tensor, Any, int]  # values in the pool that have no views, their storage, and its key
_use_count: Any = torch._C._storage_Use_Count


class Memory(enum.Enum):
    NONE = enum.auto()
    POOL = enum.auto()  # the runtime's, until another unit is gathered
    RESIDENT = enum.auto()  # the runtime's, for as long as its plan lasts
    OWN = enum.auto()
    CALLERS = enum.auto()  # a tensor that the caller made, and may still use


NOWHERE, IN_POOL = Memory.NONE, Memory.POOL  # an enum's attributes are slow to read


class Home(Protocol):
    """What keeps a parameter's values while it is at rest."""

    def fetch(self, placement: Placement, exact: bool) -> None:
        """Points the placement at its values."""

    def take_back(self, placement: Placement) -> None:
        """After a use. It may leave the values where they are, and drop them later."""


def placement_of(tensor: object) -> Any:
    placement = getattr(tensor, "_zerocast_placement", None)
    return placement if placement and placement.parameter is tensor else None


class Alias:
    """What the lazy tensors of a parameter share. They keep the old values when it is given new `data`."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.former: Tensor | None = None

    @contextlib.contextmanager
    def lend(self, escapes: bool) -> Iterator[Tensor]:
        if self.former is not None:
            yield self.former
            return
        with self.placement.in_use(escapes=False, exact=True):
            if escapes:
                self.placement.leave_pool()
            yield self.placement.values.detach()  # a view, so that it follows if the values must leave the pool


class Placement:
    descriptions = 0  # of any, so that a plan looks for another shape or type only after there was one
    IN_POOL = IN_POOL  # for saved_weights.py, which this file imports

    def __init__(self, parameter: Any, name: str) -> None:
        self.parameter, self.name = parameter, name
        plain: Any = type(parameter)
        self.plain_class = plain
        self.whole_class, self.resting_class = classes_for(plain)
        self.home: Any = None  # without one, the parameter is as whole as any other
        self.window: Any = None  # of the engine that collects its gradients
        self.last_hook: Any = None
        self.memory, self.is_resident = Memory.NONE, False
        self.values: Any = None  # with a version counter of its own, which the caller's aliases share
        self.storage: Any = None
        self.key = 0  # of the storage
        self.displaced: Tensor | None = None  # resident memory, while `data` is another tensor
        self.uses = self.seen = self.address = 0
        self.edited = self.is_kept = self.is_approximate = self.can_be_saved_by_reference = False
        self.lazy_alias: Any = lambda: None
        # PyTorch refuses swap_tensors on a tensor with a weak reference. A swap would take it from its engine.
        self.swap_guard: Any = weakref.ref(parameter)
        with unobserved():
            self._adopt(real_data(parameter))
        parameter._zerocast_placement, parameter.__class__ = self, self.whole_class

    def label(self) -> None:
        """DeepSpeed's marks of a stage-3 parameter, which libraries look for."""
        marks = vars(self.parameter)
        marks.update(ds_id=marks.get("ds_id", next(_ids)), ds_shape=self.shape, ds_numel=self.shape.numel())

    def version(self) -> int:
        with torch._C.DisableTorchFunction():
            return self.parameter._version

    def _choose_class(self) -> None:
        is_whole = self.uses or self.is_resident or not self.home
        self.parameter.__class__ = self.whole_class if is_whole else self.resting_class

    # The calls from here to `alias` are made within `unobserved`.

    def point_at(self, values: Tensor | None, memory: Memory) -> None:
        if self.storage is not None and owners.get(self.key) is self:
            del owners[self.key]
        self.values, self.memory, self.storage = values, memory, None
        if values is None:
            set_real_data(self.parameter, self.stand_in)
            return
        set_real_data(self.parameter, values)
        self.storage, self.address = values.untyped_storage(), values.data_ptr()
        self.key, self.seen = self.storage._cdata, self.parameter._version + values._version
        self.can_be_saved_by_reference = memory in (Memory.POOL, Memory.OWN)
        if memory is not Memory.CALLERS:
            owners[self.key] = self

    # The next two run for every weight in every pass, so they spell out what `point_at`, `is_needed` and `drop` do.

    def enter_pool(self, spare: Spare, address: int) -> None:
        """For one without values."""
        parameter = self.parameter
        self.values, self.storage, self.key = values, _, key = spare
        set_real_data(parameter, values)
        self.seen = parameter._version + values._version
        self.memory, self.address, self.can_be_saved_by_reference = IN_POOL, address, True
        owners[key] = self

    def drop_from_pool(self, spares: dict[int, Spare]) -> bool:
        """False if its values are elsewhere, or may still be needed. Making a tensor costs more than the rest of a
        fetch, so it is kept for its address."""
        if self.memory is not IN_POOL or self.uses or self.is_kept or self.edited:
            return False
        parameter, values, key = self.parameter, self.values, self.key
        if parameter._version + values._version != self.seen or _use_count(key) > OWN_USES:
            return False
        if values.data_ptr() != self.address:  # as after share_memory_
            return False
        if len(spares) >= MOST_SPARES:
            spares.clear()
        spares[self.address] = values, self.storage, key
        set_real_data(parameter, self.stand_in)
        owners.pop(key, None)
        self.values = self.storage = None
        self.memory, self.is_approximate = NOWHERE, False
        return True

    def describe(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self.stand_in = stand_in(shape, dtype, device)
        Placement.descriptions += 1
        if "ds_id" in vars(self.parameter):
            self.label()
        if self.values is None:
            set_real_data(self.parameter, self.stand_in)

    def _adopt(self, values: Tensor) -> None:
        self.point_at(values, Memory.CALLERS)
        self.describe(values.shape, values.dtype, values.device)

    def _is_same(self, values: Tensor, other: Tensor | None) -> bool:
        return (
            other is not None
            and (values.dtype, values.device) == (other.dtype, other.device)
            and values.is_set_to(other)
        )

    def has_edits(self) -> bool:
        if self.values is None:
            return False
        if self.parameter._version + self.values._version != self.seen:
            self.edited = True
            if not self._is_same(present := real_data(self.parameter), self.values):  # as after set_ or t_
                self._assign(present)
        if self.memory is Memory.RESIDENT and self.values.data_ptr() != self.address:  # as after share_memory_
            self.memory, self.edited = Memory.CALLERS, True
        return self.edited

    def forget_edits(self) -> None:
        self.edited = False
        if self.values is not None:
            self.seen = self.parameter._version + self.values._version

    def has_views(self) -> bool:
        return self.storage is not None and _use_count(self.key) > OWN_USES

    def is_needed(self) -> bool:
        return bool(self.uses or self.is_kept or self.has_edits() or self.has_views())

    def drop(self) -> None:
        self.point_at(None, Memory.NONE)
        self.edited = self.is_approximate = False

    def _own_copy(self) -> None:
        self.has_edits()
        copy = self.values.clone()
        if self.has_views():
            storages.move(self.storage, copy, self.name)
            copy = self.values
        self.point_at(copy, Memory.OWN)

    def rescue_displaced(self) -> None:
        """Before resident memory changes or goes. The caller's views of it hold what `data` was before."""
        displaced, self.displaced = self.displaced, None
        if displaced is not None and storages.users(storage := displaced.untyped_storage()) > 1:
            storages.move(storage, displaced.clone(), self.name)

    def move_in(self, values: Tensor) -> None:
        """Becomes resident in this memory, which holds its values. Views of its own copy follow."""
        if self.memory is Memory.OWN and self.has_views() and storages.CAN_MOVE:
            storages.move(self.storage, values, self.name)
            values = self.values
        self.point_at(values, Memory.RESIDENT)
        self.edited, self.is_kept, self.is_resident = False, False, True
        self._choose_class()

    def move_out(self, home: Home | None) -> None:
        """Leaves the runtime's memory. Without a home that has them, it keeps its values."""
        self.rescue_displaced()
        if home and not self.is_needed():
            self.drop()
        elif self.memory in (Memory.POOL, Memory.RESIDENT):
            self._own_copy()
        self.home, self.is_resident = home, False
        self._choose_class()

    def release(self) -> None:
        """Makes it an ordinary parameter again."""
        self.move_out(None)
        self._detach_lazy_aliases()
        if owners.get(self.key) is self:
            del owners[self.key]
        self.parameter.__class__, self.swap_guard = self.plain_class, None
        for name in LABELS:
            vars(self.parameter).pop(name, None)

    def leave(self, values: Tensor) -> None:
        """As `release`. If the parameter holds no values, it takes these."""
        if self.values is None:
            self.point_at(values.to(self.stand_in), Memory.OWN)
        self.release()

    def load(self, exact: bool = False, through: Home | None = None) -> Any:
        if exact and self.is_approximate and not self.uses:
            self.drop()
        if self.values is None:
            (through or self.home).fetch(self, exact)
        return self.values

    def begin_use(self, exact: bool = False) -> None:
        self.load(exact)
        self.uses += 1
        self.parameter.__class__ = self.whole_class

    def end_use(self) -> None:
        self.uses -= 1
        if not self.uses and self.home and not self.is_resident:
            self.parameter.__class__ = self.resting_class
            self.home.take_back(self)

    def _detach_lazy_aliases(self) -> None:
        if alias := self.lazy_alias():
            self.load(exact=True)
            self.leave_pool()
            alias.former, self.lazy_alias = self.values.detach(), lambda: None

    def _assign(self, values: Tensor) -> None:
        if self.memory is Memory.RESIDENT:
            self.displaced = self.values
        elif self.memory is Memory.POOL and self.has_views():
            self._own_copy()
        if self._is_same(values, self.displaced):
            self.point_at(self.displaced, Memory.RESIDENT)
            self.describe(values.shape, values.dtype, values.device)
            self.displaced = None
        else:
            self._adopt(values)
        self.edited, self.is_approximate = True, False

    def alias(self) -> Tensor:
        """For `data` and `detach`."""
        if self.uses:
            self.leave_pool()
        if self.memory not in (Memory.NONE, Memory.POOL) and (self.uses or not self.is_approximate):
            return self.values.detach()
        self.lazy_alias = weakref.ref(alias := self.lazy_alias() or Alias(self))
        return Lazy.make(alias, self.stand_in, self.device)

    def assign(self, values: Tensor) -> None:
        """For `data = values`."""
        if values is self.parameter or (
            isinstance(values, Lazy) and values.source is self.lazy_alias() and not values.view_of
        ):
            return
        if placement_of(values):
            values = values.data
        if isinstance(values, Lazy):
            values = values.fetch()
        with unobserved():
            if self._is_same(values, self.values):
                return
            self._detach_lazy_aliases()
            self._assign(real_data(values))
            if self.home and not self.uses and not self.is_resident:
                self.home.take_back(self)

    def leave_pool(self) -> None:
        if self.memory is Memory.POOL:
            with unobserved():
                self._own_copy()

    def keep_for_now(self) -> None:
        """Until the next step, for a user that leaves no trace, such as a raw address."""
        if not self.is_resident:
            self.is_kept = True

    @contextlib.contextmanager
    def in_use(self, escapes: bool, exact: bool = False) -> Iterator[None]:
        with unobserved():
            self.begin_use(exact)
        try:
            if escapes:
                self.keep_for_now()
                self.leave_pool()
            yield
        finally:
            with unobserved():
                if not exact and self.has_views():
                    self.leave_pool()  # a view may be turned into a raw address
                self.end_use()
