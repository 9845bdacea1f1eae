"""For ./dev lint: includes follow the folders' order and form no cycle, and the libraries export only zc_ names."""

import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# A folder uses only those on earlier lines.
ORDER = [
    ["base"], ["conf"], ["plan"], ["cpu", "gpu"], ["transport", "storage"], ["actors"], ["engine"], ["trainer"],
    ["cli", "examples"], ["bench"], ["tests", "docs"],
]  # fmt: skip
LEVELS = {folder: level for level, folders in enumerate(ORDER) for folder in folders}
# Callers reach the engine only through zerocast.h.
CALLERS = {"trainer": {"base", "cpu", "gpu", "storage"}, "examples": set()}


def wrong_includes(root):
    for folder, level in LEVELS.items():
        allowed = {folder} | CALLERS.get(folder, {other for other in LEVELS if LEVELS[other] < level})
        for path in sorted((root / folder).rglob("*")):
            if path.suffix in (".c", ".h", ".cu", ".cuh", ".cpp", ".hpp"):
                for used in re.findall(r'^#\s*include "(\w+)/', path.read_text(), re.MULTILINE):
                    if used in LEVELS and used not in allowed:
                        yield f"{path.relative_to(root)}: {folder}/ may not use {used}/"


def cycle_of_files(root):
    """A source and its header count as one. Tests and benchmarks may be as they like."""
    uses = {}
    for folder in (name for name in LEVELS if LEVELS[name] < LEVELS["bench"]):
        for path in (root / folder).rglob("*.[ch]"):
            own = str(path.relative_to(root).with_suffix(""))
            used = re.findall(r'^#\s*include "([\w/]+)\.h"', path.read_text(), re.MULTILINE)
            uses.setdefault(own, set()).update(set(used) - {own})
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield "these include each other: " + " < ".join(error.args[1])


def exports(library):
    flags = ["--defined-only", "--format=posix", "-D" if library.suffix == ".so" else "-g"]
    lines = subprocess.check_output(["nm", *flags, library], text=True).splitlines()
    return {line.split()[0] for line in lines if line and not line.endswith(":")}


if __name__ == "__main__":
    faults = [*wrong_includes(ROOT), *cycle_of_files(ROOT)]
    for library in (ROOT / "build" / "libzerocast.so", ROOT / "build" / "libzerocast.a"):
        faults += [f"{library.name} exports {name}" for name in sorted(exports(library)) if not name.startswith("zc_")]
    sys.exit("\n".join(faults) or 0)
