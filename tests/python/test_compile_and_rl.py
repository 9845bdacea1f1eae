"""`engine.compile`, generation at stage 3 and `engine.iter_weights`, on CPU ranks and on the simulated GPU."""

import functools

import compiled
import for_rl
import pytest
import test_pytorch_gpu
from support import run
from test_package import ENVIRONMENT, RANKS, TWO
from test_trainer import REPLACED

SLOW = pytest.mark.slow
CHECKS = {name: script for script in (for_rl, compiled) for name in script.CHECKS}
SLOW_ONES = ("slow_", "frozen_", "the_models_own", "a_layer_that_edits", "llama")
ON_GPU = ("generation_gathers", "generation_leaves", "weights_come", "lora_is")


@functools.cache
def job_for(script, slow):
    names = [name for name in script.CHECKS if name.startswith(SLOW_ONES) == slow]
    return run(*TWO, RANKS / f"{script.__name__}.py", *names, env=ENVIRONMENT, status=None)


@pytest.mark.parametrize("check", [pytest.param(name, marks=[SLOW] * name.startswith(SLOW_ONES)) for name in CHECKS])
def test_on_cpu_ranks(check):
    job = job_for(CHECKS[check], check.startswith(SLOW_ONES))
    assert check in job.stdout.split(), job.stderr


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=[SLOW, *test_pytorch_gpu.pytestmark])])
def test_on_the_simulated_gpu(ranks):
    job = test_pytorch_gpu.on(ranks, RANKS / "for_rl.py", *ON_GPU, default_device=1)
    assert job.stdout.split() == [name for name in for_rl.CHECKS if name.startswith(ON_GPU)]


@SLOW
def test_trainer_with_torch_compile_matches_the_eager_one():
    run(*REPLACED, RANKS / "compiled_trainer.py", env=ENVIRONMENT)
