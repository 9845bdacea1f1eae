"""Whether time grows in step with the work, and whether a long run leaks."""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from measure import COMMAND, PROGRAMS, lines_of, ours, verdict
from record import note
from supervision import ON_DISK, ONE_SAMPLE, running

# Tensors, their elements, and steps. Each smaller case already overflows the caches.
GROWTH = {
    "parameters": ((1000, 20_000, 5), (1000, 200_000, 5)),
    "tensors": ((10_000, 1000, 5), (100_000, 1000, 5)),
    "steps": ((1000, 1000, 200), (1000, 1000, 2000)),
}
MINUTES, SETTLING_MINUTES, FLAT_MIB = 30, 5, 1


def growth(flags: argparse.Namespace) -> list[str]:
    results = []
    for what, cases in GROWTH.items():
        with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
            program = [COMMAND, "run", "--ranks=2", "--", PROGRAMS / "growth"]
            rounds = [[lines_of(*program, *case, cwd=folder)[0] for case in cases] for _ in range(flags.rounds)]
        ratios = {}
        for number, phase in enumerate(("start-up", "training", "a save and a load")):
            few, many = (
                note(f"{phase}, by the number of {what}", name, "s", [float(one[side][number]) for one in rounds])
                for side, name in enumerate(("once", "ten times"))
            )
            ratios[phase] = many / few
        results.append(
            f"ten times the {what}: "
            + "".join(f"{phase} takes {ratio:.1f} times; " for phase, ratio in ratios.items())
            + verdict(max(ratios.values()) <= 10, "10")
        )
    return results


def soak(flags: argparse.Namespace) -> list[str]:
    def sample() -> tuple[float, int]:
        """The least of several readings, since a save in progress holds memory and files."""
        sizes, descriptors = [], []
        for _ in range(60):
            sizes.append(sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in start["pids"]) / 256)
            descriptors.append(sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in start["pids"]))
            time.sleep(1)
        return min(sizes), min(descriptors)

    command = [*ours("tiny", 2, 3, False, ONE_SAMPLE, ON_DISK), "--out=out", "--save-every=50"]
    with running(command, flags) as job:
        start = job.events("start")[0]
        with subprocess.Popen([COMMAND, "top", start["monitor"], "--json"], stdout=subprocess.DEVNULL) as top:
            try:
                sizes, descriptors = zip(*[sample() for _ in range(MINUTES)][SETTLING_MINUTES - 1 :], strict=True)
            finally:
                top.kill()
        steps = len(job.events("step"))
    is_flat = max(sizes) - sizes[0] <= FLAT_MIB and len(set(descriptors)) == 1
    return [
        f"{MINUTES} minutes and {steps} steps: from minute {SETTLING_MINUTES}, {sizes[0]:.1f} to {sizes[-1]:.1f} MiB "
        f"and {descriptors[0]} to {descriptors[-1]} descriptors; {verdict(is_flat, 'flat')}"
    ]
