"""PyTorch jobs that lose and gain ranks end with the bits of unbroken ones."""

import functools
import json
import os
import random
import re
import shutil
import signal
import sys
import time

import pytest
import test_pytorch_gpu
from nodes import ADDRESSES, two_nodes, why_not
from support import COMMAND, ROOT, TEXT, run
from test_package import ENVIRONMENT, RANKS
from victims import Job, hit, ranks_of

STEPS = 30
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Script(Job):
    def __init__(self, folder, kind, mode, stage=3, steps=STEPS, words=(), **keys):
        super().__init__(folder)
        config = {
            "train_batch_size": 4,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
            "zerocast": {"recovery": mode, "reproducible": True, "timeout_s": 4},
        }
        script = [RANKS / "recovering.py", kind, folder, steps, json.dumps(config | keys), *words]
        self.command = ["--replace-deepspeed", "--", sys.executable, *script]

    def start(self, ranks=4, environment=ENVIRONMENT):
        self.launch([COMMAND, "run", "--ranks", ranks, *self.command], environment)
        self.run_for(1)
        return self

    def add(self, ranks):
        job = re.findall(r"--join (\S+)", self.output())[-1]
        self.launch([COMMAND, "run", "--ranks", ranks, "--join", job, *self.command], ENVIRONMENT)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def hash_of(kind, ranks, steps=STEPS, keys="{}"):
        folder = tmp_path_factory.mktemp("unbroken")
        with Script(folder, kind, "off", steps=steps, **json.loads(keys)).start(ranks) as job:
            return job.hash()

    return hash_of


