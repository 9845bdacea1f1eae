"""Tensor, sequence and expert parallelism under PyTorch, alone and together, against one plain process."""

import functools
import itertools
from pathlib import Path

import mesh_uses
import pytest
import test_pytorch_gpu
from meshes import assert_matches, run_cases
from support import run
from test_package import ENVIRONMENT, RANKS, TWO
from twins import STAGES

SIMULATED = test_pytorch_gpu.pytestmark
DENSE, SPARSE = ("llama", "qwen3"), ("mixtral", "qwen3_moe")
EXTRAS = ("lora", "recompute", "offload", "lora recompute offload")  # by stage
ALONE = [
    f"{model} {axis}=2 stage={stage}"
    for axis, models in (("tensor", DENSE + SPARSE), ("sequence", DENSE + SPARSE), ("expert", SPARSE))
    for model, stage in itertools.product(models, STAGES)
]
PAIRS = [
    f"{model} {pair} stage={stage} {EXTRAS[stage]}"
    for pair, models in (
        ("tensor=2 sequence=2", DENSE + SPARSE),
        ("tensor=2 expert=4", SPARSE),
        ("sequence=2 expert=2", SPARSE),
    )
    for model, stage in zip(itertools.cycle(models), STAGES)
]
RESUMED = [
    "mixtral tensor=2 expert=2 stage=3 adam saves",
    "mixtral sequence=2 expert=4 stage=1 adam resumes",
    "mixtral tensor=2 sequence=2 stage=2 offload adam resumes",
    "mixtral stage=3 adam resumes",
]
SAME_BITS = ["qwen3_moe tensor=2 expert=2 stage={} reproducible", "llama sequence=2 stage={} reproducible"]
QUICK_CHECKS = [
    name for name, (_, stage) in mesh_uses.CHECKS.items() if stage in ([], [3]) and "transformers" not in name
]
# By their ranks, and whether they are in every run. Starting a job takes longer than any case.
JOBS = {
    (4, True): ["qwen3 tensor=2 stage=3 recompute evaluates_first", *RESUMED, *QUICK_CHECKS],
    (2, False): [*ALONE, *(case.format(1) for case in SAME_BITS)],
    (4, False): [
        *PAIRS,
        *(case.format(3) for case in SAME_BITS),
        *(name for name in mesh_uses.CHECKS if name not in QUICK_CHECKS),
    ],
    (8, False): ["qwen3_moe tensor=2 sequence=2 expert=4 stage=3 offload recompute"],
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return functools.cache(lambda job: run_cases(job[0], tmp_path_factory.mktemp("mesh"), JOBS[job]))


def cases(are_checks):
    return [
        pytest.param(job, case, id=f"{case} on {job[0]}", marks=[] if job[1] else pytest.mark.slow)
        for job, listed in JOBS.items()
        for case in listed
        if (case in mesh_uses.CHECKS) == are_checks
    ]


@pytest.mark.parametrize(("job", "case"), cases(are_checks=False))
def test_trainer_matches_one_plain_process(results, job, case):
    assert_matches(results(job)[case])


@pytest.mark.parametrize(("job", "check"), cases(are_checks=True))
def test_a_script_on_a_mesh(results, job, check):
    assert results(job)[check] == {"case": check}


@pytest.mark.parametrize(
    ("ranks", "listed"),
    [
        pytest.param(2, ["mixtral tensor=2 expert=2 stage=3", "llama sequence=2 stage=2"], marks=SIMULATED),
        pytest.param(4, JOBS[4, True], marks=[*SIMULATED, pytest.mark.slow]),
    ],
)
def test_on_the_simulated_gpu(tmp_path, ranks, listed):
    for case, facts in run_cases(ranks, tmp_path, listed, test_pytorch_gpu.machine()).items():
        if case in mesh_uses.CHECKS:
            assert facts == {"case": case}
        else:
            assert_matches(facts)


@pytest.mark.slow
def test_a_rank_that_reads_alone_while_its_group_computes_is_named():
    done = run(*TWO, RANKS / "mesh_uses.py", "fail", env=ENVIRONMENT, status=1, timeout=120)
    assert "rank 1 began a collective on the tensor axis where rank 0" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("case", SAME_BITS)
def test_reproducible_gives_the_same_bits_at_another_data_size_and_stage(results, case):
    saved = results((2, False))[case.format(1)]["saved"], results((4, False))[case.format(3)]["saved"]
    first, second = ((Path(folder) / "model.safetensors").read_bytes() for folder in saved)
    assert first == second
