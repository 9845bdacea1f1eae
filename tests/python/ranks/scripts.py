"""Runs scripts one after another in one job, since starting takes longer than any. Rank 0 prints those that pass."""

import runpy
import sys
from pathlib import Path

import imports
import zerocast

imports.freeze()
scripts, sys.argv[1:] = sys.argv[1:], []
for script in scripts:
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    zerocast.barrier()
    if zerocast.get_rank() == 0:
        print(Path(script).stem, flush=True)
