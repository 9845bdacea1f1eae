"""Serves the stand-in's modules to the import system, and refuses every other of DeepSpeed's by name."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from importlib import metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._library import version
from ..absent import complaint, refuser
from . import saved_status
from .frameworks import MODULES

# The newest first. Frameworks pin the others.
TESTED = {"transformers": ("5.27", "5.20", "5.19", "5.15", "5.6"), "accelerate": ("1.16", "1.15", "1.11")}
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


class Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] != "deepspeed":
            return None
        if fullname not in MODULES:
            # Without a `name`, this also reaches whoever wrote `from package import name`.
            raise ModuleNotFoundError(complaint(fullname))
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MODULES[module.__name__], __getattr__=refuser(module.__name__))


def _announce() -> None:
    real = [found.version for found in metadata.distributions(name="deepspeed") if "zerocast" not in found.version]
    other = f", and not the installed DeepSpeed {real[0]}" if real else ""
    print(f"zerocast: `import deepspeed` gives Zerocast {version()}{other}", file=sys.stderr, flush=True)
    for library, tested in TESTED.items():
        found = next(iter(metadata.distributions(name=library)), None)
        if found and ".".join(found.version.split(".")[:2]) not in tested:
            warnings.warn(f"Zerocast is tested with {library} {tested[0]}, and this is {found.version}", stacklevel=1)


def install() -> None:
    sys.meta_path.insert(0, Finder())
    saved_status.install()
    del sys.modules["deepspeed"]
    for name in MODULES:
        importlib.import_module(name)
    if next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "0") == "0":
        _announce()
