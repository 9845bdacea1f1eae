"""Tensor parallelism. The programs in ranks/ do the checking; test_mesh.py has it under Trainer, at every stage."""

import collections
import json
import sys

import pytest
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS


def printed_by(ranks, program, *arguments):
    command = [COMMAND, "run", f"--ranks={ranks}", "--", sys.executable, RANKS / program, *arguments]
    return [json.loads(line) for line in run(*command, env=ENVIRONMENT).stdout.splitlines()]


@pytest.mark.parametrize(
    ("ranks", "degree", "which"),
    [
        (2, 2, []),
        # Only with a data axis does stage 3 shard the slices, and a pipeline get two stages.
        pytest.param(4, 2, ["all"], marks=pytest.mark.slow),
        pytest.param(4, 4, ["sums_once", "whole_logits", "kv_head", "generation", "heads"], marks=pytest.mark.slow),
    ],
)
def test_split_models_match_one_plain_process(ranks, degree, which):
    [outcomes] = printed_by(ranks, "tensor_cases.py", degree, *which)
    assert len(outcomes) > 10
    failures = [f"{name}\n{outcome}" for name, outcome in outcomes.items() if outcome != "ok"]
    assert not failures, "\n".join(failures)


@pytest.mark.slow
def test_every_architecture_with_a_plan_matches():
    outcomes = printed_by(2, "plan_sweep.py")
    others = [line for line in outcomes if isinstance(line[2], str) or line[2][0] > 1e-4 or line[2][1] > 1e-3]
    assert not others
    counts = collections.Counter(axis for axis, *_ in outcomes)
    print(counts)
    assert counts["tensor"] > 150
    assert counts["expert"] > 70
