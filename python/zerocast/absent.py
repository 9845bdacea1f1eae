"""The error for a name of DeepSpeed's that is not here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn


def complaint(name: str) -> str:
    return f"Zerocast does not provide {name}; see the migration page, docs/migration.md"


def refuser(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(complaint(f"{module}.{name}"))

    return refuse
