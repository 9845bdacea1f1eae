"""What scripts do with a model under an engine gives what one plain process gives, or an error that names the cure."""

import functools
import json
import sys

import any_use
import edited_weights
import interface
import pytest
import real_optimizer
from random_programs import ACTIONS
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO

PROGRAMS = {program.__name__: program for program in (any_use, edited_weights, interface, real_optimizer)}


@functools.cache
def job_of(program):
    """One for all of a program's checks, since starting takes longer than any of them."""
    return run(*TWO, RANKS / f"{program}.py", env=ENVIRONMENT, status=None)


@pytest.mark.parametrize(
    ("program", "check"), [(name, check) for name, its in PROGRAMS.items() for check in its.CHECKS]
)
def test_on_two_ranks(program, check):
    job = job_of(program)
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != list(PROGRAMS[program].CHECKS)[-1], job.stderr


@pytest.mark.parametrize("count", [15, pytest.param(667, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_random_programs_match_plain_pytorch(ranks, count):
    command = [COMMAND, "run", f"--ranks={ranks}", "--", sys.executable, RANKS / "random_programs.py"]
    ran = json.loads(run(*command, 1000 * ranks, count, env=ENVIRONMENT, timeout=3600).stdout)
    assert ran.pop("programs") == count
    assert set(ran) == {*ACTIONS, *(f"stage {stage}" for stage in range(4))}
