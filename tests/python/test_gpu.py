"""The CUDA and NCCL code on the simulated GPU of tests/gpu/sim, and the proof that the simulator sees faults."""

import json
import os
import re
import shlex

import numpy
import pytest
from support import BUILD, COMMAND, ROOT, TEXT, losses, run, sets, small_gpt2, train
from victims import Job

PROGRAMS = BUILD / "tests" / "gpu"
CHECKS, TRAINER, PROBE = (PROGRAMS / f"{name}-sim" for name in ("gpu-checks", "zerocast", "gpt2-probe"))
pytestmark = pytest.mark.skipif(not CHECKS.exists(), reason="the simulated GPU needs the CUDA toolkit's headers")
TRAIN = [TRAINER, "train", "--data", TEXT, "--device=cuda", *sets("train_micro_batch_size_per_gpu=1")]


@pytest.fixture(autouse=True)
def _work_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def machine(**settings):
    return os.environ | {f"ZC_SIM_{name.upper()}": str(value) for name, value in settings.items()}


def on(ranks, *command, status=0, **settings):
    return run(COMMAND, "run", "--ranks", ranks, "--", *command, status=status, env=machine(**settings), timeout=1800)


def test_kernels_give_the_bits_of_their_plain_twins():
    assert not on(1, CHECKS, "cuda", "kernels").stderr


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_groups_and_transfers(ranks):
    assert not on(ranks, CHECKS, "cuda", "collectives").stderr


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("seeds", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_every_stage_matches_the_reference(ranks, seeds):
    assert not on(ranks, CHECKS, "cuda", "training", ranks * seeds, seeds, seed=ranks).stderr


@pytest.mark.parametrize(
    ("ranks", "first", "seeds"),
    [
        (2, 0, 10),
        (3, 10, 5),
        *(pytest.param(2 + n // 7 + n // 9, 1000 * n, 1000, marks=pytest.mark.slow) for n in range(10)),
    ],
)
def test_ranks_may_leave_the_schedule_and_make_collectives_of_their_own(ranks, first, seeds):
    # The check for races remembers every stream of a process, and each run makes new ones.
    for start in range(first, first + seeds, 10):
        assert not on(ranks, CHECKS, "cuda", "strays", start, min(seeds, 10), seed=start).stderr


def test_a_backlog_of_collectives_ends_while_the_other_hosts_wait_for_a_vote():
    # With this seed, one rank awaits its stream behind hundreds of tiny collectives.
    assert not on(4, CHECKS, "cuda", "training", 813, 1, seed=4).stderr


def test_training_matches_when_no_stream_runs_unless_awaited():
    assert not on(1, CHECKS, "cuda", "training", 0, 3, lazy=1).stderr


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(1, 2), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, 6), (2, 1), (3, 4)])]
)
def test_offload_and_checkpoints_change_no_bit(ranks, seeds):
    assert not on(ranks, CHECKS, "cuda", "offload", ranks * seeds, seeds, seed=ranks).stderr


@pytest.mark.parametrize(
    ("ranks", "seeds"), [(2, 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, 4), (4, 4), (6, 20)])]
)
def test_pipelines_change_no_bit(ranks, seeds):
    assert not on(ranks, CHECKS, "cuda", "pipelines", ranks * seeds, seeds, seed=ranks).stderr


@pytest.mark.parametrize("kind", range(4), ids=["whole", "muon", "small-muon", "element-wise"])
@pytest.mark.parametrize(
    ("ranks", "layouts"), [(2, 2), *(pytest.param(ranks, 5, marks=pytest.mark.slow) for ranks in (1, 3, 4))]
)
def test_optimizers_match_plain_loops_with_the_same_bits_on_any_layout(kind, ranks, layouts):
    assert not on(ranks, CHECKS, "cuda", "optimizers", kind, layouts, seed=ranks, lazy=int(ranks == 1)).stderr


