"""Makes `import deepspeed` give Zerocast in every process of this environment.

Each Python runs this as it starts, through zerocast_deepspeed.pth, so it imports next to nothing. That file also puts
`path`, which has the stand-in's metadata, behind site-packages. There it cannot hide a real DeepSpeed from pip.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = os.path.join(os.path.dirname(__file__), "path")
# The ending of the module that `zerocast run --replace-deepspeed` and `replace_deepspeed()` put first.
ON_REQUEST = os.path.join("zerocast", "standin", "path", "deepspeed.py")


class Finder:
    """Comes before a real DeepSpeed, so that our module can refuse it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None, /) -> ModuleSpec | None:
        if name != "deepspeed":
            return None
        first = PathFinder.find_spec(name)
        return first if first and (first.origin or "").endswith(ON_REQUEST) else PathFinder.find_spec(name, [FOLDER])


def activate() -> None:
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)
