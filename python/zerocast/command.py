"""The `zerocast` command, which the wheel keeps inside the package."""

import os
import sys
from pathlib import Path

_installed = Path(__file__).parent / "bin" / "zerocast"
PROGRAM = _installed if _installed.exists() else Path(__file__).parents[2] / "build" / "zerocast"


def main() -> None:
    os.execv(PROGRAM, sys.argv)
