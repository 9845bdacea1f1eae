"""What the package does about PyTorch's own collectives and threads, on CPU ranks."""

import os
import sys

import pytest
from support import run
from test_package import ENVIRONMENT, RANKS, TWO

MISHAPS = RANKS / "mishaps.py"


def test_a_failed_job_ends_a_rank_in_one_of_gloos_collectives():
    report = run(*TWO, MISHAPS, "failure_during_a_collective", env=ENVIRONMENT, status=1, timeout=120).stderr
    assert "rank 0 is in a collective of torch.distributed, and ends: rank 1 gave up: 'no data'" in report


@pytest.mark.slow
def test_a_script_that_has_caught_the_failure_goes_on():
    printed = run(*TWO, MISHAPS, "a_script_that_has_caught_the_failure_goes_on", env=ENVIRONMENT).stdout
    assert printed.count("went on") == 2


def test_updates_take_their_share_of_the_cores_whatever_torchrun_sets():
    def threads(**variables):
        return run(sys.executable, MISHAPS, "print_threads", env=ENVIRONMENT | variables).stdout.split()

    if len(os.sched_getaffinity(0)) == 1:
        pytest.skip("there is only one core")
    assert threads(OMP_NUM_THREADS="1") == ["1", "1"]
    ours, pytorchs = threads(OMP_NUM_THREADS="1", TORCHELASTIC_RUN_ID="job")
    assert int(ours) > 1 == int(pytorchs)
