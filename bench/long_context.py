"""The memory that a rank needs for a long context, with and without sequence ranks and tiles."""

from __future__ import annotations

import argparse
import subprocess
import sys

from measure import COMMAND, ROOT, environment, verdict
from record import note

RANKS, CONTEXT, FACTOR, TILE = 4, 2048, 3.5, 256


def peak_mib(name: str, context: int, sequence: int, tile: int) -> float:
    """The largest resident set of any rank. Freed tensors go back to the system, as a GPU's allocator reuses them."""
    script = [sys.executable, str(ROOT / "bench" / "long_context_rank.py"), str(context), str(sequence), str(tile)]
    variables = environment() | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    printed = subprocess.check_output([COMMAND, "run", f"--ranks={RANKS}", "--", *script], env=variables, text=True)
    return note("Peak memory of a long context", f"{name}, {context} tokens", "MiB", [float(printed.splitlines()[-1])])


def memory(_: argparse.Namespace) -> list[str]:
    peak_mib("next to no context", 16, 1, 0)
    plain = peak_mib("ZeRO-3 alone", CONTEXT, 1, 0)
    tiled = peak_mib("tiles", CONTEXT, 1, TILE)
    split = peak_mib(f"tiles, {RANKS} sequence ranks", int(FACTOR * CONTEXT), RANKS, TILE)
    return [
        verdict(split <= plain, f"{FACTOR} times the context in the memory of ZeRO-3 alone"),
        verdict(split <= tiled, f"{FACTOR} times the context in the memory of ZeRO-3 with tiles"),
    ]
