"""Shows what a launcher has given a rank, without PyTorch: launcher_probe.py [wait [stubborn]] [ARG]..."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

rank = os.environ["RANK"]
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
elif "wait" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: (time.sleep(int(rank) / 2), Path(f"saved-{rank}").touch(), os._exit(75)))
    signal.signal(signal.SIGUSR1, lambda *_: Path(f"poked-{rank}").touch())
pids = [os.getpid()]
if "wait" in sys.argv:
    pids.append(subprocess.Popen(["sleep", "60"]).pid)  # as a loader's worker would be
seen = {"args": sys.argv[1:], "variables": dict(os.environ), "pids": pids, "cores": sorted(os.sched_getaffinity(0))}
Path(f"draft-{rank}").write_text(json.dumps(seen))
os.rename(f"draft-{rank}", f"seen-{rank}.json")
os.write(1, f"rank {rank} is here\n".encode())
if "wait" in sys.argv:
    for _ in range(1200):
        if Path(f"fail-{rank}").exists():
            sys.exit("no data")
        time.sleep(0.05)
