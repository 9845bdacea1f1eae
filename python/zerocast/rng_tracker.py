"""Named streams of random numbers beside the device's own, as Megatron-style models use for dropout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .accelerator import find
from .parallel import groups
from .parallel.degrees import ask_mpu

MODEL_PARALLEL = "model-parallel-rng"
MODEL_PARALLEL_OFFSET = 2718  # DeepSpeed's, so that a seed gives the same numbers


class CudaRNGStatesTracker:
    """It tracks the generator of the rank's device, whatever its kind."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_:
            raise ValueError(f"the tracker has a random state named {name!r} already")
        if seed in self.seeds_:
            raise ValueError(f"the tracker has a random state with the seed {seed} already")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(find().device()).manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = MODEL_PARALLEL) -> Iterator[None]:
        """Within it, the device draws from the named stream."""
        if name not in self.states_:
            raise ValueError(
                f"the tracker has no random state named {name!r}; call add or model_parallel_cuda_manual_seed first"
            )
        generator = find().generator()
        outside = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outside)


_tracker = CudaRNGStatesTracker()
_mpu: Any = None


def use_mpu(mpu: Any) -> None:
    global _mpu
    _mpu = mpu


def get_cuda_rng_tracker() -> CudaRNGStatesTracker:
    return _tracker


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seeds the device's generator, and gives the tracker its default stream, which differs within a tensor group."""
    mesh = groups.current()
    tensor_rank = ask_mpu(_mpu, "tensor", "rank", mesh.tensor.index if mesh else 0)
    find().generator().manual_seed(seed)
    _tracker.reset()
    _tracker.add(MODEL_PARALLEL, seed + MODEL_PARALLEL_OFFSET + tensor_rank)


class SameStreams:
    """Made before a forward pass. Each time it is entered, the tracker's streams are again as they were then."""

    def __init__(self) -> None:
        self.first = _tracker.get_states()

    def __enter__(self) -> None:
        self.present = _tracker.get_states()
        _tracker.set_states(self.first)

    def __exit__(self, *_: object) -> None:
        _tracker.set_states(self.present)
