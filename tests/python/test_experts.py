"""Expert parallelism. ranks/split_experts.py does the checking that needs a job."""

import functools
import re
import sys

import pytest
import torch
from split_experts import CHECKS
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS
from zerocast.parallel import experts_dispatch

SLOW = pytest.mark.slow


@functools.cache
def output_of(ranks):
    launcher = [COMMAND, "run", f"--ranks={ranks}", "--", sys.executable]
    return run(*launcher, RANKS / "split_experts.py", f"{ranks}_", env=ENVIRONMENT, status=None)


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW if name[0] == "4" else ()) for name in CHECKS])
def test_split_experts(name):
    done = output_of(int(name[0]))
    assert name in done.stdout.splitlines(), done.stderr


@SLOW
def test_reproducible_gives_the_same_bits_with_one_expert_group_and_with_two():
    one, two = (set(re.findall(r"digest (\w{64})", output_of(ranks).stdout)) for ranks in (2, 4))
    assert len(one) == 1
    assert one == two


def test_a_weighted_sum_in_pieces_equals_that_in_one(monkeypatch):
    rows, weights = torch.randn(7, 2, 3, requires_grad=True), torch.randn(7, 2, requires_grad=True)

    def results():
        total = experts_dispatch.weighted_sum(rows, weights)
        return total, *torch.autograd.grad(total.square().sum(), (rows, weights))

    expected = results()
    for limit in 1, 13:
        monkeypatch.setattr(experts_dispatch, "MOST_WEIGHTED", limit)
        assert all(map(torch.equal, results(), expected))
