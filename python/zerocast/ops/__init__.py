"""DeepSpeed's optimizer classes. An engine runs them as its own fused kernels; alone, they are plain PyTorch."""

from . import adagrad, adam, lamb

__all__ = ["adagrad", "adam", "lamb"]
