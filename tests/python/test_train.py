"""`zerocast train`: it learns, it repeats itself, and it refuses bad input."""

import json
import os
import resource
import statistics

import pytest
from support import COMMAND, TEXT, losses, run, sets, shared, train

PRECISIONS = {"fp32": [], "bf16": sets("bf16.enabled=true"), "fp16": sets("fp16.enabled=true")}


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("stage", range(4))
def test_tiny_learns_shakespeare(tmp_path, stage, precision):
    flags = ["--ranks", 2, "--steps", 200, *sets(f"zero_optimization.stage={stage}"), *PRECISIONS[precision]]
    last = statistics.mean(losses(train(tmp_path, *flags, data=shared("data/shakespeare.txt")))[-10:])
    print(f"stage {stage}, {precision}: {last:.3f}")
    assert last <= 2.5


@pytest.mark.slow
def test_a_longer_run_learns_more_than_letter_pairs(tmp_path):
    events = train(tmp_path, "--ranks", 2, "--steps", 700, "--config", "zero3", data=shared("data/shakespeare.txt"))
    last = statistics.mean(losses(events)[-10:])
    print(f"700 steps: {last:.3f}")
    assert last < 2.3


def reproducible_run(folder, precision, ranks, stage, bucket, seed=0):
    settings = sets(
        "zerocast.reproducible=true",
        f"zerocast.shortcuts={ranks % 2 == 1}",
        "train_batch_size=24",
        "train_micro_batch_size_per_gpu=2",
        f"zero_optimization={{stage: {stage}, reduce_bucket_size: {bucket}}}",
        "zero_optimization={stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0}",
    )
    events = train(folder, "--ranks", ranks, "--steps", 2, "--seed", seed, *settings, *PRECISIONS[precision])
    return events[-1]["weights_hash"], *((event["loss"], event["grad_norm"]) for event in events[1:-1])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("every_layout", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_reproducible_runs_have_one_hash(tmp_path, precision, every_layout):
    layouts = [(1, 0, 1e9), (2, 3, 1), (3, 1, 1), (4, 2, 1e9)]
    if every_layout:
        layouts = [(ranks, stage, bucket) for ranks in (1, 2, 3, 4) for stage in range(4) for bucket in (1, 1e9)]
    results = {reproducible_run(tmp_path, precision, *layout) for layout in layouts}
    assert len(results) == 1
    assert reproducible_run(tmp_path, precision, 2, 2, 1e9, seed=1)[0] != results.pop()[0]


def test_tuning_keys_change_no_bit(tmp_path):
    tunings = ["overlap_comm: true", "contiguous_gradients: false, reduce_scatter: false", "reduce_bucket_size: 1000"]
    runs = [
        train(tmp_path, "--ranks=2", "--steps=2", *sets(f"zero_optimization={{stage: 2, {keys}}}")) for keys in tunings
    ]
    assert len({events[-1]["weights_hash"] for events in runs}) == 1


def test_the_log_and_the_screen(tmp_path):
    log = tmp_path / "log.json"
    flags = ["--data", "/dev/stdin", "--ranks=2", "--steps=3", "--log-json", log, *sets("steps_per_print=2")]
    done = run(COMMAND, "train", *flags, input=TEXT.read_text())
    start, *steps, end = map(json.loads, log.read_text().splitlines())
    assert (start["event"], len(set(start["pids"])), start["monitor"][:6]) == ("start", 2, "ipc://")
    assert [(step["step"], step["lr"]) for step in steps] == [(1, 0.001), (2, 0.001), (3, 0.001)]
    assert all(step["grad_norm"] > 0 and step["step_ms"] > 0 for step in steps)
    assert all(words in done.stdout for words in ("step 3/3", "tokens/s", "left", "sample", end["weights_hash"]))
    assert not any(ord(letter) < 32 and letter not in "\n\t" for letter in done.stdout)
    assert done.stderr == "zerocast: step 2, 0 skipped, lr 0.001\n"


def test_train_takes_its_ranks_from_a_launcher(tmp_path):
    done = run(COMMAND, "run", "--ranks", 3, "--", COMMAND, "train", "--data", TEXT, "--steps", 1)
    assert done.stdout.count("on 3 ranks") == 1


def test_a_run_that_only_skips_fails():
    done = run(
        COMMAND,
        "train",
        "--data",
        TEXT,
        "--ranks=2",
        "--steps=2",
        *sets("fp16={enabled: true, loss_scale: 1e30}"),
        status=1,
    )
    assert "step 1 was skipped" in done.stderr
    assert "all 2 steps were skipped" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data", "absent.txt"], "absent.txt: No such file"),
        (["--data", "empty.txt"], "is empty"),
        (["--data", "short.txt"], "has 5 bytes, and one sample takes 129"),
        (["--data", "."], "Is a directory"),
        (["--model", "huge\033[2J"], '"huge?[2J"; the models are tiny, small'),
        (["--steps", "-1"], '--steps is "-1"'),
        (["--ranks", "two"], '--ranks is "two"'),
        (["--steps"], "needs a value"),
        (["--ste=1"], 'does not take "--ste=1"'),
        (["-x"], 'does not take "-x"'),
        (["stray"], 'does not take "stray"'),
        (["--resume=1"], "takes no value"),
        (["--frobnicate"], "--frobnicate"),
        (["--device", "tpu"], "tpu"),
        (["--resume"], "need a folder"),
        (["--out", "long.txt"], "long.txt is no folder"),
        (["--model", "."], "config.json: No such file"),
        (["--set", "stage"], "KEY=VALUE"),
        (["--config", "zero4"], "the presets are zero1"),
        (["--config", "rlhf-eval"], "needs an optimizer"),
        (["--data", "long.txt", "--log-json", "./long.txt"], "would overwrite"),
        (["--log-json", "no/folder.json"], "no/folder.json"),
        (sets("zero_optimization.stage=4"), "stage is 4; it must be a whole number from 0 to 3"),
        (["--ranks=3", *sets("train_batch_size=16")], "16 is not train_micro_batch_size_per_gpu 5 x"),
        (["--ranks=2", *sets("zerocast.memory_limit=1MiB")], "memory_limit is 1.0 MiB"),
        (["--ranks=2", *sets("train_micro_batch_size_per_gpu=1e8")], "for activations"),
        (["--model=xl", "--ranks=16", *sets("bf16.enabled=true")], "16 ranks of this node need 39"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(tmp_path, flags, words):
    for name, size in {"empty": 0, "short": 5, "long": 500}.items():
        (tmp_path / f"{name}.txt").write_text("x" * size)
    done = run(COMMAND, "train", "--data", TEXT, *flags, status=2, cwd=tmp_path)
    assert done.stderr.count(words) == 1, done.stderr
    assert not done.stdout
    assert os.path.getsize(tmp_path / "long.txt") == 500


@pytest.mark.parametrize("mebibytes", [1, 3])
def test_too_little_shared_memory_exits_with_2(mebibytes):
    def limit_shared_memory():
        resource.setrlimit(resource.RLIMIT_FSIZE, (mebibytes << 20,) * 2)

    done = run(COMMAND, "train", "--data", TEXT, "--ranks=2", status=2, preexec_fn=limit_shared_memory)
    assert "MiB of shared memory" in done.stderr
