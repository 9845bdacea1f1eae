"""The caller's optimizer, as one of the runtime's fused ones, and what stands for the config's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._library import call
from .ops.adagrad import DeepSpeedCPUAdagrad
from .ops.adam import DeepSpeedCPUAdam, FusedAdam
from .ops.lamb import FusedLamb
from .parameters import real_grad
from .placement import placement_of
from .skeletons import package_of

Group = dict[str, Any]
READ_AT_EVERY_STEP = ("lr", "weight_decay", "betas", "momentum")
MUON: Any = getattr(torch.optim, "Muon", type("NoMuon", (), {}))  # PyTorch has it from 2.9 on
# For each of PyTorch's optimizers, the settings that hold for all groups alike.
FUSED: dict[type, tuple[str, ...]] = {
    torch.optim.Adam: ("eps",),
    torch.optim.AdamW: ("eps",),
    torch.optim.SGD: ("dampening", "nesterov"),
    torch.optim.Adagrad: ("eps", "lr_decay", "initial_accumulator_value"),
    MUON: ("nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"),
    FusedLamb: ("eps", "eps_inside_sqrt", "bias_correction", "max_coeff", "min_coeff"),
}
ALIASES: dict[type, type] = {
    FusedAdam: torch.optim.Adam,
    DeepSpeedCPUAdam: torch.optim.Adam,
    DeepSpeedCPUAdagrad: torch.optim.Adagrad,
}
# By package and class. What is not listed steps whole tensors, unless it says `is_element_wise = True`.
ELEMENT_WISE = {
    "torch": "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD",
    "optimi": "Adam AdamW Lion RAdam SGD",
    "zerocast": "DeepSpeedCPUAdagrad DeepSpeedCPUAdam FusedAdam",
}
NOT_FOR_MUON = ("embed", "lm_head")  # in a parameter's name, as DeepSpeed has it


def kind_of(optimizer: Optimizer) -> bytes:
    """Its name in checkpoints. A class keeps it when it moves within its package."""
    return f"{package_of(type(optimizer))}.{type(optimizer).__name__}".encode()[-127:]


def is_element_wise(optimizer: Optimizer) -> bool:
    is_listed = type(optimizer).__name__ in ELEMENT_WISE.get(package_of(type(optimizer)), "").split()
    return getattr(optimizer, "is_element_wise", is_listed)


def sees_slices(optimizer: Any) -> bool:
    """On a mesh, whether its state has the shapes of this rank's slices, and not those of the global tensors."""
    return optimizer is not None and (is_element_wise(optimizer) or fused_section(optimizer) is not None)


def update_rule(optimizer: Any, group: int) -> int:
    """For a tensor of this group, which counts from 1."""
    if isinstance(optimizer, ConfiguredOptimizer) and optimizer.muon and group:
        return call.UPDATE_MUON if optimizer.param_groups[group - 1]["use_muon"] else call.UPDATE_ADAMW
    is_muon = type(optimizer) is MUON and group and fused_section(optimizer)
    return call.UPDATE_MUON if is_muon else call.UPDATE_DEFAULT


def decay_groups(model: nn.Module, weight_decay: float, no_decay: Iterable[str] = ()) -> list[Group]:
    """Returns the usual parameter groups for an optimizer: matrices with `weight_decay`, and the rest without.

    The rest are biases, norms, and any parameter whose name contains one of the strings in `no_decay`. Frozen
    parameters are left out.
    """
    parts = tuple(no_decay)
    groups: list[Group] = [{"params": [], "weight_decay": weight_decay}, {"params": [], "weight_decay": 0.0}]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            spared = parameter.dim() < 2 or any(part in name for part in parts)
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
    if kind is MUON:
        params["ns_eps"], params["adjust_lr_fn"] = params.pop("eps"), params["adjust_lr_fn"] or "original"
        params["ns_method"] = "standard"
    if kind is torch.optim.SGD:
        params["momentum"] = max(group["momentum"] for group in groups)
        if params["momentum"] and not all(group["momentum"] for group in groups):
            return None
    return {"type": kind.__name__.removeprefix("Fused"), "params": params}


