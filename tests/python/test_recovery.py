"""A job of `zerocast train` that loses and gains ranks ends with the bits of an unbroken one."""

import functools
import json
import os
import random
import re
import signal
import time

import pytest
from nodes import ADDRESSES, two_nodes, why_not
from support import BUILD, COMMAND, TEXT, plan, run, sets, small_gpt2, train
from victims import Job, hit, ranks_of

STEPS = 80
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SIMULATED = BUILD / "tests" / "gpu" / "zerocast-sim"
EXACT = sets(
    "zerocast.reproducible=true",
    "train_batch_size=4",
    "train_micro_batch_size_per_gpu=1",
    "zero_optimization.param_persistence_threshold=0",
)
LAYOUTS = {
    **{f"stage {stage}": [f"zero_optimization.stage={stage}"] for stage in range(4)},
    "offload": ["zero_optimization={stage: 3, offload_optimizer: {device: 'cpu'}, offload_param: {device: 'cpu'}}"],
    "MiCS": ["zero_optimization={stage: 3, mics_shard_size: 2}"],
    "hpZ": ["zero_optimization={stage: 3, zero_hpz_partition_size: 2}"],
    "pipeline": ["zero_optimization.stage=3", "pipeline={stages: 2, schedule: 'zero-bubble'}"],
    "four stages": ["zero_optimization.stage=1", "pipeline.stages=4"],
}


class Training(Job):
    def __init__(self, folder, mode, *flags, program=COMMAND, device="cpu", steps=STEPS):
        super().__init__(folder)
        self.environment = None
        self.command = [program, "train", f"--device={device}", "--data", TEXT, f"--steps={steps}", *EXACT]
        self.command += [*sets(f"zerocast.recovery={mode}", "zerocast.timeout_s=2"), "--log-json", self.log, *flags]

    def start(self, ranks=4):
        self.launch([COMMAND, "run", "--ranks", ranks, "--", *self.command])
        self.run_for(1)
        return self

    def add(self, ranks, *flags):
        place = ["--ranks", ranks, "--join", self.members()["join"]]
        return self.launch([COMMAND, "run", *place, *self.command, *flags], self.environment)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ["--model", small_gpt2(tmp_path_factory.mktemp("model"), vocabulary=256)[0]]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), f"--steps={STEPS}", *EXACT)[-1]["weights_hash"]


@pytest.mark.parametrize("seed", [slow(0), 1, 2, *map(slow, range(3, 200))])
def test_kills_and_freezes_at_any_moment_change_no_bit(tmp_path, unbroken, seed):
    choices = random.Random(seed)
    mode, saves, grows = ("shrink", "replace")[seed % 2], seed % 3 == 0, seed % 4 == 2
    flags = sets(
        *choices.choice([*LAYOUTS.values()]), f"zerocast.checkpoint.background={choices.choice(['true', 'false'])}"
    )
    flags += ["--out", tmp_path / "out", "--save-every=2"] if saves else []
    with Training(tmp_path, mode, *flags).start() as job:
        began = time.monotonic()
        job.run_for(steps := choices.randrange(1, STEPS // 4))
        step_s = (time.monotonic() - began) / steps
        if grows:
            job.add(2)
        # The second comes while the ranks recover from the first, or soon after.
        for _ in range(choices.randint(1, 2)):
            time.sleep(choices.random() * choices.choice([1, 8]) * step_s)
            ranks = [pid for launcher in job.launchers for pid in ranks_of(launcher)]
            hit(choices.choice(ranks), choices.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP]))
        assert job.launchers[0].wait(120) == 0, job.output()
        assert {event["weights_hash"] for event in job.events("end")} == {unbroken}
        assert job.repeated_steps() <= 2 * len(job.events("recover"))
        assert not any(event["checkpoint"] for event in job.events("recover"))
    if saves:
        assert train(tmp_path, f"--steps={STEPS}", *EXACT, *flags[-3:], "--resume")[-1]["weights_hash"] == unbroken


