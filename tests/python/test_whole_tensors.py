"""Whole tensors travel many at a time, on CPU ranks and on the simulated GPU."""

import functools
import sys

import pytest
import test_gpu
import test_pytorch_gpu
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS
from whole_tensors import CHECKS

QUICK = [name for name in CHECKS if not name.endswith(("-0", "-2"))]
SLOW = pytest.mark.slow


@functools.cache
def job_on(device, ranks, quick):
    program = [RANKS / "whole_tensors.py", *(name for name in CHECKS if (name in QUICK) == quick)]
    if device == "simulated":
        return test_pytorch_gpu.on(ranks, *program, status=None)
    return run(COMMAND, "run", f"--ranks={ranks}", "--", sys.executable, *program, env=ENVIRONMENT, status=None)


@pytest.mark.parametrize("check", [pytest.param(name, marks=[] if name in QUICK else SLOW) for name in CHECKS])
@pytest.mark.parametrize(
    ("device", "ranks"),
    [("cpu", 2), pytest.param("cpu", 4, marks=SLOW), pytest.param("simulated", 2, marks=test_pytorch_gpu.pytestmark)],
)
def test_in_the_package(device, ranks, check):
    job = job_on(device, ranks, check in QUICK)
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != QUICK[-1], job.stderr


def test_initializes_collectives_do_not_grow_with_the_ranks():
    two, four = (
        [line for line in job_on("cpu", ranks, True).stdout.splitlines() if line.startswith("collectives ")]
        for ranks in (2, 4)
    )
    assert len(two) == 2
    assert four == two


@test_gpu.pytestmark
@pytest.mark.parametrize(
    ("ranks", "first", "seeds"),
    [(2, 5, 2), (2, 14, 3), *(pytest.param(ranks, 0, 51, marks=SLOW) for ranks in (1, 3, 4))],
)
def test_the_c_calls_give_their_twins_bits_on_the_simulated_gpu(tmp_path, monkeypatch, ranks, first, seeds):
    monkeypatch.chdir(tmp_path)
    assert not test_gpu.on(ranks, test_gpu.CHECKS, "cuda", "whole", first, seeds, seed=ranks).stderr
