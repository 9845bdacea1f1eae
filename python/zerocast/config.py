"""A config in the runtime's hands."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from ._library import Handle, ZerocastError, call
from .errors import DeepSpeedConfigError

RESOLVED_BYTES = 2 << 20  # a file has at most 1 MiB


@contextlib.contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except ZerocastError as failure:
        error = DeepSpeedConfigError(*failure.args)
        error.status = failure.status
        raise error from None


@_as_config_error()
def load(source: Any) -> Handle:
    """From a dict, a file or a preset's name."""
    config = Handle()
    if isinstance(source, dict):
        call.config_parse(json.dumps(source, indent=1, default=str).encode(), config)
    else:
        call.config_load(os.fsencode(source), config)
    return config


def free(config: Handle) -> None:
    call.config_destroy(config)


@contextlib.contextmanager
def loaded(source: Any) -> Iterator[Handle]:
    config = load(source)
    try:
        yield config
    finally:
        free(config)


def override(config: Handle, section: str, value: dict[str, Any]) -> None:
    for text in ("null", json.dumps(value)):
        call.config_set(config, section.encode(), text.encode())


@_as_config_error()
def resolve(config: Handle, ranks: int) -> dict[str, Any]:
    text = bytearray(RESOLVED_BYTES)
    call.config_describe(config, ranks, text, RESOLVED_BYTES)
    return json.loads(text[: text.index(0)])