@pytest.mark.parametrize("layout", ["stage 3", *(slow(f"stage {n}") for n in range(3))])
def test_a_job_goes_from_4_ranks_to_3_and_2_and_5(tmp_path, unbroken, layout):
    with Training(tmp_path, "shrink", *sets(*LAYOUTS[layout])).start() as job:
        for rank, size in [(0, 3), (2, 2)]:
            job.run_for(3)
            job.hit(rank)
            job.wait_for_size(size)
        job.add(3)
        assert job.hash() == unbroken
        assert [len(event["pids"]) for event in job.events("recover")] == [3, 2, 5]


@pytest.mark.parametrize(("mode", "size"), [("shrink", 3), slow("replace", 4)])
def test_a_rank_that_has_had_notice_hands_over_and_no_step_is_repeated(tmp_path, unbroken, mode, size):
    with Training(tmp_path, mode, "--config=zero3").start() as job:
        leaver = job.members()["pids"][0]
        hit(leaver, signal.SIGTERM)
        assert job.hash() == unbroken
        assert [event["step"] for event in job.events("step")] == [*range(1, STEPS + 1)]
        assert len(job.members()["pids"]) == size
        assert leaver not in job.members()["pids"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer={type: 'Muon'}"],
        ["optimizer={type: 'Lamb'}", "fp16={enabled: true, initial_scale_power: 20, loss_scale_window: 4}"],
        ["bf16={enabled: true, bf16_master_weights_and_grads: true}", "zerocast.eight_bit_moments=true"],
    ],
)
def test_other_optimizers_and_small_state_come_back(tmp_path, settings):
    unbroken = train(tmp_path, f"--steps={STEPS}", *EXACT, *sets(*settings))[-1]["weights_hash"]
    with Training(tmp_path, "shrink", *sets("zero_optimization.stage=3", *settings)).start() as job:
        job.run_for(10)
        job.hit(1)
        assert job.hash() == unbroken
        assert job.events("recover")


def test_notice_to_all_ranks_saves_and_stops(tmp_path):
    with Training(tmp_path, "shrink", "--out", tmp_path / "out", steps=10**6).start() as job:
        job.launchers[0].terminate()
        job.statuses()
        assert "is saved" in job.output()
        assert not job.events("recover")


def test_a_job_that_is_told_to_stop_waits_for_no_replacement(tmp_path):
    with Training(tmp_path, "replace", "--out", tmp_path / "out", steps=10**6) as job:
        job.command[:0] = ["sh", "-c", '[ "$ZEROCAST_JOIN" ] && echo slow to start && exec sleep 600; exec "$@"', "sh"]
        job.start(ranks=2).hit(1)
        job.wait_until(lambda: "slow to start" in job.output())
        job.launchers[0].terminate()
        assert job.statuses() != [0]
        assert "no new rank will come" in job.output()


@pytest.mark.slow
def test_a_rank_that_was_given_up_ends_when_it_wakes_and_writes_nothing(tmp_path, unbroken, held_port):
    """Without a launcher of ours, as under srun --no-kill."""
    place = {"WORLD_SIZE": "4", "MASTER_ADDR": "localhost", "MASTER_PORT": str(held_port.getsockname()[1] - 1)}
    with Training(tmp_path, "shrink", "--config=zero3", "--out", tmp_path / "out", "--save-every=1") as job:
        ranks = [job.launch(job.command, os.environ | place | {"RANK": str(rank)}) for rank in range(4)]
        job.run_for(3)
        ranks[0].send_signal(signal.SIGSTOP)
        job.wait_for_size(3)
        ranks[0].send_signal(signal.SIGCONT)
        assert job.hash(statuses=(0, 1)) == unbroken
        assert job.statuses() == [1, 0, 0, 0]
        assert re.search("given (this rank|it) up for lost", job.output())
    resumed = train(tmp_path, f"--steps={STEPS}", *EXACT, "--out", tmp_path / "out", "--resume")
    assert resumed[-1]["weights_hash"] == unbroken


