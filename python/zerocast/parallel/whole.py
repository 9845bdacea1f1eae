"""The global tensors of split parameters: in a module's state dict, and within `GatherReplacedLayerParams`."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..lazy import Fetched, Lazy, stand_in
from ..placement import Memory, placement_of
from ..splits import Split, is_partial, mark_partial, mark_split, split_of
from ..state import GLOBAL_WEIGHTS, Slot
from ..storages import unobserved

# A module's own parameters that are split or partial: how, and the shape of this rank's part. PyTorch drops a
# parameter's attributes when it copies or replaces it, and keeps a module's.
RECORD = "_zerocast_slices"
KEYS = "_zerocast_keys"  # of a module's class: parameters that its state dict has under another name
HOST = torch.device("cpu")


class GlobalValues(Fetched):
    """In host memory, since a state dict of them may be larger than a device's."""

    def __init__(self, parameter: Tensor, split: Split) -> None:
        self.parameter, self.split = parameter, split
        self.handed_out: Tensor | None = None  # a saver compares addresses to find ties, so this stays where it is

    def read(self) -> Tensor:
        if self.handed_out is not None:
            return self.handed_out
        placement = placement_of(self.parameter)
        if placement and isinstance(placement.home, Slot):
            return placement.home.request(GLOBAL_WEIGHTS).to(HOST)
        with placement.in_use(escapes=False, exact=True) if placement else contextlib.nullcontext():
            return self.split.gather(self.parameter.data).to(HOST)

    def write(self, whole: Tensor) -> None:
        placement = placement_of(self.parameter)
        with placement.in_use(escapes=False, exact=True) if placement else contextlib.nullcontext():
            self.parameter.data.copy_(self.split.cut(whole))

    @contextlib.contextmanager
    def lend(self, escapes: bool) -> Iterator[Tensor]:
        with super().lend(escapes) as whole:
            self.handed_out = whole if escapes else self.handed_out
            yield whole


# By state dict and parameter, so that tied names share their values.
_sources: weakref.WeakValueDictionary[tuple[int, int], GlobalValues] = weakref.WeakValueDictionary()


def _restore_marks(module: nn.Module) -> list[str]:
    """Returns the names that no longer have the shape of a slice."""
    misfits = []
    for name, (split, shape) in vars(module).get(RECORD, {}).items():
        if (parameter := module._parameters.get(name)) is None:
            continue
        if not split:
            mark_partial(parameter)
        elif parameter.shape == shape:
            mark_split(parameter, split)
        else:
            misfits.append(name)
    return misfits


def _slices_in(module: nn.Module) -> Iterator[tuple[str, Any, Split]]:
    misfits = _restore_marks(module)
    for name, parameter in module._parameters.items():
        if parameter is not None and name not in misfits and (split := split_of(parameter)):
            yield name, parameter, split


def _show_global(module: nn.Module, entries: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter, split in _slices_in(module):
        key = prefix + getattr(type(module), KEYS, {}).get(name, name)
        if entries.get(key, parameter) is not parameter:  # `keep_vars` gives the parameter itself
            source = _sources.setdefault((id(entries), id(parameter)), GlobalValues(parameter, split))
            like = stand_in(split.global_shape(parameter.shape), parameter.dtype, torch.device("meta"))
            entries[key] = Lazy.make(source, like, HOST)


def _cut_global(module: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter, split in _slices_in(module):
        value = entries.get(prefix + name)
        if isinstance(value, Tensor) and value.shape == split.global_shape(parameter.shape):
            entries[prefix + name] = split.cut(value.clone() if isinstance(value, Lazy) else value.detach())


def restore_marks(root: nn.Module) -> None:
    """For a copy of a split model, or one whose parameters were replaced."""
    for path, module in root.named_modules():
        for name in _restore_marks(module):
            split, shape = vars(module)[RECORD][name]
            raise ValueError(
                f"{path}.{name} was split over {split.axis.size} {split.axis.name} ranks into slices of {list(shape)}, "
                f"and now has the shape {list(module.get_parameter(name).shape)}; resize a model before initialize"
            )


def record_marks(root: nn.Module, shows_global: bool) -> None:
    """A model that splits itself expects its own slices in its state dict, and can still load global tensors."""
    for module in root.modules():
        own = {name: its for name, its in module._parameters.items() if its is not None}
        record = {name: (split_of(its), its.shape) for name, its in own.items() if split_of(its) or is_partial(its)}
        if record and RECORD not in vars(module):
            module.register_load_state_dict_pre_hook(_cut_global)
            if shows_global:
                module._register_state_dict_hook(_show_global)
        vars(module).update({RECORD: record} if record else {})


def _check_all_or_none(is_edited: bool, split: Split, name: str) -> None:
    axis = split.axis
    flags = axis.all_gather(torch.tensor(int(is_edited), device=axis.world.device)).tolist()
    if len(set(flags)) > 1:
        raise RuntimeError(
            f"rank {axis.ranks[flags.index(1)]} has edited {name} within GatherReplacedLayerParams, and rank "
            f"{axis.ranks[flags.index(0)]} has not; make the same edit on every rank"
        )


@contextlib.contextmanager
def _global_in_engine(placement: Any, split: Split) -> Iterator[None]:
    """Assigning `data` would count as an edit, which the next step would have to compare and store."""
    with placement.in_use(escapes=False, exact=True):
        with unobserved():
            placement.leave_pool()
            was_edited, mine, memory = placement.has_edits(), placement.values, placement.memory
            placement.point_at(whole := split.gather(mine).to(mine.device), Memory.CALLERS)
            placement.describe(whole.shape, whole.dtype, whole.device)
            placement.edited = False
        try:
            yield
        finally:
            with unobserved():
                is_edited, whole = placement.has_edits(), placement.values
                placement.point_at(mine, memory)
                placement.describe(mine.shape, mine.dtype, mine.device)
                placement.edited = was_edited
        _check_all_or_none(is_edited, split, placement.name)
        if is_edited:
            with unobserved():
                mine.copy_(split.cut(whole))


@contextlib.contextmanager
def _global_outside_engine(parameter: Tensor, split: Split) -> Iterator[None]:
    mine = parameter.data
    parameter.data = split.gather(mine).to(mine.device)
    try:
        yield
    finally:
        mine.copy_(split.cut(parameter.data))
        parameter.data = mine


@contextlib.contextmanager
def GatherReplacedLayerParams(
    params: Tensor | Iterable[Tensor], module: nn.Module | None = None, enabled: bool = True
) -> Iterator[None]:
    """Collective. A context in which the split parameters among `params` are their global tensors.

    Edits last, and all ranks must make the same ones.
    """
    with contextlib.ExitStack() as stack:
        for parameter in ([params] if isinstance(params, Tensor) else params) if enabled else ():
            if split := vars(parameter).pop("_zerocast_split", None):
                stack.callback(mark_split, parameter, split)
                placement = placement_of(parameter)
                stack.enter_context(
                    _global_in_engine(placement, split) if placement else _global_outside_engine(parameter, split)
                )
        yield
