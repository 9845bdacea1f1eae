"""Training frameworks, unchanged, on the stand-in and on the real DeepSpeed."""

import json
import math
import sys

import framework_inputs
import pytest
import test_pytorch_gpu as gpu
from framework_environments import python_with
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS

METHODS = {
    "trl": ["sft", "dpo", "dpo_precomputed", "dpo_synced", "reward", "grpo", "grpo_lora"],
    "lightning": ["fit", "fit_configured", "fabric"],
    "llamafactory": ["sft", "dpo"],
    "swift": ["sft", "lora"],
    "axolotl": ["sft", "tiled"],
    "openrlhf": ["sft", "dpo", "reward", "phases"],
}
CASES = {name: [f"{name}:{method}:{stage}" for stage in (2, 3) for method in its] for name, its in METHODS.items()}
CASES["trl"].append("trl:grpo_evaluation:3")
OWN_ENVIRONMENT = {"llamafactory": "llamafactory", "swift": "ms-swift", "axolotl": "axolotl", "openrlhf": "openrlhf"}
# These end the process group after a run.
ONE_RUN_A_JOB = {"llamafactory", "axolotl"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return framework_inputs.write(tmp_path_factory.mktemp("inputs"))


def figures_of(cases, inputs, out, is_real, environment=ENVIRONMENT):
    """From one job where that works, since starting takes longer than training."""
    package = OWN_ENVIRONMENT.get(framework := cases[0].partition(":")[0])
    launcher = [COMMAND, "run", "--ranks=2", *["--replace-deepspeed"] * (not is_real), "--"]
    program = [python_with(package) if package else sys.executable, RANKS / "under_frameworks.py"]
    caches = {"HF_HOME": str(out / "cache"), "MODELSCOPE_CACHE": str(out / "cache")}
    if is_real:  # it would compile some helpers of its own, for minutes
        environment = environment | {"TORCHDYNAMO_DISABLE": "1"}
    for together in [[case] for case in cases] if framework in ONE_RUN_A_JOB else [cases]:
        run(*launcher, *program, inputs, out, *together, env=environment | OFFLINE | caches, timeout=1800)
    results = {case: json.loads((out / case.replace(":", "-") / "figures.json").read_text()) for case in cases}
    assert {result["is_real"] for result in results.values()} == {is_real}
    return {f"{case} {key}": values for case in cases for key, values in results[case]["figures"].items()}


def check(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(theirs.values()), "a run has logged nothing"
    errors = {key: math.dist(ours[key], values) / (math.hypot(*values) or 1) for key, values in theirs.items()}
    # OpenRLHF trains only in 16 bits.
    assert not {key: error for key, error in errors.items() if not error < (3e-3 if "openrlhf" in key else 1e-4)}
    for key in (key for key in ours if key.endswith("resumed")):
        assert ours[key] == pytest.approx(ours[key.replace("resumed", "loss")][-len(ours[key]) :], rel=1e-6)


def compare(cases, inputs, folder):
    check(figures_of(cases, inputs, folder / "ours", False), figures_of(cases, inputs, folder / "real", True))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("framework", CASES)
def test_a_framework_gives_deepspeeds_figures(framework, inputs, tmp_path):
    compare(CASES[framework], inputs, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("framework", [pytest.param(name, marks=gpu.pytestmark) for name in ("lightning", "openrlhf")])
def test_a_framework_for_cuda_runs_unpatched_on_the_simulated_gpu(framework, inputs, tmp_path):
    cases = CASES[framework]
    on_gpu = figures_of(cases, inputs, tmp_path / "gpu", False, gpu.machine())
    check(on_gpu, figures_of(cases, inputs, tmp_path / "cpu", False))
