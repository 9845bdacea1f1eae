"""What Transformers and Accelerate assume of DeepSpeed's tensor parallelism, and does not hold here."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from .. import comm, zero
from ..parallel.degrees import ask_mpu


def _let_transformers_convert() -> None:
    """Its stage-3 loader refuses to rename or fuse weights if the config has tensor parallelism. Here a model is split
    only after it has been loaded, so the loader is shown no config while it checks."""
    loader: Any = sys.modules.get("transformers.integrations.deepspeed")
    convert = getattr(loader, "_apply_weight_conversions_to_state_dict", None)
    if not convert or hasattr(convert, "ignores_tensor_parallelism"):
        return

    @functools.wraps(convert)
    def converting(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(loader, "deepspeed_config", lambda: None):
            result = convert(*args, **kwargs)
            # Newer versions give a generator, which checks as it makes its first item.
            return itertools.chain(iter([next(result)]), result) if isinstance(result, Iterator) else result

    converting.ignores_tensor_parallelism = True  # type: ignore[attr-defined]
    loader._apply_weight_conversions_to_state_dict = converting


@functools.wraps(zero.Init)
def Init(*args: Any, **kwargs: Any) -> Any:
    _let_transformers_convert()
    return zero.Init(*args, **kwargs)


def with_true_batch(config: dict[str, Any], mpu: Any) -> dict[str, Any]:
    """They fill in a `train_batch_size` that counts every rank of a tensor group, though those share their samples."""
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    section = config.get("tensor_parallel")
    numbers: list[Any] = [*map(config.get, keys), section.get("autotp_size") if isinstance(section, dict) else None]
    if not all(isinstance(number, int) and number > 0 for number in numbers) or not comm.is_initialized():
        return config
    batch, micro_batch, steps, tensor = numbers
    sequence = max(ask_mpu(mpu, "sequence", "world_size", 1), 1)
    counts_all = tensor > 1 and batch * sequence == micro_batch * steps * comm.get_world_size()
    return {key: value for key, value in config.items() if key != keys[0] or not counts_all}