def fixed_settings(optimizer: Optimizer) -> object:
    """What a plan is made for. The rest of a group is read at every step."""
    if isinstance(optimizer, ConfiguredOptimizer):
        optimizer.check_groups()
        return None
    if not (section := fused_section(optimizer)):
        return None
    params = section["params"]
    return {
        key: bool(value) if key == "momentum" else value for key, value in params.items() if key not in ("lr", "betas")
    }


def fused_state(section: dict[str, Any] | None, is_muon: bool) -> tuple[list[str], bool, float]:
    """From a resolved config: PyTorch's names for what is kept for each element, whether it keeps a count of steps too,
    and what the runtime leaves out of each value."""
    kind, params = (section["type"].lower(), section["params"]) if section else ("sgd", {})
    if is_muon:
        return ["momentum_buffer"], False, 0
    if kind == "sgd":
        return ["momentum_buffer"] * bool(params.get("momentum")), False, 0
    if kind == "adagrad":
        return ["sum"], True, params.get("initial_accumulator_value", 0)
    return ["exp_avg", *["exp_avg_sq"] * (kind != "lion")], True, 0


def _refuse_second_optimizer(optimizer: Optimizer, *_: Any) -> None:
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        window = getattr(placement := placement_of(parameter), "window", None)
        if window and window.state.planner.optimizer is optimizer:
            return
        if window and parameter.requires_grad and real_grad(parameter) is None:
            raise RuntimeError(
                f"the gradient of {placement.name} goes to its engine, and this {type(optimizer).__name__} is not the "
                "one that initialize got; use add_param_group on that one, or destroy the engine and initialize again"
            )


register_optimizer_step_pre_hook(_refuse_second_optimizer)


class ConfiguredOptimizer(Optimizer):
    """Stands for the config's optimizer, so that scripts and schedulers can read and set its groups."""

    def __init__(self, groups: list[Group], section: dict[str, Any]) -> None:
        self.muon = section["params"] if section["type"].lower() == "muon" else {}
        own = ("lr", "betas", "momentum") if self.muon else ()  # each half of a group gets its own
        if self.muon and any("use_muon" in group for group in groups):
            raise ValueError("the config's Muon sorts the groups itself; set use_muon on a parameter, not on a group")
        super().__init__(groups, {key: value for key, value in section["params"].items() if key not in own})
        self.check_groups()

    def _halves(self, group: Group) -> list[Group]:
        if "use_muon" in group:
            return [group]
        settings = self.muon
        muon = {"lr": settings["muon_lr"], "momentum": settings["momentum"]} | group | {"use_muon": True}
        adam = {"lr": settings["adam_lr"], "betas": settings["betas"]} | group | {"use_muon": False, "params": []}
        muon.pop("betas", None)
        adam.pop("momentum", None)
        return [muon, adam]

    def sort_for(self, module: nn.Module) -> None:
        """Under Muon, each group becomes two, as in DeepSpeed: one for its matrices, and the next for AdamW."""
        if not self.muon:
            return
        names = {id(parameter): name.lower() for name, parameter in module.named_parameters()}

        def takes_muon(parameter: Tensor) -> bool:
            is_matrix = parameter.dim() >= 2 and not any(part in names.get(id(parameter), "") for part in NOT_FOR_MUON)
            return bool(getattr(parameter, "use_muon", is_matrix))

        groups = self.param_groups
        groups[:] = [half for group in groups for half in self._halves(group)]
        for pair in zip(groups[::2], groups[1::2], strict=True):
            members = [*pair[0]["params"], *pair[1]["params"]]
            for half in pair:
                half["params"] = [its for its in members if takes_muon(its) == half["use_muon"]]

    def check_groups(self) -> None:
        fixed = {key: value for key, value in self.defaults.items() if key not in READ_AT_EVERY_STEP}
        if own := {
            key for group in self.param_groups for key, value in fixed.items() if group.get(key, value) != value
        }:
            raise ValueError(f"a group cannot have its own {', '.join(sorted(own))}; pass a PyTorch optimizer instead")

    def step(self, closure: Any = None) -> Any:
        """An engine replaces this for as long as it lives."""
        raise RuntimeError("this optimizer's engine has been destroyed")
