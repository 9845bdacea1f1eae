"""DeepSpeed's schedulers as classes, for any optimizer, and what stands for the config's.

The runtime computes the config's schedule itself, in plan/schedule.c. A test holds the two to the same rates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .absent import refuser

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
__all__ = ["VALID_LR_SCHEDULES", "LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
__getattr__ = refuser(__name__)
Rates = float | Sequence[float]  # for all groups, or for each
SECOND_BETA = 0.99  # under OneCycle


def _check_count(name: str, count: float, least: int = 1) -> None:
    if count < least or count != int(count):
        raise ValueError(f"{name} is {count}; it must be a whole number, {least} or more")


class Schedule:
    """`last_batch_iteration` is one less than the number of steps so far."""

    def __init__(self, optimizer: Any, last_batch_iteration: int) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"a scheduler needs an optimizer, not a {type(optimizer).__name__}")
        self.optimizer, self.last_batch_iteration = optimizer, last_batch_iteration

    def _for_each_group(self, name: str, values: Rates) -> list[float]:
        count = len(self.optimizer.param_groups)
        if isinstance(values, Sequence) and len(values) != count:
            raise ValueError(f"{name} has {len(values)} values, but the optimizer has {count} groups")
        return list(values) if isinstance(values, Sequence) else [values] * count

    def _begin(self) -> None:
        """A schedule that starts further on leaves the optimizer's rates until its first step."""
        if self.last_batch_iteration == -1:
            self._apply()

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None, *, batch_iteration: int | None = None) -> None:
        """To the next iteration, or to the given one."""
        given = batch_iteration if last_batch_iteration is None else last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if given is None else given
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self.step(sd["last_batch_iteration"])


class Warmup(Schedule):
    def __init__(self, optimizer: Any, steps: int, shape: str, last_batch_iteration: int) -> None:
        super().__init__(optimizer, last_batch_iteration)
        _check_count("warmup_num_steps", steps, least=0)
        if shape not in ("log", "linear"):
            raise ValueError(f"warmup_type is {shape!r}; it must be 'log' or 'linear'")
        self.warmup_num_steps, self.warmup_type = max(2, steps), shape

    def _warmth(self) -> float:
        """From 0 to 1."""
        at, length = max(0, self.last_batch_iteration), self.warmup_num_steps
        return min(1, math.log(at + 1, length) if self.warmup_type == "log" else at / length)


class WarmupLR(Warmup):
    """Rises, by default to the optimizer's own rates, and stays there."""

    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.min_lrs = self._for_each_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._for_each_group(
            "warmup_max_lr", self.get_last_lr() if warmup_max_lr is None else warmup_max_lr
        )
        self._begin()

    def _height(self) -> float:
        return self._warmth()

    def get_lr(self) -> list[float]:
        return [low + (high - low) * self._height() for low, high in zip(self.min_lrs, self.max_lrs, strict=True)]


class WarmupDecayLR(WarmupLR):
    """Rises, and falls back in a straight line."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _height(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmth()
        left = max(0, self.total_num_steps - self.last_batch_iteration)
        return left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(Warmup):
    """Rises to the optimizer's own rates, and falls along half a cosine."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps, self.org_lrs = total_num_steps, self.get_last_lr()
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        self._begin()

    def get_lr_ratio(self) -> float:
        at, length = self.last_batch_iteration, self.warmup_num_steps
        if at < length:
            return 0.0 if at < 0 else self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._warmth()
        done = min(1, (at - length + 1) / max(1, self.total_num_steps - length))
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * done)) / 2

    def get_lr(self) -> list[float]:
        return [rate * self.get_lr_ratio() for rate in self.org_lrs]


class LRRangeTest(Schedule):
    """Grows without end, to find the rate at which training diverges."""

    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: Rates = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        _check_count("lr_range_test_step_size", lr_range_test_step_size)
        self.min_lr = self._for_each_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size, self.step_rate = lr_range_test_step_size, lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        self._begin()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * (1 + growth) for rate in self.min_lr]


class OneCycle(Schedule):
    """One rise and fall, with the first beta moving the other way, and then a decay."""

    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: Rates,
        cycle_max_lr: Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: Rates = 0.8,
        cycle_max_mom: Rates = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.rise, self.rise_stairs = cycle_first_step_size, cycle_first_stair_count
        self.fall = self.rise if cycle_second_step_size is None else cycle_second_step_size
        self.fall_stairs = self.rise_stairs if cycle_second_stair_count is None else cycle_second_stair_count
        if self.rise <= 0 or self.fall < 0:
            raise ValueError("cycle_first_step_size must be above 0, and cycle_second_step_size 0 or more")
        self.min_lrs = self._for_each_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._for_each_group("cycle_max_lr", cycle_max_lr)
        self.min_moms = self._for_each_group("cycle_min_mom", cycle_min_mom)
        self.max_moms = self._for_each_group("cycle_max_mom", cycle_max_mom)
        self.decay_step_size, self.decay_lr_rate, self.decay_mom_rate = decay_step_size, decay_lr_rate, decay_mom_rate
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.param_groups[0]
        self._begin()

    def _place(self) -> tuple[float, float]:
        """The height within the cycle, from 0 to 1, and the intervals of decay since its end."""
        steps = self.last_batch_iteration + 1
        if (past := steps - self.rise - self.fall) > 0:
            return 0, past / self.decay_step_size if self.decay_step_size else 0
        if past == 0:
            return 0, 0
        up, length, stairs = (
            (steps, self.rise, self.rise_stairs) if steps <= self.rise else (-past, self.fall, self.fall_stairs)
        )
        return math.floor(up * stairs / length) / stairs if stairs else up / length, 0

    def get_lr(self) -> list[float]:
        height, intervals = self._place()
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [(low + (high - low) * height) / (1 + self.decay_lr_rate * intervals) for low, high in pairs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        if not self.cycle_momentum:
            return None
        height, intervals = self._place() if self.last_batch_iteration >= 0 else (1, 0)
        return [
            ((high - (high - low) * height) * (1 + self.decay_mom_rate * intervals), SECOND_BETA)
            for low, high in zip(self.min_moms, self.max_moms, strict=True)
        ]

    def _apply(self) -> None:
        super()._apply()
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas


class ConfiguredScheduler:
    """Stands for the config's scheduler. The runtime advances it, for as long as it is the engine's `lr_scheduler`."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer

    @property
    def last_batch_iteration(self) -> int:
        progress = self.engine._progress
        return (progress.counts if progress else self.engine._state.counts()).updates - 1

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        """All ranks must call it alike."""
        self.engine._check_alive()
        at = self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        self.engine._state.set_counts(updates=at + 1)
        self.engine._read_rates()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self.step(sd["last_batch_iteration"])
