"""DeepSpeed's flops profiler; see docs/deepspeed-api.md."""

from . import flops_profiler

__all__ = ["flops_profiler"]
