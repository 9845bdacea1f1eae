"""DeepSpeed's optimizer classes. An engine runs them as its own fused kernels; alone, they are PyTorch's."""

from . import adagrad, adam

__all__ = ["adagrad", "adam"]
