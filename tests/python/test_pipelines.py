"""Pipelines in the trainer, in `plan` and under PyTorch. tests/c has the engine's own checks."""

import sys

import pytest
from pipelines import CHECKS, SCHEDULES
from support import BUILD, COMMAND, TEXT, plan, run, sets, train
from test_package import ENVIRONMENT, RANKS

REPRODUCIBLE = sets(
    "zerocast.reproducible=true",
    "zerocast.shortcuts=false",
    "train_batch_size=6",
    "train_micro_batch_size_per_gpu=1",
    "zero_optimization={stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0}",
)


def outcome(folder, stages, replicas, *settings, flags=()):
    events = train(
        folder,
        "--ranks",
        stages * replicas,
        "--steps=2",
        *REPRODUCIBLE,
        *sets(f"pipeline.stages={stages}", *settings),
        *flags,
    )
    last = [event for event in events if event["event"] == "step"][-1]
    return events[-1]["weights_hash"], last["loss"], last["grad_norm"]


@pytest.fixture(scope="module")
def of_one_rank(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("one"), 1, 1)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("grid", [(2, 1), (4, 1), (2, 2)])
def test_every_pipeline_gives_the_hash_of_one_rank(tmp_path, of_one_rank, grid, schedule):
    for stage in range(4):
        assert (
            outcome(tmp_path, *grid, f"pipeline.schedule={schedule}", f"zero_optimization.stage={stage}") == of_one_rank
        )


@pytest.mark.parametrize(
    ("grid", "settings"),
    [
        ((1, 2), ["zerocast.recompute.ratio=0.3"]),
        (
            (2, 2),
            ["pipeline={schedule: 'zero-bubble', activation_checkpoint_interval: 3}", "zero_optimization.stage=3"],
        ),
        ((2, 1), ["zerocast={recompute: {strategy: 'adaptive'}, memory_limit: '14MiB'}", "pipeline.schedule=gpipe"]),
        ((2, 1), ["pipeline.partition=time"]),
        ((3, 1), ["pipeline.partition=type:mlp"]),
        ((2, 1), ["pipeline.balance=[1, 9]"]),
    ],
)
def test_so_do_recomputation_and_each_partition(tmp_path, of_one_rank, grid, settings):
    assert outcome(tmp_path, *grid, *settings) == of_one_rank


def test_so_does_a_run_that_resumes_on_another_split_and_on_disk(tmp_path, of_one_rank):
    outcome(tmp_path, 4, 1, flags=["--steps=1", "--out", tmp_path / "out"])
    disk = f"{{device: 'nvme', nvme_path: '{tmp_path}', max_in_cpu: 0}}"
    offload = [
        "zero_optimization.stage=3",
        f"zero_optimization.offload_param={disk}",
        f"zero_optimization.offload_optimizer={disk.replace(', max_in_cpu: 0', '')}",
    ]
    assert outcome(tmp_path, 2, 2, *offload, flags=["--resume", "--out", tmp_path / "out"]) == of_one_rank


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["pipeline.stages=3"], "divide the 4 ranks"),
        (["pipeline={stages: 4, schedule: 'interleaved', chunks: 3}"], "10 layers cannot be cut into 12"),
        (["pipeline={stages: 2, balance: [4, 4]}"], "covers 8 layers, but the model has 10"),
        (
            [
                "pipeline={stages: 2, schedule: 'gpipe'}",
                "gradient_accumulation_steps=64",
                "zerocast.memory_limit=100MiB",
            ],
            "activations",
        ),
    ],
)
def test_bad_input_exits_with_2(settings, words):
    assert (
        words in run(COMMAND, "train", "--device=cpu", "--data", TEXT, "--ranks=4", *sets(*settings), status=2).stderr
    )


@pytest.mark.parametrize(("schedule", "idle"), list(zip(SCHEDULES, [3 / 8, 3 / 8, 3 / 16, 3 / 24], strict=True)))
def test_plan_draws_the_schedule(schedule, idle):
    flags = ["--ranks=4", *sets("pipeline.stages=4", f"pipeline.schedule={schedule}", "gradient_accumulation_steps=8")]
    assert plan(*flags)["pipeline"]["idle_share"] == pytest.approx(idle)
    rows = [line for line in run(COMMAND, "plan", *flags).stdout.splitlines() if line.endswith("|")]
    assert [row.count("F") for row in rows] == [8] * 4


def test_plan_shows_both_sides_of_the_trade():
    settings = sets("pipeline.stages=4", "gradient_accumulation_steps=8")
    trades = plan("--model=7B", "--ranks=16", "--config=zero3", *settings)["pipeline"]["trades"]
    for less, more in [("nothing", "gradients"), ("nothing", "parameters"), ("gradients", "both")]:
        assert trades[less]["memory"] < trades[more]["memory"]
        assert trades[less]["traffic"] > trades[more]["traffic"]


def test_adaptive_recomputation_takes_the_least_that_fits():
    def recomputed(limit):
        report = plan(
            "--ranks=2",
            "--config=pipeline",
            *sets("zerocast.recompute.strategy=adaptive", f"zerocast.memory_limit={limit}MiB"),
        )
        stages = report["pipeline"]["stages"]
        assert all(stage["state"] + stage["activations"] <= limit << 20 for stage in stages)
        return stages[0]["recomputed"]

    assert 0 == recomputed(100) < recomputed(35) < recomputed(24)


def test_the_example_learns():
    printed = run(COMMAND, "run", "--ranks=4", BUILD / "example-pipeline").stdout.split()
    assert float(printed[-1]) < 0.01 * float(printed[3])


@pytest.fixture(scope="module")
def under_pytorch(tmp_path_factory):
    job = [COMMAND, "run", "--ranks=4", "--", sys.executable, RANKS / "pipelines.py", tmp_path_factory.mktemp("saves")]
    return run(*job, env=ENVIRONMENT, status=None)


@pytest.mark.parametrize("check", CHECKS)
def test_under_pytorch(under_pytorch, check):
    assert check in under_pytorch.stdout.split(), under_pytorch.stderr
    assert under_pytorch.returncode == 0 or check != list(CHECKS)[-1], under_pytorch.stderr
