"""The C library's allocator, which holds PyTorch's host memory."""

import ctypes
import os


def return_freed_memory() -> None:
    """The C library keeps what PyTorch frees, and a model's worth of it would count against the peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """Each step frees its activations and gradients. Faulting them back in can cost a fifth of the next."""
    trim_threshold, mmap_threshold = -1, -3
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (option := getattr(ctypes.CDLL(None), "mallopt", None)):
        option(trim_threshold, (1 << 31) - 1)
        option(mmap_threshold, 32 << 20)
