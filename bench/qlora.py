"""The memory that each of 4 ranks needs to load a model in 4 bits at stage 3."""

from __future__ import annotations

import argparse
import sys
import tempfile

from measure import COMMAND, ROOT, lines_of, verdict
from record import note

LAYERS, RANKS, TARGET = 40, 4, 0.5
TITLE = "Peak memory of a QLoRA load, above an empty process"


def qlora(_: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        script = [sys.executable, ROOT / "bench" / "qlora_rank.py", folder]
        size = note(TITLE, "The quantized model", "MiB", [float(lines_of(*script, f"--write={LAYERS}")[-1][1])])
        lines = lines_of(COMMAND, "run", f"--ranks={RANKS}", "--replace-deepspeed", "--", *script)
    note(TITLE, "Each rank", "MiB", peaks := [float(peak) for (peak,) in lines])
    share = max(peaks) / size
    return [f"QLoRA on {RANKS} ranks: a peak of {share:.2f} of the model; {verdict(share < TARGET, str(TARGET))}"]
