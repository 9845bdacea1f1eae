"""The data loader that an engine makes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

ROUTES = ("train", "eval", "predict")


class ReshufflingSampler(DistributedSampler[Any]):
    """Goes on to the next epoch by itself, unless `set_epoch` says which it is."""

    def __iter__(self) -> Iterator[Any]:
        order = super().__iter__()
        self.epoch += 1
        return order

    def share_among(self, replicas: int, index: int) -> None:
        """After a recovery. It holds from the next epoch that is begun."""
        epoch = self.epoch
        super().__init__(self.dataset, replicas, index, self.shuffle, self.seed, self.drop_last)
        self.epoch = epoch


class Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        """DeepSpeed's name for it."""
        return self.sampler
