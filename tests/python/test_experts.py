"""Expert parallelism. ranks/split_experts.py does the checking that needs a job."""

import functools
import re
import sys

import pytest
import torch
from split_experts import CHECKS
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS
from zerocast.parallel import experts_dispatch, experts_products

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


@pytest.mark.parametrize("sizes", [[3, 0, 18, 1], [0, 0, 0, 5]])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_grouped_product_and_its_gradients_equal_those_in_turn(sizes, is_transposed):
    """On a GPU if there is one. Small whole numbers are exact in bfloat16."""
    device, generator = "cuda" if torch.cuda.is_available() else "cpu", torch.Generator().manual_seed(0)
    shapes = (sum(sizes), 16), (4, 16, 24) if is_transposed else (4, 24, 16), (4, 24), (sum(sizes), 24)
    *given, seed = (torch.randint(-2, 3, its, generator=generator).to(device, torch.bfloat16) for its in shapes)
    rows, weights, biases = (its.requires_grad_() for its in given)
    counts = torch.tensor(sizes, device=device)
    groups = experts_products.Groups(sizes, counts.cumsum(0).int(), torch.repeat_interleave(counts))

    def results(product):
        output = product(rows, weights if is_transposed else weights.mT, biases, groups)
        return output, *torch.autograd.grad(output, given, seed)

    assert all(map(torch.equal, results(experts_products.grouped_product), results(experts_products.product_in_turn)))
