"""The classes that a parameter takes while Zerocast looks after it.

One is for when its values are whole. It costs operations nothing, and only sees to `data`, `grad` and copies. The
other is for when it is at rest, with its values sharded, and fetches them for every operation.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.compiler import is_dynamo_compiling as is_traced

from .lazy import Lazy, call_on_whole
from .storages import uncompiled

LABELS = ("_zerocast_placement", "ds_id", "ds_shape", "ds_numel")


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def _assign(parameter: Any, values: Tensor) -> None:
    parameter._zerocast_placement.assign(values)


_assign_outside_graph = uncompiled(_assign)


def _shard_count(home: Any) -> int:
    if state := getattr(home, "state", None):
        group = state.planner.resolved["zero_optimization"]["mics_shard_size"]
        holders = state.mesh.ranks_per_stage // (home.split.axis.size if home.split else 1)
        return min(group, holders) if group > 0 else holders
    return home.place()[1] if hasattr(home, "world") else 1


class Whole:
    __slots__ = ()
    is_at_rest = False
    plain_class: Any
    _zerocast_placement: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(parameter)(values)` makes an ordinary parameter."""
        return cls.plain_class(*args, **kwargs)

    @property
    def data(self: Any) -> Any:
        if is_traced() and not self.is_at_rest:
            return Tensor.detach(self)  # as torch.compile treats any parameter's
        return self._zerocast_placement.alias()

    @data.setter
    def data(self, values: Tensor) -> None:
        (_assign_outside_graph if is_traced() else _assign)(self, values)

    def detach(self: Any) -> Any:
        if (is_traced() and not self.is_at_rest) or self._zerocast_placement.is_resident:
            return Tensor.detach(self)
        return self._zerocast_placement.alias()

    @property
    def grad(self) -> Any:
        if (real := real_grad(self)) is not None or not (window := self._zerocast_placement.window):
            return real
        if CompileContext.try_get():  # torch.compile looks at the gradient of each input, and would gather it
            return None
        return window.gradient_of(self._zerocast_placement)

    @grad.setter
    def grad(self, values: Tensor | None) -> None:
        window = self._zerocast_placement.window
        if not window or not window.takes(self._zerocast_placement, values):
            set_real_grad(self, values.clone() if isinstance(values, Lazy) else values)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    # DeepSpeed's attributes of a stage-3 parameter. Those that never change are in LABELS.

    def _labelled(self, attribute: str) -> Any:
        if "ds_id" not in vars(self):
            raise AttributeError(f"only a parameter of stage 3 has {attribute}")
        return self._zerocast_placement

    @property
    def ds_status(self) -> ZeroParamStatus:
        self._labelled("ds_status")
        return ZeroParamStatus.NOT_AVAILABLE if self.is_at_rest else ZeroParamStatus.AVAILABLE

    @property
    def ds_persist(self) -> bool:
        return self._labelled("ds_persist").is_resident

    @property
    def ds_active_sub_modules(self) -> set[int]:
        """The `id` of each module whose forward has it whole right now. Changing the set changes nothing."""
        from .gathering import modules_using  # which imports this file

        return modules_using(self._labelled("ds_active_sub_modules"))

    @property
    def partition_numel(self) -> Callable[[], int]:
        """A rank's share of the elements. It is an average, since ranks cut a unit, and not each tensor."""
        placement = self._labelled("partition_numel")
        return lambda: -(-placement.shape.numel() // _shard_count(placement.home))

    @property
    def ds_tensor(self) -> NoReturn:
        raise AttributeError(
            "a parameter has no ds_tensor, since Zerocast shards whole units; use the parameter itself, which gathers "
            "when it is read, or partition_numel() for a rank's share of it"
        )

    def register_post_accumulate_grad_hook(self: Any, hook: Any) -> Any:
        """The engine's own hook takes the gradient away, so it stays the last."""
        handle = Tensor.register_post_accumulate_grad_hook(self, hook)
        if last := self._zerocast_placement.last_hook:
            hooks = self._post_accumulate_grad_hooks
            hooks[last.id] = hooks.pop(last.id)
        return handle

    def _plain(self: Any) -> Any:
        values = self.data
        plain = Tensor._make_subclass(
            self.plain_class, values.fetch() if isinstance(values, Lazy) else values, self.requires_grad
        )
        vars(plain).update({name: value for name, value in vars(self).items() if name not in LABELS})
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._plain().__deepcopy__({})


class AtRest(Whole):
    __slots__ = ()
    is_at_rest = True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_on_whole(func, args, kwargs or {})


@functools.cache
def classes_for(plain: type[Tensor]) -> tuple[type, type]:
    """Whole and at rest. They keep the name, by which libraries tell their own parameters."""
    fields: dict[str, Any] = {"plain_class": plain, "__slots__": ()}
    quiet = {"__torch_function__": torch._C._disabled_torch_function_impl} if plain is Tensor else {}
    return type(plain.__name__, (Whole, plain), fields | quiet), type(plain.__name__, (AtRest, plain), fields)


_data: Any = Tensor.data
_grad: Any = Tensor.grad
real_data, set_real_data = _data.__get__, _data.__set__
_get_grad, _set_grad = _grad.__get__, _grad.__set__


def real_grad(parameter: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return _get_grad(parameter)


def take_real_grad(parameter: Any) -> Any:
    with torch._C.DisableTorchFunction():
        grad = _get_grad(parameter)
        _set_grad(parameter, None)
    return grad


def set_real_grad(parameter: Any, values: Tensor | None) -> None:
    with torch._C.DisableTorchFunction():
        _set_grad(parameter, values)
