"""DeepSpeed's API reference: its calls on two ranks, and its schedulers and its profiler beside the real ones."""

import itertools
import json
import re
import sys

import pytest
import torch
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO
from zerocast import lr_schedules
from zerocast.profiling.flops_profiler import FlopsProfiler, get_model_profile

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


PROFILES = """
import deepspeed.profiling.flops_profiler as theirs, zerocast.profiling.flops_profiler as ours
from torch import nn

class Attending(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x, x, x)

def profile(library, **options):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Linear(6, 32), Attending(), nn.Linear(32, 500))
    return library.get_model_profile(model, (2, 3, 8, 8), print_profile=False, **options)[1:]

def profiles(library):
    with torch.inference_mode():
        return [profile(library), profile(library, as_string=False)]

print(json.dumps([profiles(ours), profiles(theirs)]))
"""


@pytest.fixture(scope="module")
def beside_deepspeed():
    """One process does both, since importing DeepSpeed takes longest."""
    printed = run(sys.executable, "-c", CURVES + PROFILES, json.dumps(SCHEDULES), env=ENVIRONMENT).stdout
    return [json.loads(line) for line in printed.splitlines() if line.startswith("[[")]


def test_the_schedulers_give_deepspeeds_rates(beside_deepspeed):
    for case, (ours, theirs) in zip(SCHEDULES, beside_deepspeed[0], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-12), case


def test_the_profiler_gives_deepspeeds_macs_and_parameters(beside_deepspeed):
    ours, theirs = beside_deepspeed[1]
    assert ours == theirs


def test_the_profiler_leaves_out_the_modules_that_it_is_told_to():
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 1), torch.nn.Linear(3, 5))
    options = {"print_profile": False, "as_string": False, "ignore_modules": [torch.nn.Conv1d]}
    assert get_model_profile(model, (2, 3), **options) == (60, 30, 26)


def test_a_profile_that_is_interrupted_leaves_pytorch_as_it_was():
    class Interrupted(torch.nn.Module):
        def forward(self, x):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_model_profile(torch.nn.Sequential(Interrupted()), (1,), warm_up=0)
    assert not torch._C._len_torch_dispatch_stack()


def test_the_profiler_counts_attention_with_fewer_key_heads_and_says_when_it_has_no_profile(capsys):
    class Attending(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True)

    profiler = FlopsProfiler(model := Attending())
    profiler.start_profile()
    model(torch.ones(1, 4, 5, 8))
    with pytest.raises(IndexError):
        model(torch.ones(1))
    profiler.stop_profile()
    model(torch.ones(1, 4, 5, 8))
    assert profiler.get_total_macs() == 4 * 2 * 5 * 5 * 8 and not torch._C._len_torch_dispatch_stack()
    profiler.print_model_aggregated_profile()
    assert "Attending 1.6 KMACs" in capsys.readouterr().out
    profiler.end_profile()
    with pytest.raises(RuntimeError, match="there is no profile"):
        profiler.print_model_profile()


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
