"""The cluster model: its times against arithmetic, its counts against `plan`, and its calls against the package's."""

import argparse
import json
import os
import sys

import cluster_model_runs
import pytest
from cluster_model_runs import PROGRAM
from support import ROOT, plan, run, sets

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="the cluster model needs the CUDA toolkit's headers")

# The reference cluster. They stand here a second time, so that a slip in the model's own shows.
DEVICE, HOST, HOST_LINK, NODE_LINK, NIC = 3000e9, 40e9, 25e9, 360e9, 45e9
LAUNCH, HOP, NEAR, FAR = 20e-6, 5e-6, 50e-6, 100e-6
BYTES = 900e6  # that each small case moves
KERNEL, GATHER = BYTES / DEVICE, 7 / 8 * BYTES / NODE_LINK

LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
MODELS = {
    "1B": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336},
    "tiny": LLAMA | {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100},
}
MODELS["tiny"] |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS["tiny-tied"] = MODELS["tiny"] | {"tie_word_embeddings": True}
ZERO = "zero_optimization"
SHARD_MATRICES = f"{ZERO}.stage3_param_persistence_threshold=40"  # of `tiny`, whose norms then stay whole
NO_REUSE = f"{ZERO}.stage3_max_reuse_distance=0"
TWICE = "gradient_accumulation_steps=2"
OFFLOAD = f"{ZERO}.offload_optimizer.device=cpu"


def simulate(*flags):
    return json.loads(run(PROGRAM, *flags).stdout)


@pytest.mark.parametrize(
    ("case", "ranks", "seconds", "launches", "nic_bytes"),
    [
        # The second launch is hidden behind the first kernel.
        ("kernels-in-turn", 1, LAUNCH + 2 * KERNEL, 0, 0),
        # A copy reads and writes. The memory is busy from the first launch on, and has three passes to make.
        ("kernels-together", 1, LAUNCH + 3 * KERNEL, 0, 0),
        ("event", 1, LAUNCH + BYTES / HOST_LINK + KERNEL, 0, 0),
        ("uploads-together", 1, LAUNCH + 2 * BYTES / HOST_LINK, 0, 0),
        # Each way has its own link, but both need the host's memory. Each has one launch's time to itself.
        ("both-ways", 1, 3 * LAUNCH + 2 * (BYTES - LAUNCH * HOST_LINK) / HOST, 0, 0),
        ("host-copy", 1, 2 * BYTES / HOST, 0, 0),
        ("all-gather", 8, LAUNCH + 3 * HOP + GATHER, 1, 0),
        ("all-reduce", 8, LAUNCH + 3 * HOP + 2 * GATHER, 1, 0),
        # Eight rings share the bytes, and each has its own NIC.
        ("all-gather", 64, LAUNCH + 6 * HOP + 63 / 64 * BYTES / 8 / NIC, 1, 63 / 64 * BYTES / 8),
        ("exchange", 8, LAUNCH + HOP + GATHER, 1, 0),
        ("exchange", 64, LAUNCH + HOP + 56 / 64 * BYTES / NIC, 1, 56 / 64 * BYTES),
        ("late-all-gather", 8, 1 + LAUNCH + 3 * HOP + GATHER, 1, 0),
        ("late-exchange", 8, 1 + LAUNCH + HOP + GATHER, 1, 0),
        ("group", 8, LAUNCH + 3 * HOP + 2 * GATHER, 1, 0),
        # They take turns, so each has its own latency. On two communicators they share the link.
        ("one-communicator", 8, LAUNCH + 2 * (3 * HOP + GATHER), 2, 0),
        ("two-communicators", 8, LAUNCH + 3 * HOP + 2 * GATHER, 2, 0),
        # The gather reads and writes memory at its link's speed, and the kernel has the rest. A second follows.
        ("kernel-under-gather", 8, 2 * LAUNCH + BYTES / (DEVICE - 2 * NODE_LINK) + 1, 1, 0),
        ("messages", 16, 14 * NEAR + 2 * FAR, 0, 0),
    ],
)
def test_a_small_case_takes_what_arithmetic_says(case, ranks, seconds, launches, nic_bytes):
    found = simulate("--case", case, "--ranks", ranks)
    assert found == pytest.approx({"seconds": seconds, "launches": launches, "nic_bytes": nic_bytes}, abs=1e-8)


