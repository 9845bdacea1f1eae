"""Two ranks map one file. After their last step, rank 1 lets go of it while rank 0 stays."""

import mmap
import os
import sys
import time
from pathlib import Path

shared, log, is_first = Path(sys.argv[1]), Path(sys.argv[-1]), os.environ["RANK"] == "0"
steps = int(sys.argv[sys.argv.index("--steps") + 1])


def meet(place):
    Path(f"{log}.{place}.{int(is_first)}").touch()
    while not (other := Path(f"{log}.{place}.{int(not is_first)}")).exists():
        time.sleep(0.01)
    other.unlink()


with shared.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
    # In turns, so that neither has many pages to itself.
    for start in range(0, len(pages), 20 << 20):
        pages[start : start + (20 << 20) : mmap.PAGESIZE]
        meet(start)
    if is_first:
        log.write_text('{"step_ms": 1}\n' * steps)
    meet("logged")
    if not is_first:
        pages.close()
    meet("closed")
    time.sleep(0.5)
