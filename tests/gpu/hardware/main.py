"""Checks and times Zerocast on one GPU. See docs/gpu-test.md."""

import argparse
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from machine import PACK, ROOT, Machine
from runner import Phase, Runner
from schedule import MINUTES, phases

SIMULATED = "This ran on the simulated GPU, with tiny models. Its times and sizes say nothing of hardware."


def chosen(phase, flags):
    scale = flags.minutes / MINUTES
    checks = [check for check in phase.checks if not flags.only or any(text in check.name for text in flags.only)]
    return Phase(
        [replace(check, seconds=check.seconds * scale) for check in checks], phase.ends_at * scale, phase.ranks
    )


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser("./dev gpu-test", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, metavar="FOLDER", default=ROOT / "build" / "gpu-test", help="for results, logs and traces")
    add("--only", action="append", metavar="TEXT", help="runs the checks with this in their names; may be repeated")
    add("--minutes", type=float, default=MINUTES, help=f"the budget, which all deadlines follow ({MINUTES})")
    add("--simulated", action="store_true", help="runs on the simulated GPU, with tiny models")
    flags = parser.parse_args()
    if not flags.minutes > 0:
        parser.error("--minutes must be above 0")
    if not PACK.exists():
        parser.error(f"there is no {PACK}; ./dev gpu-pack makes it")
    out = flags.out.resolve()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {out}: {error.strerror}")

    with tempfile.TemporaryDirectory(prefix="gpu-test-", ignore_cleanup_errors=True) as scratch:
        machine = Machine(Path(scratch), out, flags.simulated)
        plan = [chosen(phase, flags) for phase in phases(machine)]
        if not any(phase.checks for phase in plan):
            parser.error(f"no check has {' or '.join(map(repr, flags.only))} in its name")
        header = {"simulated": flags.simulated, "machine": machine.describe()}
        if flags.simulated:
            print(header.setdefault("note", SIMULATED), flush=True)
        runner = Runner(out, Path(scratch), header, start)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: runner.stop())
        return 0 if runner.run(plan) else 1


if __name__ == "__main__":
    sys.exit(main())