def test_a_joiner_that_differs_is_refused_and_the_job_goes_on(tmp_path, model):
    with Training(tmp_path, "shrink", steps=10**6).start(ranks=2) as job:
        for flags, words in [(sets("gradient_clipping=0.25"), "another config"), (model, "another model")]:
            assert job.add(1, *flags).wait(60) != 0
            assert words in job.output()
        job.run_for(2)
        assert not job.events("recover")


@pytest.mark.slow
def test_a_fault_that_returns_at_one_step_ends_the_job(tmp_path):
    with Training(tmp_path, "shrink", "--model=small", *sets("train_batch_size=12"), steps=10**6).start() as job:
        for size in (3, 2):
            job.hit(0)
            job.wait_for_size(size)
        job.hit(0)
        assert job.statuses() == [1]
        assert "failed 3 times without getting past step" in job.output()


def test_survivors_without_room_say_what_they_lack(tmp_path):
    needs = plan("--model=tiny", "--ranks=2", "--config=zero3", *EXACT, *sets("zerocast.recovery=shrink"))
    limit = sets(f"zerocast.memory_limit={int(1.1 * needs['memory']['total']['device'])}")
    with Training(tmp_path, "shrink", "--config=zero3", *limit, steps=10**6).start(ranks=2) as job:
        job.hit(1)
        assert job.statuses() != [0]
        assert re.search(r"needs [\d.]+ MiB", job.output())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["zero_optimization={stage: 3, offload_optimizer: {device: 'nvme', nvme_path: '.'}}"], "cannot be nvme"),
        (["gradient_allreduce_op=sum"], "make it replace"),
    ],
)
def test_what_could_not_be_recovered_is_refused(settings, words):
    assert words in run(COMMAND, "train", "--data", TEXT, *sets("zerocast.recovery=shrink", *settings), status=2).stderr


def test_top_follows_a_new_rank_0_and_lists_the_recovery(tmp_path):
    with Training(tmp_path, "shrink", steps=10**6).start(ranks=2) as job:
        job.launch([COMMAND, "top", job.members()["monitor"]])
        job.wait_until(lambda: "2 ranks" in job.output().split("q quits")[0] and "q quits" in job.output())
        job.hit(0)
        job.wait_until(lambda: re.search(r"1 rank  1 recovery, [\d.]+% useful", job.output()))
        job.wait_until(lambda: re.search(r"after step \d+, 1 rank went on in [\d.]+ s: rank 0", job.output()))


def test_plan_counts_the_images_and_their_traffic():
    def of(nodes, mode):
        return plan("--model=7B", "--ranks=16", "--config=bf16", f"--nnodes={nodes}", f"--set=zerocast.recovery={mode}")

    off, shared, mirrored = of(2, "off"), of(1, "replace"), of(2, "replace")
    snapshot = 12 * off["parameters"] / 16
    assert shared["memory"]["recovery"] == pytest.approx(2 * snapshot, rel=0.01)
    assert mirrored["memory"]["total"]["host"] - off["memory"]["total"]["host"] == pytest.approx(4 * snapshot, rel=0.01)
    assert (shared["traffic"]["recovery"], mirrored["traffic"]["recovery"]) == (0, pytest.approx(snapshot, rel=0.01))


def test_a_job_that_is_not_there_cannot_be_joined():
    assert "names no job" in run(COMMAND, "run", "--join", "yesterday's", "true", status=2).stderr
    flags = ["--data", TEXT, *sets("zerocast.recovery=shrink"), "--join", f"2,ipc://@zc-job-test-{os.getpid()}"]
    assert "no rank of the job answers" in run(COMMAND, "train", "--device=cpu", *flags, status=1).stderr


# ---- Nodes ----

