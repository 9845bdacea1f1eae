"""What a split model needs around its forward pass: the same random numbers on all ranks of a tensor group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..mesh import Axis
from ..storages import uncompiled


class Passes:
    """All ranks compute what lies between the split blocks, so its dropout must agree, and so must a sampled token.

    Sharing the generators' state makes the host wait. So training does it only for a model that draws numbers.
    """

    def __init__(self, axis: Axis, models: list[nn.Module]) -> None:
        """A pipeline has a model for each layer."""
        self.axis, self.depth = axis, 0
        self.draws_none: dict[nn.Module, bool] = {}  # in their last pass
        self.before: list[Tensor] = []
        self.is_shared = False
        # PEFT and `generate` call the models within, and not the outermost.
        for module in dict.fromkeys(its for model in models for its in model.modules()):
            if module in models or hasattr(type(module), "_tp_plan"):
                module.register_forward_pre_hook(self._begin, prepend=True)
                module.register_forward_hook(self._end, always_call=True)

    def _states_of_group(self, states: list[Tensor]) -> Tensor:
        return self.axis.all_gather(torch.cat(states).to(self.axis.world.device)).cpu()

    @uncompiled
    def _begin(self, module: nn.Module, _args: Any) -> None:
        self.depth += 1
        if self.depth > 1:
            return
        accelerator = self.axis.world.accelerator
        self.before = [] if accelerator.is_capturing() else accelerator.random_state()
        self.is_shared = not self.draws_none.get(module) or not torch.is_grad_enabled()
        if self.before and self.is_shared:
            first = self._states_of_group(self.before)[0]
            self.before = [state.clone() for state in first.split([len(state) for state in self.before])]
            accelerator.set_random_state(self.before)

    @uncompiled
    def _end(self, module: nn.Module, _args: Any, output: Any) -> None:
        self.depth = max(self.depth - 1, 0)
        if self.depth or not self.before or output is None:
            return
        draws = not all(map(torch.equal, self.before, self.axis.world.accelerator.random_state()))
        if draws and not self.is_shared and ((states := self._states_of_group(self.before)) != states[0]).any():
            raise RuntimeError(
                f"the model has begun to draw random numbers, and the ranks {self.axis.ranks} of a tensor group drew "
                "different ones; give them the same seed before you turn dropout on"
            )
        if module.training and torch.is_grad_enabled():
            self.draws_none[module] = not draws