def test_a_collective_that_a_rank_misses_is_reported():
    assert "7 of its 8 ranks have not ended" in run(PROGRAM, "--case=missing-rank", status=1).stderr


@pytest.mark.parametrize(("model", "seconds", "parameters"), [("1B", 0.076, 1235814400), ("8B", 0.440, 8030261248)])
def test_the_models_are_the_published_ones(model, seconds, parameters):
    found = simulate("--model", model)
    assert found["parameters"] == parameters
    assert found["alone_s"] == pytest.approx(seconds, rel=0.01)


def test_a_step_on_one_gpu_adds_its_passes_over_memory():
    """With nothing else to pay for, and no product that leaves bandwidth over, it does not matter what overlaps."""
    free = ["launch", "cuda_call", "own_message", "wake_up", "package_call", "nonblocking_launch"]
    costs = [*(f"--cost={name}=1e-7" for name in free), "--cost=product_bandwidth_share=1"]
    found = simulate("--model=1B", "--ranks=1", *sets(f"{ZERO}.stage=2"), *costs)
    # Bytes a parameter: the copy of its gradient, that into the fp32 sum, and AdamW with the cast.
    passes = (2 + 2) + (2 + 4) + (4 + 3 * 8 + 2)
    assert found["step_s"] - found["alone_s"] == pytest.approx(passes * found["parameters"] / DEVICE, rel=0.01)


@pytest.mark.parametrize(
    ("ranks", "cost", "settings", "seconds"),
    [
        (4, "node_link=1e9", [], lambda found: 2 * 3 / 4 * 2 * found["parameters"] / 1e9),
        # After a node's own sum, half of its ranks hold the other node's parts, and send all that they hold.
        (16, "nic=1e9", [], lambda found: (15 / 16 + 1) * 2 * found["parameters"] / 8 / 1e9),
        # Down go the fp32 sums, the CPU makes AdamW's pass, and up go the bf16 weights.
        (2, "host_memory=1e9", [OFFLOAD], lambda found: (4 + 30 + 2) * found["parameters"] / 2 / 1e9),
    ],
    ids=["node_link", "nic", "host_memory"],
)
def test_a_slow_resource_sets_the_time_of_a_step(ranks, cost, settings, seconds):
    flags = ["--model=1B", "--layers=2", f"--ranks={ranks}", f"--cost={cost}", *sets(f"{ZERO}.stage=2", *settings)]
    found = simulate(*flags)
    assert seconds(found) <= found["step_s"] <= 1.02 * seconds(found) + found["alone_s"]


