"""The caller's optimizer, as one of the runtime's fused ones or as a function on shards."""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _library as library
from .ops.adagrad import DeepSpeedCPUAdagrad
from .ops.adam import DeepSpeedCPUAdam, FusedAdam
from .world import World

Group = dict[str, Any]
CPU = torch.device("cpu")
# For each of PyTorch's optimizers, the settings that hold for all groups alike.
FUSED: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("eps",),
    torch.optim.AdamW: ("eps",),
    torch.optim.SGD: ("dampening", "nesterov"),
    torch.optim.Adagrad: ("eps", "lr_decay", "initial_accumulator_value"),
}
ALIASES: dict[type, type] = {
    FusedAdam: torch.optim.Adam,
    DeepSpeedCPUAdam: torch.optim.Adam,
    DeepSpeedCPUAdagrad: torch.optim.Adagrad,
}


def decay_groups(model: nn.Module, weight_decay: float, no_decay: Iterable[str] = ()) -> list[Group]:
    """Matrices decay; biases, norms and the parameters whose names contain one of `no_decay` do not."""
    parts = tuple(no_decay)
    groups: list[Group] = [{"params": [], "weight_decay": weight_decay}, {"params": [], "weight_decay": 0.0}]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            spared = len(getattr(parameter, "ds_shape", parameter.shape)) < 2 or any(part in name for part in parts)
            groups[spared]["params"].append(parameter)
    return [group for group in groups if group["params"]]


def fused_section(optimizer: Optimizer) -> dict[str, Any] | None:
    """The config's `optimizer` section that does the same, if there is one."""
    kind, groups = ALIASES.get(type(optimizer), type(optimizer)), optimizer.param_groups
    if kind not in FUSED or any(group.get("amsgrad") or group.get("maximize") for group in groups):
        return None
    first = groups[0]
    if any(group.get(key) != first.get(key) for group in groups for key in (*FUSED[kind], "decoupled_weight_decay")):
        return None
    params = {key: first[key] for key in ("betas", *FUSED[kind]) if key in first} | {"lr": float(first["lr"])}
    if kind is torch.optim.Adam:
        params["adam_w_mode"] = bool(first.get("decoupled_weight_decay"))
    if kind is torch.optim.SGD:
        params["momentum"] = max(group["momentum"] for group in groups)
        if params["momentum"] and not all(group["momentum"] for group in groups):
            return None
    return {"type": kind.__name__, "params": params}


def _twin(optimizer: Optimizer) -> Optimizer:
    twin = object.__new__(type(optimizer))
    twin.__dict__.update(optimizer.__dict__, state=defaultdict(dict))
    return twin


def _step(twin: Optimizer, group: Group, weights: Tensor, grad: Tensor) -> None:
    if isinstance(twin, torch.optim.Adagrad) and not twin.state[weights]:  # it makes its state when constructed
        start = torch.full_like(weights, group["initial_accumulator_value"])
        twin.state[weights] = {"step": torch.tensor(0.0), "sum": start}
    weights.grad = grad
    twin.param_groups = [group | {"params": [weights]}]
    type(twin).step(twin)
    weights.grad = None


def _try_out(optimizer: Optimizer) -> list[str] | None:
    """The names of what it keeps for each element; None unless a matrix, and the same in flat pieces, end up alike."""
    start, *grads = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0), device=CPU)
    twin, names = _twin(optimizer), set()
    for group in optimizer.param_groups:
        whole, pieces = start.clone(), [piece.clone() for piece in start.flatten().split(31)]
        try:
            for grad in grads:
                _step(twin, group | {"lr": 0.1}, whole, grad.clone())
                for piece, piece_grad in zip(pieces, grad.flatten().split(31), strict=True):
                    _step(twin, group | {"lr": 0.1}, piece, piece_grad.clone())
        except Exception:
            return None
        if not torch.allclose(whole.flatten(), torch.cat(pieces), atol=1e-6):
            return None
        names |= {name for name, value in twin.state[whole].items() if getattr(value, "shape", ()) == whole.shape}
    return sorted(names)


class OnShards:
    """Runs an element-wise optimizer on the pieces of the master weights that the runtime hands it. What it keeps for
    each element lives in the runtime, and the rest, such as a count of steps, here."""

    def __init__(self, optimizer: Optimizer, world: World) -> None:
        kind, names = type(optimizer).__name__, _try_out(optimizer)
        if names is None:
            raise ValueError(f"{kind} cannot be sharded: it does not treat each element on its own")
        if len(names) > library.MAX_STATES:
            raise ValueError(f"{kind} keeps {len(names)} values for each weight; the limit is {library.MAX_STATES}")
        self.optimizer, self.twin, self.world, self.state_names = optimizer, _twin(optimizer), world, names
        self.pieces: dict[tuple[int, int], dict[str, Any]] = {}
        self.loaded: dict[int, dict[str, Any]] = {}
        self.lock = threading.Lock()
        self.callback = library.Optimizer(self._update)

    def tensor_states(self) -> dict[int, dict[str, Any]]:
        """All pieces of a tensor are alike in this. A None stands for what the runtime holds."""
        return self.loaded | {tensor: state for (tensor, _), state in self.pieces.items()}

    def restore(self, states: dict[int, dict[str, Any]]) -> None:
        self.pieces, self.loaded = {}, states

    def _step_piece(self, run: Any) -> None:
        def array_at(address: int) -> Tensor:
            return library.borrow(address, run.count, torch.float32, CPU)

        key, weights = (run.tensor, run.first), array_at(run.weights)
        arrays = {name: array_at(address) for name, address in zip(self.state_names, run.state, strict=False)}
        before = self.pieces[key] if key in self.pieces else copy.deepcopy(self.loaded.get(run.tensor, {}))
        self.twin.state[weights] = {name: arrays.get(name, value) for name, value in before.items()}
        _step(self.twin, self.optimizer.param_groups[run.group - 1] | {"lr": run.lr}, weights, array_at(run.grads))
        after = self.pieces[key] = self.twin.state.pop(weights)
        for name in arrays.keys() & after.keys():
            arrays[name].copy_(after[name])
            after[name] = None

    def _update(self, _: None, pointer: Any) -> None:
        try:
            with self.lock:
                self._step_piece(pointer.contents)
        except BaseException as error:
            library.held_exceptions.append(error)
            self.world.abort(error)


class ConfiguredOptimizer(Optimizer):
    """Stands for the config's optimizer, so that scripts and schedulers can read and set its groups."""

    def step(self, closure: Any = None) -> Any:
        raise RuntimeError("call the engine's step, which updates the weights")


class ConfiguredScheduler:
    """Stands for the config's scheduler, which the runtime advances."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr
