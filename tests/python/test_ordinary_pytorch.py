"""What scripts do with a model under an engine gives what one plain process gives, or an error that names the cure."""

import functools
import json
import sys

import any_use
import edited_weights
import interface
import lifetime
import own_collectives
import pytest
import real_optimizer
import second_engine
from random_programs import ACTIONS
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO

PROGRAMS = {
    program.__name__: program
    for program in (any_use, edited_weights, interface, lifetime, real_optimizer, second_engine)
}


def checks_of(program, quick):
    """Stages 0 to 2 share most of their code, so each check takes one of them in every run, and the rest in `slow`."""
    checks = PROGRAMS[program].CHECKS
    functions = list(dict.fromkeys(function for function, _ in checks.values()))
    return [
        name
        for name, (function, stage) in checks.items()
        if (stage in ([], [3], [functions.index(function) % 3])) == quick
    ]


@functools.cache
def job_of(program, quick):
    """One for many checks, since starting takes longer than any of them."""
    return run(*TWO, RANKS / f"{program}.py", *checks_of(program, quick), env=ENVIRONMENT, status=None)


@pytest.mark.parametrize(
    ("program", "check"),
    [
        pytest.param(program, check, marks=[] if quick else pytest.mark.slow)
        for program in PROGRAMS
        for quick in (True, False)
        for check in checks_of(program, quick)
    ],
)
def test_on_two_ranks(program, check):
    job = job_of(program, quick := check in checks_of(program, quick=True))
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != checks_of(program, quick)[-1], job.stderr


@functools.cache
def own_collectives_on(ranks):
    command = [COMMAND, "run", f"--ranks={ranks}", "--", sys.executable, RANKS / "own_collectives.py"]
    return run(*command, *own_collectives.names_for(ranks), env=ENVIRONMENT, status=None)


@pytest.mark.parametrize(
    ("ranks", "check"),
    [
        pytest.param(ranks, name, marks=[pytest.mark.slow] * (ranks == 4))
        for ranks in (2, 3, 4)
        for name in own_collectives.names_for(ranks)
    ],
)
def test_a_scripts_own_collectives_may_come_anywhere(ranks, check):
    job = own_collectives_on(ranks)
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != own_collectives.names_for(ranks)[-1], job.stderr


@pytest.mark.parametrize("count", [15, pytest.param(667, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ranks", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_random_programs_match_plain_pytorch(ranks, count):
    command = [COMMAND, "run", f"--ranks={ranks}", "--", sys.executable, RANKS / "random_programs.py"]
    ran = json.loads(run(*command, 1000 * ranks, count, env=ENVIRONMENT, timeout=3600).stdout)
    assert ran.pop("programs") == count
    assert set(ran) == {*ACTIONS, *(f"stage {stage}" for stage in range(4))}
