"""A model that bitsandbytes has quantized is sharded as it loads, or split, and trains as in one plain process."""

import functools
import sys

import pytest
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS

QUICK = ("nf4", "split")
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
ON_MESH = (
    *(f"tensors_at_stage_{stage}" for stage in range(4)),
    *(f"tensors_{how}" for how in ("with_dora", "gathered", "packed", "beside_experts", "in_use", "under_trainer")),
    *(f"tensors_{how}" for how in ("in_bf16", "refused")),
    *(f"mesh_of_{axes}" for axes in ("data", "experts", "experts_and_tensors", "sequences", "experts_and_sequences")),
    *(f"mesh_of_{axes}" for axes in ("stages", "stages_and_tensors")),
    "stored_as_buffers",
)
JOBS = {QUICK: 2, SLOW: 3, ON_MESH: 4}  # and their ranks


@functools.cache
def job_of(checks):
    command = [COMMAND, "run", f"--ranks={JOBS[checks]}", "--replace-deepspeed", "--", sys.executable]
    return run(*command, RANKS / "quantized_models.py", *checks, env=ENVIRONMENT, status=None)


@pytest.mark.parametrize("check", [*QUICK, *(pytest.param(its, marks=pytest.mark.slow) for its in SLOW + ON_MESH)])
def test_qlora(check):
    job = job_of(checks := next(its for its in JOBS if check in its))
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != checks[-1], job.stderr