OF_NODES = (0, 1, 75)  # a launcher of which no rank has stayed to the end tells how its own went


class OnNodes(Training):
    """Parts of one machine, which a launcher calls nodes."""

    def start(self, nodes, port):
        self.environment = os.environ | {"ZEROCAST_JOB_KEY": "a secret of the test's own"}
        environment = self.environment | {"ZEROCAST_PORT": str(port)}
        for node in range(nodes):
            place = ["--nnodes", nodes, "--node-rank", node, "--master-addr=127.0.0.1"]
            self.launch([COMMAND, "run", "--ranks", 4 // nodes, *place, *self.command], environment)
        self.run_for(3)
        return self

    def start_on(self, nodes):
        """In namespaces, whose link can be cut."""
        for node in range(2):
            place = ["--ranks=2", "--nnodes=2", "--node-rank", node, "--master-addr", ADDRESSES[0]]
            self.launch([*nodes.on(node), COMMAND, "run", *place, *self.command], os.environ | nodes.environment)
        return self


@pytest.mark.parametrize("lost", [0, slow(1)])
@pytest.mark.parametrize("how", ["killed", slow("cut off")])
def test_the_loss_of_one_node_of_two(tmp_path, unbroken, lost, how):
    if reason := why_not():
        pytest.skip(reason)
    with two_nodes() as nodes, OnNodes(tmp_path, "shrink", "--config=zero3").start_on(nodes) as job:
        job.run_for(10)
        if how == "cut off":
            nodes.set_link(lost, "down")
        job.launchers[lost].kill()
        assert job.hash(statuses=(0, -signal.SIGKILL)) == unbroken
        assert [(len(event["pids"]), event["checkpoint"]) for event in job.events("recover")] == [(2, None)]
        assert job.repeated_steps() <= 2


@pytest.mark.parametrize("seed", [*map(slow, range(200))])
def test_a_node_killed_or_frozen_at_any_moment_changes_no_bit(tmp_path, unbroken, held_port, seed):
    choices = random.Random(seed)
    mode, saves, loses_a_third = ("shrink", "replace")[seed % 2], seed % 3 == 0, seed % 8 == 4
    saving = ["--out", tmp_path / "out", "--save-every=2"] if saves else []
    flags = [*sets(*choices.choice([*LAYOUTS.values()])), *saving]
    with OnNodes(tmp_path, mode, *flags).start(2, held_port.getsockname()[1]) as job:
        job.run_for(choices.randrange(STEPS // 4))
        time.sleep(choices.random() / 10)
        lost, left = choices.sample(job.launchers, 2)
        how = choices.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
        for pid in (lost.pid, *ranks_of(lost)):
            hit(pid, how)
        if mode == "replace":
            job.add(2)
        if loses_a_third:
            time.sleep(choices.random())
            hit(choices.choice(ranks_of(left)))
        status = left.wait(120)
        # Until a recovery ends, the survivors have the only copy of the node's state, and one of them is a minority.
        if status and loses_a_third:
            lacks = r"has the state of rank [\d, ]+, and there is no checkpoint"
            assert re.search(lacks + "|are silent and may be going on" * (how == signal.SIGSTOP), job.output())
            assert not job.events("end")
            return
        assert status == 0, job.output()
        assert {event["weights_hash"] for event in job.events("end")} == {unbroken}
        assert job.events("recover")
        if not loses_a_third:
            assert job.repeated_steps() <= 2 * len(job.events("recover"))
            assert not any(event["checkpoint"] for event in job.events("recover"))
    if saves:
        assert train(tmp_path, f"--steps={STEPS}", *EXACT, *saving, "--resume")[-1]["weights_hash"] == unbroken


@pytest.mark.slow
def test_of_two_halves_that_both_go_on_only_one_saves(tmp_path, unbroken):
    if reason := why_not():
        pytest.skip(reason)
    saving = ["--out", tmp_path / "out", "--save-every=10"]
    with two_nodes() as nodes, OnNodes(tmp_path, "shrink", "--config=zero3", *saving).start_on(nodes) as job:
        job.run_for(12)
        nodes.set_link(0, "down")
        assert sorted(job.statuses()) == [0, 1], job.output()
        assert len(job.events("recover")) == 2
        assert "have gone on with the job, and have saved to" in job.output()
        assert job.hash(statuses=(0, 1)) == unbroken
    assert train(tmp_path, f"--steps={STEPS}", *EXACT, *saving, "--resume")[-1]["weights_hash"] == unbroken


@pytest.mark.parametrize("saves", [slow(True), False])
def test_the_loss_of_an_image_and_its_mirror_falls_back_or_names_them(tmp_path, unbroken, held_port, saves):
    flags = ["--config=zero3", *(["--out", tmp_path / "out", "--save-every=5"] if saves else [])]
    with OnNodes(tmp_path, "shrink", *flags).start(2, held_port.getsockname()[1]) as job:
        job.run_for(12)
        pids = job.members()["pids"]
        for how in (signal.SIGSTOP, signal.SIGKILL):
            hit(pids[1], how)
            hit(pids[3], how)
        if saves:
            assert job.hash() == unbroken
            assert "global_step" in job.members()["checkpoint"]
        else:
            assert job.statuses() == [1, 1]
            assert "has the state of rank 1, 3, and there is no checkpoint" in job.output()


@pytest.mark.parametrize("seed", [*map(slow, range(24))])
def test_mirrors_outlast_a_kill_at_any_moment(tmp_path, unbroken, held_port, seed):
    choices = random.Random(seed)
    flags = sets(*choices.choice([*LAYOUTS.values()]))
    with OnNodes(tmp_path, ("replace", "shrink")[seed % 2], *flags).start(2, held_port.getsockname()[1]) as job:
        time.sleep(choices.random() / 5)
        job.hit(choices.randrange(4), choices.choice([signal.SIGKILL, signal.SIGSTOP]))
        assert job.hash(statuses=OF_NODES) == unbroken
        assert job.events("recover")


# ---- The simulated GPU ----

SIMULATED_STEPS = 24


@pytest.fixture(scope="module")
def unbroken_on_gpu(tmp_path_factory, model):
    if not SIMULATED.exists():
        pytest.skip("the simulated GPU needs the CUDA toolkit's headers")
    log = tmp_path_factory.mktemp("gpu") / "log.json"
    run(
        SIMULATED,
        "train",
        "--device=cuda",
        "--data",
        TEXT,
        *model,
        f"--steps={SIMULATED_STEPS}",
        *EXACT,
        "--log-json",
        log,
    )
    return json.loads(log.read_text().splitlines()[-1])["weights_hash"]


@pytest.mark.parametrize("seed", [1, slow(0), *map(slow, range(2, 200))])
def test_on_the_simulated_gpu(tmp_path, unbroken_on_gpu, model, held_port, seed):
    choices = random.Random(seed)
    flags = [*model, *sets(*choices.choice([*LAYOUTS.values()][:-1]), "zerocast.timeout_s=4")]
    options = {"program": SIMULATED, "device": "cuda", "steps": SIMULATED_STEPS}
    mode, has_nodes = ("shrink", "replace")[seed // 2 % 2], seed % 2
    with (OnNodes if has_nodes else Training)(tmp_path, mode, *flags, **options) as job:
        job.start(*((2, held_port.getsockname()[1]) if has_nodes else ()))
        job.run_for(choices.randrange(4))
        time.sleep(choices.random() / 10)
        job.hit(choices.randrange(4), signal.SIGSTOP if seed % 3 == 2 else signal.SIGKILL)
        assert job.hash(statuses=OF_NODES) == unbroken_on_gpu
        assert job.events("recover")
        assert "simulated GPU of" not in job.output()
