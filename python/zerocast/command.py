"""The `zerocast` command, which the wheel keeps inside the package."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).parent / "bin" / "zerocast", sys.argv)