def test_reproducible_gives_the_cpus_bits_on_any_layout():
    runs = [on(ranks, CHECKS, device, "digest") for ranks, device in [(1, "cpu"), (1, "cuda"), (3, "cuda")]]
    digests = [digest for done in runs for digest in done.stdout.split()]
    assert digests == digests[:1] * 12


@pytest.mark.slow
def test_the_ways_to_save_traffic_give_the_cpus_bits():
    on_cpu, on_gpu = (on(4, CHECKS, device, "digest", "traffic").stdout.split() for device in ("cpu", "cuda"))
    assert on_gpu == on_cpu
    plain, mics, _, zero_plus_plus, top_k = on_gpu
    assert plain == mics
    assert len({plain, zero_plus_plus, top_k}) == 3


def probe(folder, device, ranks, steps, config, program=PROBE, **settings):
    """Its losses, first gradients and final logits."""
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}} | config
    printed = on(ranks, program, json.dumps(config), TEXT, steps, folder, device, **settings).stdout.split()
    files = [*sorted(folder.glob("*.grad")), folder / "logits"]
    return [numpy.array(printed, float), *(numpy.fromfile(file, numpy.float32) for file in files)]


def worst_error(found, expected):
    return max(
        numpy.nan_to_num(numpy.linalg.norm(a - b) / numpy.linalg.norm(b), nan=1)
        for a, b in zip(found, expected, strict=True)
    )


STAGE_3 = {"zero_optimization": {"stage": 3, "param_persistence_threshold": 0, "max_reuse_distance": 0}}


@pytest.mark.parametrize(
    ("ranks", "steps", "config", "fused", "limit"),
    [
        (2, 3, STAGE_3, 1, 1e-4),
        (1, 1, {"gradient_accumulation_steps": 5}, 0, 1e-4),
        (
            1,
            1,
            {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": True}, "communication_data_type": "fp32"},
            1,
            0.03,
        ),
        (2, 2, STAGE_3 | {"fp16": {"enabled": True, "loss_scale": 256}}, 0, 0.005),
    ],
)
def test_the_trainer_gives_the_cpus_losses_gradients_and_logits(tmp_path, ranks, steps, config, fused, limit):
    expected = probe(tmp_path, "cpu", ranks, steps, config)
    assert worst_error(probe(tmp_path, "cuda", ranks, steps, config, fused_gelu=fused), expected) <= limit


def test_the_trainer_takes_a_vocabulary_of_any_size(tmp_path):
    model, tokens = small_gpt2(tmp_path, vocabulary=301)
    flags = ["--model", model, "--steps=3", *sets("optimizer.type=SGD", "optimizer.params.lr=0.5")]
    run(TRAINER, "train", "--device=cuda", "--data", tokens, "--log-json=gpu.json", *flags)
    on_gpu = losses(map(json.loads, (tmp_path / "gpu.json").read_text().splitlines()))
    assert on_gpu == pytest.approx(losses(train(tmp_path, *flags, data=tokens)), rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, ["pipeline={stages: 2, schedule: 'zero-bubble', partition: 'time'}"]),
        (
            4,
            [
                "pipeline={stages: 2, schedule: 'interleaved'}",
                "zero_optimization.stage=3",
                "zerocast.recompute={ratio: 0.7, offload: true}",
            ],
        ),
    ],
)
def test_the_trainers_pipeline_gives_the_bits_of_one_gpu(tmp_path, ranks, settings):
    model, _ = small_gpt2(tmp_path, vocabulary=256)
    flags = [
        "--model",
        model,
        "--steps=2",
        *sets("zerocast.reproducible=true", "train_batch_size=6", "bf16.enabled=true"),
    ]
    outputs = [run(*TRAIN, *flags, *more).stdout for more in ([], ["--ranks", ranks, *sets(*settings)])]
    assert len({re.search(r"weights_hash \w+", output)[0] for output in outputs}) == 1


