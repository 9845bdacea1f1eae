"""Sequence parallelism and tiles. test_mesh.py has the models under Trainer at each stage."""

import functools
import json
import re
import sys

import pytest
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS


def checks_in(program):
    """From its text, since importing it would start a job."""
    found = re.findall(r"^def check_(\w+)\((stage)?\)", (RANKS / program).read_text(), re.M)
    return [f"{name}-{stage}" if staged else name for name, staged in found for stage in range(4 if staged else 1)]


def launch(ranks, program, **options):
    launcher = [COMMAND, "run", f"--ranks={ranks}", "--replace-deepspeed", "--", sys.executable]
    return run(*launcher, RANKS / program, env=ENVIRONMENT, **options)


@functools.cache
def job_of(ranks, program):
    return launch(ranks, program, status=None)


SLOW = {"sequences.py": [*checks_in("sequences.py"), "with_other_axes"]}
SLOW["sequences_at_work.py"] = checks_in("sequences_at_work.py")


@pytest.mark.parametrize(
    ("ranks", "program", "check"),
    [
        *((2, "sequences.py", check) for check in checks_in("sequences.py")),
        *(pytest.param(4, program, check, marks=pytest.mark.slow) for program in SLOW for check in SLOW[program]),
    ],
)
def test_it_matches_one_plain_process(ranks, program, check):
    job = job_of(ranks, program)
    assert check in job.stdout.split(), job.stderr


@pytest.mark.slow
def test_every_architecture_matches_or_is_refused_by_name():
    lines = launch(2, "sequence_sweep.py").stdout.splitlines()
    outcomes = {its.pop("type"): its for its in (json.loads(line) for line in lines if line.startswith('{"type"'))}
    # The fewest that match, and the fewest of them that do so without joining the sequence for attention.
    for way, fewest in {"on_whole_batches": (190, 135), "on_slices": (142, 121), "in_tiles": (147, 147)}.items():
        found = {name: its[way] for name, its in outcomes.items() if way in its}
        matches = [its for its in found.values() if its.startswith("matches")]
        print(f"{way}: {len(matches)} of {len(found)} match, {matches.count('matches, joined')} with joined attention")
        assert not {name: its for name, its in found.items() if not its.startswith(("matches", "refused"))}
        assert len(matches) >= fewest[0]
        assert matches.count("matches") >= fewest[1]
