"""DeepSpeed's types of exception, for scripts that catch them."""

from __future__ import annotations

from ._library import ZerocastError

ZeRORuntimeException = ZerocastError


class DeepSpeedConfigError(ZerocastError):
    """A `ZerocastError` for a config that cannot be read, or that is refused."""


class PipelineError(RuntimeError):
    """A call that a pipeline's engine does not take."""
