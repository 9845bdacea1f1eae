"""Finds a real DeepSpeed. Beside one, nobody could tell which of the two a job was meant to use."""

import sys
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path


def _real_deepspeed() -> str | None:
    for found in metadata.distributions(name="deepspeed"):
        # An interrupted uninstall can leave a folder without metadata.
        if (found.read_text("METADATA") or found.read_text("PKG-INFO")) and "zerocast" not in found.version:
            return f"DeepSpeed {found.version} in {found.locate_file('')}"
    # A checkout on PYTHONPATH has no metadata. A folder of configs that is called deepspeed has no origin.
    for entry in sys.path:
        spec = PathFinder.find_spec("deepspeed", [entry])
        if spec and spec.origin and spec.submodule_search_locations:
            return f"DeepSpeed in {Path(spec.origin).parent.parent}"
    return None


def conflict() -> str | None:
    """What to tell the user, if there is a real one."""
    real = _real_deepspeed()
    return real and (
        f"zerocast-deepspeed cannot stand beside the real {real}. For Zerocast, run `pip uninstall deepspeed` and then "
        "`zerocast-deepspeed link`. For DeepSpeed, run `pip uninstall zerocast-deepspeed`; after that, "
        "`zerocast run --replace-deepspeed` still gives Zerocast to one job."
    )
