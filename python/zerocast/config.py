"""A config in the runtime's hands."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from ._library import Handle, call

RESOLVED_BYTES = 1 << 16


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


def resolve(config: Handle, ranks: int) -> dict[str, Any]:
    text = bytearray(RESOLVED_BYTES)
    call.config_describe(config, ranks, text, RESOLVED_BYTES)
    return json.loads(text.partition(b"\0")[0])
