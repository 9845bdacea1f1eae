"""A config in the runtime's hands."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from ._library import call, raw

RESOLVED_BYTES = 1 << 16


def load(source: Any) -> c_void_p:
    """From a dict, a file or a preset's name."""
    config = c_void_p()
    if isinstance(source, dict):
        call.config_parse(json.dumps(source, indent=1, default=str).encode(), byref(config))
    else:
        call.config_load(os.fsencode(source), byref(config))
    return config


def free(config: c_void_p) -> None:
    raw.zc_config_destroy(byref(config))


@contextlib.contextmanager
def loaded(source: Any) -> Iterator[c_void_p]:
    config = load(source)
    try:
        yield config
    finally:
        free(config)


def override(config: c_void_p, section: str, value: dict[str, Any]) -> None:
    for text in ("null", json.dumps(value)):
        call.config_set(config, section.encode(), text.encode())


def resolve(config: c_void_p, ranks: int) -> dict[str, Any]:
    text = ctypes.create_string_buffer(RESOLVED_BYTES)
    call.config_describe(config, ranks, text, c_size_t(RESOLVED_BYTES))
    return json.loads(text.value)
