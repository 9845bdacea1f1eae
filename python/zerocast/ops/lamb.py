from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

__all__ = ["FusedLamb"]


class FusedLamb(torch.optim.Optimizer):
    """Adam's direction, with a step for each tensor that follows the ratio of its norm to the direction's."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad or max_grad_norm:
            raise ValueError("FusedLamb takes neither amsgrad nor max_grad_norm; the config's gradient_clipping clips")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "weight_decay": weight_decay}
        defaults |= {"eps": eps, "eps_inside_sqrt": eps_inside_sqrt, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, parameter: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), eps = self.state[parameter], group["betas"], group["eps"]
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(grad), exp_avg_sq=torch.zeros_like(grad))
        steps = float(state["step"].add_(1))
        mean, squares = state["exp_avg"].lerp_(grad, 1 - beta1), state["exp_avg_sq"].lerp_(grad * grad, 1 - beta2)
        root = (squares + eps).sqrt() if group["eps_inside_sqrt"] else squares.sqrt() + eps
        direction = mean / root + group["weight_decay"] * parameter
        size, length = float(parameter.norm()), float(direction.norm())
        trust = min(group["max_coeff"], max(group["min_coeff"], size / length)) if size and length else 1
        correction = math.sqrt(1 - beta2**steps) / (1 - beta1**steps) if group["bias_correction"] else 1
        parameter.sub_(direction, alpha=group["lr"] * correction * trust)