THROUGH_WINDOW = ["--config=zero3", "--ranks=2", "--steps=2", *sets("zerocast.copy_engine_gathers=always")]
THROUGH_WINDOW += sets("zero_optimization.param_persistence_threshold=0")


def test_the_copy_engines_change_no_bit_where_they_are_or_are_not(tmp_path):
    model, _ = small_gpt2(tmp_path, vocabulary=256)
    flags = [*TRAIN, *THROUGH_WINDOW, "--model", model]
    runs = [run(*flags, env=machine(**settings)) for settings in ({}, {"peer_access": 0}, {"nccl": 23007})]
    assert len({re.search(r"weights_hash \w+", done.stdout)[0] for done in runs}) == 1
    assert ["copy_engine_gathers is without effect" in done.stderr for done in runs] == [False, False, True]


def test_a_window_that_nccl_refuses_names_the_cure():
    done = run(*TRAIN, *THROUGH_WINDOW, status=1, env=machine(fault="window:1:1"))
    assert "set zerocast.copy_engine_gathers to never" in done.stderr
    assert "simulated GPU of" not in done.stderr


def test_only_the_switch_rounds_a_nodes_sum(tmp_path):
    config = STAGE_3 | {"bf16": {"enabled": True}}
    exact = probe(tmp_path, "cuda", 2, 1, config)
    in_switch = probe(tmp_path, "cuda", 2, 1, config | {"zerocast": {"in_switch_reduction": True}})
    assert 0 < worst_error(in_switch[1:-1], exact[1:-1]) < 2**-8


def test_the_example_learns():
    assert on(2, PROGRAMS / "example-sim").stdout.count("are -1.00, 0.00, 1.00") == 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("sticky:1:30", "the GPU"),
        ("sticky:0:90", "the GPU"),
        ("async:2:1", "NCCL failed on rank 2"),
        ("async:1:400", "NCCL failed on rank 1"),
        ("stall:1:60", "op_timeout_s"),
    ],
)
@pytest.mark.alone
def test_a_fault_ends_every_rank_with_a_clear_error(fault, words):
    script = '"$@"; echo "rank $RANK ended with $?"'
    flags = ["--config=zero3", "--steps=50", *sets("zerocast.op_timeout_s=8")]
    done = on(3, "sh", "-c", script, "sh", *TRAIN, *flags, fault=fault)
    assert done.stdout.count("ended with 1") == 3
    assert words in done.stderr
    assert "simulated GPU of" not in done.stderr


@pytest.mark.parametrize("nth", range(3, 12))
def test_each_allocation_may_fail(nth):
    done = run(
        *TRAIN, "--ranks=2", "--steps=1", *sets("bf16.enabled=true"), status=None, env=machine(fault=f"oom:1:{nth}")
    )
    assert done.returncode in (1, 2)
    assert re.search("refused .* of memory|out of memory", done.stderr)
    assert "simulated GPU of" not in done.stderr


@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ({"driver": 0}, [], "no NVIDIA driver"),
        ({"driver": 11040}, [], "too old; it supports CUDA 11.4"),
        ({"gpus": 0}, [], "no GPU"),
        ({"gpus": 2}, ["--ranks=3"], "3 ranks on this node, and 2 GPUs"),
        ({"gpus": 2}, ["--device=cuda:2"], "there is no cuda:2"),
        ({"mebibytes": 1000}, ["--model=wide", "--ranks=4"], "needs 1.3 GiB of device memory"),
        ({"mebibytes": 1000}, ["--model=wide", "--ranks=4"], "zero_optimization.stage = 1 would fit"),
        ({"mebibytes": 40}, [], "for activations"),
        ({}, sets("zerocast.transport=shm"), "ranks on cuda use nccl"),
    ],
)
def test_an_unusable_gpu_exits_with_2(settings, flags, words):
    assert words in run(*TRAIN, *flags, status=2, env=machine(**settings)).stderr


