"""A model that bitsandbytes has quantized is sharded as it loads, and trains as in one plain process."""

import functools
import sys

import pytest
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS

QUICK = ("nf4",)
SLOW = (
    "nested",
    "stored_as_floats",
    "saved_quantized",
    "int8",
    "in_zero_init",
    "loaded_whole",
    "under_trainer",
    "lossy_gathers_are_refused",
)


@functools.cache
def job_of(checks):
    command = [COMMAND, "run", f"--ranks={2 if checks == QUICK else 3}", "--replace-deepspeed", "--", sys.executable]
    return run(*command, RANKS / "quantized_models.py", *checks, env=ENVIRONMENT, status=None)


@pytest.mark.parametrize("check", [*QUICK, *(pytest.param(check, marks=pytest.mark.slow) for check in SLOW)])
def test_qlora_at_stage_3(check):
    job = job_of(checks := QUICK if check in QUICK else SLOW)
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != checks[-1], job.stderr