# These seeds make over 200 kills and freezes.
@pytest.mark.parametrize("seed", [*map(slow, range(144))])
def test_kills_and_freezes_of_a_llama_change_no_bit(tmp_path, unbroken, seed):
    choices = random.Random(seed)
    words = ["saves"] * (seed % 3 == 0)
    with Script(tmp_path, "by_numbers", ("shrink", "replace")[seed % 2], seed // 2 % 4, words=words).start() as job:
        job.run_for(choices.randrange(STEPS // 3))
        for _ in range(choices.randint(1, 2)):
            time.sleep(choices.random() / 3)
            how = choices.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
            hit(choices.choice(ranks_of(job.launchers[0])), how)
        assert job.hash() == unbroken("by_numbers", 1)
        assert job.repeated_steps() <= 2 * len(job.events("recover"))
        assert not job.members()["checkpoint"]


@pytest.mark.slow
def test_a_llama_goes_from_4_ranks_to_3_and_2_and_5(tmp_path, unbroken):
    steps = 400  # new ranks take long to start
    with Script(tmp_path, "by_numbers", "shrink", steps=steps).start() as job:
        for rank, size, how in [(0, 3, signal.SIGKILL), (1, 2, signal.SIGTERM)]:
            job.run_for(3)
            job.hit(rank, how)
            job.wait_for_size(size)
        job.add(3)
        assert job.hash() == unbroken("by_numbers", 1, steps)
        assert [len(event["pids"]) for event in job.events("recover")] == [3, 2, 5]


@pytest.mark.parametrize("how", [signal.SIGKILL, slow(signal.SIGSTOP), slow(signal.SIGTERM)])
def test_a_new_rank_gets_the_buffers_random_state_and_groups_of_the_lost_one(tmp_path, unbroken, how):
    ranks = 2 if how == signal.SIGKILL else 4
    with Script(tmp_path, "by_own_state", "replace").start(ranks) as job:
        job.run_for(3)
        job.hit(0 if how == signal.SIGKILL else 2, how)
        assert job.hash() == unbroken("by_own_state", ranks)
        assert len(job.events("recover")) == 1
        assert job.repeated_steps() <= 2 * (how != signal.SIGTERM)


@pytest.mark.slow
def test_a_loss_that_gloo_sees_first_is_no_error_of_the_scripts(tmp_path, unbroken):
    with Script(tmp_path, "by_own_state", "replace", words=["hangs_up"]).start(2) as job:
        assert job.hash() == unbroken("by_own_state", 2)
        assert len(job.events("recover")) == 1
        assert "Traceback" not in job.output()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shrink", "replace"])
@pytest.mark.parametrize("rank", [0, 3])
def test_a_pipeline(tmp_path, unbroken, mode, rank):
    with Script(tmp_path, "in_pipeline", mode).start() as job:
        job.run_for(3)
        job.hit(rank)
        assert job.hash(statuses=(0, 75)) == unbroken("in_pipeline", 2)
        assert len(job.members()["pids"]) == {"shrink": 2, "replace": 4}[mode]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"tensor_parallel": {"autotp_size": 2}},
        {"sequence_parallel_size": 2},
        {"expert_parallel": {"enabled": True, "autoep_size": 2}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_rank_of_any_mesh_is_replaced(tmp_path, unbroken, keys):
    with Script(tmp_path, "by_numbers", "replace", **keys).start() as job:
        job.run_for(3)
        job.hit(1)
        assert job.hash() == unbroken("by_numbers", 4, keys=json.dumps(keys))
        assert job.events("recover")


OFFLOAD = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
KINDS_OF_STATE = {
    "frozen weights in bf16": {"words": ["frozen"], "bf16": {"enabled": True}},
    "a loss scale": {"fp16": {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 4}},
    "offloaded": {"zero_optimization": OFFLOAD},
    "the script's own optimizer": {"words": ["NAdam"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shrink", "replace"])
@pytest.mark.parametrize("keys", KINDS_OF_STATE.values(), ids=KINDS_OF_STATE)
def test_each_kind_of_state_comes_back(tmp_path, unbroken, mode, keys):
    with Script(tmp_path, "by_numbers", mode, **keys).start(2) as job:
        job.run_for(8)
        job.hit(0)
        assert job.hash() == unbroken("by_numbers", 1, keys=json.dumps(keys))
        assert job.events("recover")


@pytest.mark.slow
def test_the_engines_loader_shares_its_samples_out_anew(tmp_path):
    with Script(tmp_path, "by_loader", "shrink").start(2) as job:
        job.hit(0)
        assert job.hash()
        assert len(job.members()["pids"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode"), [("by_numbers", "shrink"), ("by_numbers", "replace"), ("under_trainer", "replace")]
)
def test_the_loss_of_an_image_and_its_mirror_falls_back_to_the_checkpoint(tmp_path, unbroken, held_port, kind, mode):
    keys = {"ZEROCAST_JOB_KEY": "a secret of the test's own", "MASTER_PORT": str(held_port.getsockname()[1])}
    with Script(tmp_path, kind, mode, words=["saves"]) as job:
        for node in range(2):
            place = ["--ranks=2", "--nnodes=2", "--node-rank", node, "--master-addr=127.0.0.1"]
            job.launch([COMMAND, "run", *place, *job.command], ENVIRONMENT | keys)
        job.run_for(10)
        for how in (signal.SIGSTOP, signal.SIGKILL):
            job.hit(1, how)
            job.hit(3, how)
        assert job.hash() == unbroken(kind, 4, keys='{"words": ["saves"]}')
        assert re.search(r"goes on after step \d+ with \d ranks, from /", job.output())


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_the_loss_of_one_node_of_two(tmp_path, unbroken, lost):
    if reason := why_not():
        pytest.skip(reason)
    with two_nodes() as nodes, Script(tmp_path, "by_numbers", "shrink") as job:
        for node in range(2):
            place = ["--ranks=2", "--nnodes=2", "--node-rank", node, "--master-addr", ADDRESSES[0]]
            job.launch([*nodes.on(node), COMMAND, "run", *place, *job.command], ENVIRONMENT | nodes.environment)
        job.run_for(5)
        nodes.set_link(lost, "down")
        job.launchers[lost].kill()
        assert job.hash(statuses=(0, -signal.SIGKILL)) == unbroken("by_numbers", 1)
        assert [(len(event["pids"]), event["checkpoint"]) for event in job.events("recover")] == [(2, None)]


@pytest.mark.slow
@pytest.mark.skipif(any(mark.args[0] for mark in test_pytorch_gpu.pytestmark), reason="needs the simulated GPU")
@pytest.mark.parametrize(
    ("mode", "how"), [("shrink", signal.SIGKILL), ("replace", signal.SIGKILL), ("shrink", signal.SIGSTOP)]
)
def test_on_the_simulated_gpu(tmp_path, mode, how):
    with Script(tmp_path, "by_numbers", "off", steps=10).start(2, test_pytorch_gpu.machine()) as job:
        unbroken = job.hash()
    shutil.rmtree(tmp_path / "last")
    with Script(tmp_path, "by_numbers", mode, steps=10).start(2, test_pytorch_gpu.machine()) as job:
        job.run_for(2)
        job.hit(0, how)
        assert job.hash() == unbroken
        assert job.events("recover")
        assert "simulated GPU of" not in job.output()


# Its epochs have 9 steps, and it saves after each seventh.
@pytest.mark.slow
@pytest.mark.parametrize(("step", "rank"), [(2, 1), (7, 0), (9, 1), (10, 0), (20, 0), (29, 1)])
def test_trainer_goes_on_with_the_same_weights_and_log(tmp_path, unbroken, step, rank):
    with Script(tmp_path, "under_trainer", "replace").start(2) as job:
        job.wait_until(lambda: job.steps() >= step)
        victim = job.members()["pids"][rank]
        time.sleep(0.03)
        hit(victim)
        assert job.hash() == unbroken("under_trainer", 2)
        assert victim not in job.members()["pids"]


@pytest.mark.slow
def test_trainer_cannot_shrink(tmp_path):
    command = Script(tmp_path, "under_trainer", "shrink").command
    assert "must be replace" in run(COMMAND, "run", *command, env=ENVIRONMENT, status=1).stderr


@pytest.mark.slow
def test_the_example(tmp_path):
    weights = []
    for ranks in (1, 3):
        script = [sys.executable, ROOT / "examples" / "recovery.py", TEXT, "--steps=60", "--out", tmp_path / str(ranks)]
        with Job(tmp_path) as job:
            job.launch([COMMAND, "run", f"--ranks={ranks + (ranks > 1)}", "--", *script], ENVIRONMENT)
            job.wait_until(lambda: "step 3\n" in job.output())
            if ranks > 1:
                os.kill(int(re.findall(r"process (\d+): step", job.output())[0]), signal.SIGKILL)
            assert job.statuses() == [0], job.output()
            assert re.search(rf"of {ranks}, process \d+: step 60", job.output())
        run(COMMAND, "checkpoint", "export", tmp_path / str(ranks), file := tmp_path / f"{ranks}.safetensors")
        weights.append(file.read_bytes())
    assert weights[0] == weights[1]