@pytest.mark.parametrize(("gpus", "backend"), [(0, "cpu/shm"), (1, "cpu/shm"), (2, "cuda/nccl")])
def test_auto_takes_gpus_when_there_are_enough(gpus, backend):
    done = run(*TRAIN, "--device=auto", "--ranks=2", "--steps=1", env=machine(gpus=gpus))
    assert backend in done.stdout
    assert ("runs on the CPU" in done.stderr) == (gpus == 1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("touch", "the host touched device memory"),
        ("unrecorded", "never recorded"),
        ("pageable", "pageable"),
        ("cycle", "a wait cycle"),
        ("mismatch", "mismatched collectives"),
        ("allocation", "with a collective in flight"),
    ],
)
def test_the_simulator_reports(mistake, words):
    assert words in on(2, CHECKS, "cuda", "mistake", mistake, status=1).stderr


@pytest.mark.parametrize(
    ("seed", "nth", "words"),
    [
        pytest.param(0, 22, "mismatched collectives", id="unlike sizes"),
        pytest.param(0, 21, "differs from the reference", id="like reductions"),
        pytest.param(0, 112, "differs from the reference", id="like reductions of a later step"),
        pytest.param(1, 455, "saw different weights", id="like gathers"),
    ],
)
def test_swapping_two_collectives_on_one_rank_fails(seed, nth, words):
    """A change to the order of collectives moves these places."""
    assert words in on(2, CHECKS, "cuda", "training", seed, 1, status=1, fault=f"swap:1:{nth}").stderr


WAIT_CALLS = (
    r"cudaStreamWaitEvent|cudaEventSynchronize|[\w>-]+->wait|zc_wait|zc_caller_follows|zc_streams_join|await_on_host"
)
WAIT = re.compile(rf"(?<!^void )(?<!^static void )\b({WAIT_CALLS})\(", re.M)
ONLY_ON_CPUS = "only CPU ranks add up gradients on the stream of collectives"
COVERED = "in the toy's order of work, a later wait covers it"
# By the function that they are in, and the start of their line.
UNSEEN_WAITS = {
    ("add_locally", "zc_wait(context->streams.kernels, self->last"): ONLY_ON_CPUS,
    ("collect_squares", "zc_wait("): ONLY_ON_CPUS,
    ("mirror_piece", "zc_wait("): "only CPU ranks send an image from where it lies",
    ("zc_snapshotter_mirror", "zc_wait("): "only a kill before a late copy ends would show it",
    ("end_rounds", "zc_wait("): "it matters only to the CPU's kernels, which the check for races does not see",
    ("bring_sum_home", "zc_wait("): COVERED,
    ("take_stored", "zc_wait("): COVERED,
    ("fill_buffer", "zc_wait("): COVERED,
    ("zc_swap_copy", "zc_wait("): COVERED,
    (
        "zc_cuda_await_collectives_now",
        "cudaStreamWaitEvent(",
    ): "it takes about a hundred runs to allocate at that moment",
}


def wait_as_case(path, match):
    before = match.string[: match.start()]
    function = re.findall(r"^\w[\w *]*?(\w+)\(", before, re.M)[-1]
    marks = [
        pytest.mark.skip(reason=reason)
        for (name, start), reason in UNSEEN_WAITS.items()
        if name == function and match.string.startswith(start, match.start())
    ]
    return pytest.param(path, match.span(), id=f"{path.relative_to(ROOT)}:{before.count(chr(10)) + 1}", marks=marks)


WAITS = [
    wait_as_case(path, match)
    for folder in ("gpu", "transport", "actors", "engine", "trainer")
    for path in sorted((ROOT / folder).rglob("*.c"))
    for match in WAIT.finditer(path.read_text())
]


