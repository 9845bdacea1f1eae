"""Any optimizer gives what it gives in one plain process, or is refused with the reason."""

import functools
import json
import sys

import on_owners
import pytest
import torch
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO
from transformers.training_args import OptimizerNames

IN_PYTORCH = [
    f"torch.optim.{name}"
    for name, kind in sorted(vars(torch.optim).items())
    if isinstance(kind, type) and kind is not torch.optim.Optimizer
]
OTHERS = ["SOAP", "Shampoo", "ScalableShampoo", "DAdaptAdam"]
EVERY = (*IN_PYTORCH, *(its.value for its in OptimizerNames), *(f"pytorch_optimizer.{name}" for name in OTHERS))
EVERY += ("prodigyopt.Prodigy",)
QUICK = ("torch.optim.Adafactor", "torch.optim.Muon", "torch.optim.NAdam")
REFUSED = {
    "LBFGS": "needs a closure",
    "SparseAdam": "needs sparse gradients",
    "lomo": "updates inside backward",
    "layerwise": "updates inside backward",
    "Prodigy": "couples all parameters",
    "DAdaptAdam": "couples all parameters",
}
FUSED = ("Adagrad", "Adam", "AdamW", "Muon", "SGD", "adagrad", "adamw_torch", "adamw_torch_fused", "sgd")
FLAT = ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "rmsprop")


def launcher(ranks, *flags):
    return [COMMAND, "run", f"--ranks={ranks}", *flags, "--", sys.executable]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    @functools.cache
    def facts_of(names):
        """Of each, from a job on 3 ranks and then from one on 2."""
        folder, phases = tmp_path_factory.mktemp("optimizers"), []
        for ranks, phase in ((3, "train"), (2, "resume")):
            command = [*launcher(ranks), RANKS / "every_optimizer.py", phase, folder, *names]
            lines = run(*command, env=ENVIRONMENT, timeout=1200).stdout.splitlines()
            phases.append({its["name"]: its for its in (json.loads(line) for line in lines if line.startswith("{"))})
        return phases

    return facts_of


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in EVERY])
def test_an_optimizer_matches_at_stages_1_to_3_and_across_a_resume(sweep, name):
    trained, resumed = (phase[name] for phase in sweep(QUICK if name in QUICK else EVERY))
    if trained["way"] == "absent" and name not in IN_PYTORCH:
        pytest.skip(trained["reason"])
    if reason := next((reason for part, reason in REFUSED.items() if part in name), None):
        assert reason in trained.get("reason", "")
        return
    kind = name.rpartition(".")[2]
    assert trained["way"] == ("fused" if kind in FUSED else "flat" if kind in FLAT else "owners"), trained
    errors = [*trained["errors"], *resumed["errors"]]
    limit = 0.05 if kind == "Muon" else 1e-4  # it rounds to bf16
    assert [error <= limit for error in errors] == [True] * 4, errors


def checks_of(quick):
    return tuple(name for name, (_, stage) in on_owners.CHECKS.items() if (stage in ([], [3])) == quick)


@functools.cache
def job_of(quick):
    return run(*TWO, RANKS / "on_owners.py", *checks_of(quick), env=ENVIRONMENT, status=None)


@pytest.mark.parametrize(
    "check", [*checks_of(quick=True), *(pytest.param(name, marks=pytest.mark.slow) for name in checks_of(quick=False))]
)
def test_on_two_ranks(check):
    job = job_of(quick := check in checks_of(quick=True))
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != checks_of(quick)[-1], job.stderr


@pytest.mark.slow
def test_under_trainer_and_on_a_mesh():
    printed = run(*launcher(2, "--replace-deepspeed"), RANKS / "trainer_optimizers.py", env=ENVIRONMENT).stdout
    assert {"adafactor_on_a_mesh", "schedule_free_with_experts", "paged"} <= set(printed.split())
