"""DeepSpeed's API reference: its calls on two ranks, and its schedulers beside the real ones."""

import itertools
import json
import re
import sys

import pytest
import torch
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO
from zerocast import lr_schedules

WARMUP = {"warmup_num_steps": 5, "total_num_steps": 12}
CYCLE = {"cycle_min_lr": [0.1, 0.2], "cycle_max_lr": 0.5, "cycle_first_step_size": 4}
DECAY = {"decay_step_size": 3, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}
SCHEDULES = [
    ("WarmupLR", {"warmup_num_steps": 1}),
    ("WarmupLR", {"warmup_num_steps": 7, "warmup_min_lr": [0.01, 0.02], "last_batch_iteration": 2}),
    ("WarmupDecayLR", WARMUP),
    ("WarmupDecayLR", WARMUP | {"warmup_type": "linear", "warmup_min_lr": 0.1, "warmup_max_lr": 0.4}),
    ("WarmupCosineLR", WARMUP | {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2}),
    ("WarmupCosineLR", WARMUP | {"warmup_type": "linear"}),
    ("OneCycle", CYCLE | DECAY | {"cycle_second_step_size": 6, "cycle_min_mom": [0.7, 0.6]}),
    ("OneCycle", CYCLE | {"cycle_first_stair_count": 2, "cycle_second_stair_count": 3}),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 0, "cycle_momentum": False}),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_step_rate": 0.5}),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_staircase": True}),
]
CURVES = """
import json, sys, torch, zerocast.lr_schedules as ours, deepspeed.runtime.lr_schedules as theirs

def curve(library, name, params):
    optimizer = torch.optim.Adam([{"params": [torch.ones(1)], "lr": rate} for rate in (0.3, 0.6)])
    scheduler, values = getattr(library, name)(optimizer, **params), []
    for step in range(20):
        values += [value for group in optimizer.param_groups for value in (group["lr"], *group["betas"])]
        scheduler.step(*[3] * (step == 17))
    return values + [scheduler.state_dict()["last_batch_iteration"], *scheduler.get_last_lr()]

print(json.dumps([[curve(library, *case) for library in (ours, theirs)] for case in json.loads(sys.argv[1])]))
"""


def test_the_schedulers_give_deepspeeds_rates():
    printed = run(sys.executable, "-c", CURVES, json.dumps(SCHEDULES), env=ENVIRONMENT).stdout
    for case, (ours, theirs) in zip(SCHEDULES, json.loads(printed.splitlines()[-1]), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-12), case


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"warmup_num_steps": 2.5}, "warmup_num_steps is 2.5"),
        ({"warmup_type": "cubic"}, "warmup_type is 'cubic'"),
        ({"warmup_max_lr": [1, 2]}, "warmup_max_lr has 2 values, but the optimizer has 1"),
    ],
)
def test_a_scheduler_names_a_bad_argument(params, words):
    with pytest.raises(ValueError, match=words):
        lr_schedules.WarmupLR(torch.optim.SGD([torch.ones(1)]), **params)


def test_the_calls_on_two_ranks():
    """The script stands in for DeepSpeed, so it cannot be imported here for a list of its checks."""
    assert "errors_have_deepspeeds_types" in run(*TWO, RANKS / "documented.py", env=ENVIRONMENT).stdout


@pytest.mark.slow
def test_trainers_take_turns_with_one_model(tmp_path):
    command = [COMMAND, "run", "--ranks=2", "--replace-deepspeed", "--", sys.executable, RANKS / "second_trainer.py"]
    losses = json.loads(re.search(r"losses (\{.*?\})", run(*command, tmp_path, env=ENVIRONMENT).stdout)[1])
    assert losses["3"] == pytest.approx(losses["2"], rel=1e-4)
    assert all(later < earlier - 0.05 for earlier, later in itertools.pairwise(losses["3"]))