def build_without(path, span, program, folder):
    """The program again, with one call in one file turned into nothing."""
    text = path.read_text()
    nothing = "static int NOTHING(const void *first, ...) { return 0; }"
    (folder / "mutant.c").write_text(f"{nothing}\n{text[: span[0]]}NOTHING({text[span[1] :]}")
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    compile_words = shlex.split(
        next(entry["command"] for entry in commands if (BUILD / entry["file"]).resolve() == path)
    )
    run(
        *compile_words[: compile_words.index("-MD")],
        "-w",
        "-O0",
        "-c",
        folder / "mutant.c",
        "-o",
        folder / "mutant.o",
        cwd=BUILD,
    )
    link = shlex.split(run("ninja", "-t", "commands", "-s", program.relative_to(BUILD), cwd=BUILD).stdout)
    link[link.index("-o") + 1] = folder / "mutant"
    run(link[0], folder / "mutant.o", *link[1:], cwd=BUILD)
    return folder / "mutant"


# How the checks say that they met a race or wrong values. A crash or a refusal does not count.
SIGNS = "a race|no one launch order|from the reference|saw different weights|changed the result|not what was written"
SIGNS += "|differs from plain loops|depend on the layout"
ROUNDS = [(2, "strays", 6), (2, "training", 2), (2, "offload", 1), (2, "pipelines", 2)]


def take_snapshots(program, folder, port, seed):
    """On two nodes. Returns the statuses, and what was printed."""
    keys = {"ZEROCAST_JOB_KEY": "a secret of the test's own", "ZEROCAST_PORT": str(port.getsockname()[1])}
    with Job(folder) as job:
        for node in range(2):
            place = ["--ranks=1", "--nnodes=2", "--node-rank", node, "--master-addr=127.0.0.1"]
            job.launch([COMMAND, "run", *place, program, "cuda", "snapshots", 0, 6], machine(seed=seed) | keys)
        return job.statuses(), job.output()


def test_snapshots_and_their_mirrors_race_with_nothing(tmp_path, held_port):
    statuses, printed = take_snapshots(CHECKS, tmp_path, held_port, 0)
    assert statuses == [0, 0], printed


def checks_for(path):
    if path.stem == "mesh":
        yield 0, 2, ("collectives",)
    for turn in range(8):
        if path.stem != "rounds":  # which only optimizers of whole tensors reach
            yield from ((turn, ranks, (check, turn * seeds, seeds)) for ranks, check, seeds in ROUNDS)
        yield turn, 2, ("optimizers", turn % 4, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "span"), WAITS)
def test_removing_any_one_wait_fails(tmp_path, held_port, path, span):
    if "trainer" in path.parts:
        config = {"gradient_accumulation_steps": 5}
        found = probe(tmp_path, "cuda", 1, 1, config, build_without(path, span, PROBE, tmp_path))
        assert worst_error(found, probe(tmp_path, "cpu", 1, 1, config)) > 0.01
        return
    if "cluster" in path.parts:  # the wait of CPU ranks for their network
        mutant = build_without(path, span, BUILD / "tests" / "transport", tmp_path)
        assert "[  FAILED  ]" in run(mutant, "every_collective_works_between_nodes", status=1).stdout
        return
    mutant = build_without(path, span, CHECKS, tmp_path)
    if path.stem == "snapshot":
        assert any(re.search(SIGNS, take_snapshots(mutant, tmp_path, held_port, seed)[1]) for seed in range(4))
        return
    runs = (on(ranks, mutant, "cuda", *check, status=None, seed=turn // 4) for turn, ranks, check in checks_for(path))
    assert any(re.search(SIGNS, done.stderr) for done in runs)


@pytest.mark.slow
def test_the_runtimes_kernels_spill_no_registers():
    command = shlex.split(run("ninja", "-t", "commands", "-s", "kernels.cu.o", cwd=BUILD).stdout)
    command[command.index("-o") + 1] = command[command.index("-MF") + 1] = os.devnull
    spills = re.findall(r"(\d+) bytes spill stores", run(*command, "--resource-usage", cwd=BUILD).stderr)
    assert len(spills) >= 7
    assert set(spills) == {"0"}
