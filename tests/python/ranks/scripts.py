"""Runs scripts one after another in one job, since starting takes longer than any. Rank 0 prints those that pass."""

import runpy
import sys
from pathlib import Path

import zerocast

for script in sys.argv[1:]:
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    zerocast.barrier()
    if zerocast.get_rank() == 0:
        print(Path(script).stem, flush=True)