def test_a_run_is_the_same_each_time_and_its_steps_are_steady(tmp_path):
    job = ["--model=1B", "--layers=4", "--ranks=16"]
    first, second = (simulate(*job, "--trace", tmp_path / name) for name in "ab")
    assert first == second
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()
    later = simulate(*job, "--warm-up=4", "--steps=2")
    for name in ("step_s", "launches", "votes", "nic_bytes"):
        assert later[name] == pytest.approx(first[name], rel=0.001)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "layers", "ranks", "settings"),
    [
        ("8B", 32, 8, []),
        ("1B", 16, 8, cluster_model_runs.CONFIGS["auto"]),
        ("8B", 6, 16, [TWICE]),
        ("8B", 6, 4, [TWICE, NO_REUSE]),
        ("8B", 6, 4, [f"{ZERO}.stage3_prefetch_bucket_size=1e9"]),
        ("1B", 4, 1, []),
        *(("1B", 3, 4, [f"{ZERO}.stage={stage}", *more]) for stage in range(3) for more in ([], [TWICE])),
        ("1B", 3, 4, [f"{ZERO}.stage=1", TWICE, "zerocast.reproducible=true"]),
        ("1B", 3, 4, [TWICE, "zerocast.hold_gradients=true"]),
        ("1B", 3, 4, [TWICE, "zerocast.reshard_after_forward=false"]),
        ("1B", 3, 4, [TWICE, OFFLOAD, f"{ZERO}.offload_param.device=cpu"]),
        ("1B", 3, 4, [OFFLOAD, f"{ZERO}.offload_optimizer.pin_memory=false"]),
        ("1B", 3, 4, ["optimizer.type=Lamb"]),
        ("1B", 3, 4, ["optimizer.type=Lamb", OFFLOAD]),
        ("1B", 3, 4, [f"{ZERO}.mics_shard_size=2"]),
        ("1B", 6, 4, [f"{ZERO}.zero_hpz_partition_size=2", TWICE]),
        ("1B", 3, 4, [f"{ZERO}.zero_quantized_weights=true", f"{ZERO}.zero_quantized_gradients=true"]),
        ("tiny", 3, 2, []),
        ("tiny", 3, 2, [SHARD_MATRICES, TWICE]),
        ("tiny", 3, 2, [SHARD_MATRICES, TWICE, NO_REUSE, f"{ZERO}.reduce_bucket_size=2000"]),
        slow("8B", 32, 64, []),
        slow("1B", 16, 512, []),
    ],
    ids=lambda value: "-".join(item.split(".")[-1] for item in value) if isinstance(value, list) else None,
)
def test_plan_has_the_counts_of_the_simulated_run(tmp_path, model, layers, ranks, settings):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[model] | {"num_hidden_layers": layers}))
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, ZERO: {"stage": 3}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    flags = [f"--ranks={ranks}", *sets(*settings)]
    planned = plan("--model", tmp_path, "--config", tmp_path / "ds.json", f"--nnodes={max(1, ranks // 8)}", *flags)
    found = simulate("--model", model, "--layers", layers, *flags)
    assert planned["parameters"] == found["parameters"]
    assert (planned["traffic"]["launches"], planned["traffic"]["votes"]) == (found["launches"], found["votes"])
    assert sum(planned["memory"]["buffers"].values()) == found["runtime_buffer_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "settings"), [("1B", []), ("8B", []), ("8B", [f"{ZERO}.stage=2"])])
def test_plan_estimates_the_simulated_step(tmp_path, model, settings):
    (tmp_path / "config.json").write_text(
        json.dumps(MODELS[model] | {"num_hidden_layers": 16 if model == "1B" else 32})
    )
    flags = ["--ranks=8", *sets("bf16.enabled=true", *settings)]
    step = plan("--model", tmp_path, "--config=zero3", "--gpu=H100", "--seq-len=4096", *flags)["estimated_step"]
    assert step["seconds"] == pytest.approx(simulate("--model", model, *flags)["step_s"], rel=0.05)


def test_the_benchmark_judges_each_figure_that_has_a_limit(monkeypatch):
    row = cluster_model_runs.Row("1B", 8, "stage 2", {"overhead": 100, "memory": 1})
    monkeypatch.setattr(cluster_model_runs, "ROWS", [row])
    overhead, memory = cluster_model_runs.overheads(argparse.Namespace(gpus=None, set=[], cost=[]))
    assert overhead.endswith("meets 100")
    assert memory.endswith("MISSES 1")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model=70B"], '"70B"'),
        (["--ranks=12"], "whole nodes"),
        (["--ranks=0"], "--ranks"),
        (["--cost=nic=fast"], '"fast"'),
        (["--cost=speed=1"], '"speed"'),
        (["--case=none"], '"none"'),
        (["--ranks=1"], "GPU 0 has 80.0 GiB free"),
        (sets(f"{ZERO}.offload_optimizer.device=nvme", f"{ZERO}.offload_optimizer.nvme_path=."), "no disks"),
    ],
)
def test_bad_input_is_named(flags, words):
    assert words in run(PROGRAM, *flags, status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("model", "stage"), [("tiny", 2), ("tiny", 3), ("tiny-tied", 3)])
def test_the_model_makes_the_calls_of_the_real_package(tmp_path, model, stage):
    config = {"optimizer": {"type": "AdamW"}, "bf16": {"enabled": True}, "gradient_accumulation_steps": 2}
    config |= {"train_micro_batch_size_per_gpu": 1, ZERO: {"stage": stage, "stage3_param_persistence_threshold": 40}}
    script = ROOT / "tests" / "python" / "ranks" / "llama_calls.py"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python"), "CUDA_VISIBLE_DEVICES": ""}
    real = run(sys.executable, script, json.dumps(MODELS[model]), json.dumps(config), env=environment).stdout
    flags = sets(f"{ZERO}.stage={stage}", SHARD_MATRICES, TWICE)
    simulate("--model", model, "--ranks=1", "--warm-up=1", "--trace", tmp_path / "trace", *flags)
    events = [event for event in json.loads((tmp_path / "trace").read_text())[1:] if event["tid"] == 0]
    second_step = events[len(events) // 2 :]
    assert [[event["name"], *event.get("args", {}).values()] for event in second_step] == json.loads(real)
