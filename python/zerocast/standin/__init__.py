"""Makes `import deepspeed` give Zerocast, for libraries that import it themselves."""

from __future__ import annotations

import contextlib
import importlib
import sys
from pathlib import Path

# With this on the module path, Python finds a `deepspeed` and its metadata.
FOLDER = Path(__file__).parent / "path"
# They look for DeepSpeed once, as they are imported.
EARLY_BIRDS = ("accelerate", "transformers.integrations.deepspeed")


def replace_deepspeed() -> None:
    """Makes `import deepspeed` give Zerocast in this process. Call it before importing Transformers or Accelerate."""
    if hasattr(sys.modules.get("deepspeed"), "__zerocast__"):
        return
    if "zerocast_deepspeed" in sys.modules and "deepspeed" not in sys.modules:
        # That package is installed, so even the early birds have found the stand-in. It refuses beside the real one.
        with contextlib.suppress(ImportError):
            importlib.import_module("deepspeed")
            return
    if early := next((name for name in ("deepspeed", *EARLY_BIRDS) if name in sys.modules), None):
        raise RuntimeError(
            f"{early} has been imported already; call replace_deepspeed first, or use zerocast run --replace-deepspeed"
        )
    sys.path.insert(0, str(FOLDER))
    importlib.import_module("deepspeed")
