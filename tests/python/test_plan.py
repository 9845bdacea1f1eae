"""`zerocast plan`: its bytes are those of a real run, and its advice holds."""

import json
import re
import resource
import struct

import pytest
from support import BUILD, COMMAND, ROOT, plan, run, sets

LLAMA_2_7B = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_2_7B |= {"intermediate_size": 11008, "vocab_size": 32000, "tie_word_embeddings": False}
MIXTRAL = LLAMA_2_7B | {
    "model_type": "mixtral",
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
}
GPT_2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
QWEN3_8B = LLAMA_2_7B | {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_8B |= {"intermediate_size": 12288, "vocab_size": 151936}
LLAVA = {"model_type": "llava", "text_config": LLAMA_2_7B, "vision_config": {"hidden_size": 1024}, "dtype": "float16"}
LLAVA["transformers.js_config"] = {"kv_cache_dtype": {"q4f16": "float16"}}  # which is no part of the model
QUICK = {(0, 2, True), (1, 4, False), (2, 1, True), (3, 2, True), (3, 4, False)}


@pytest.mark.parametrize(
    ("stage", "ranks", "shortcuts"),
    [
        pytest.param(stage, ranks, shortcuts, marks=[] if (stage, ranks, shortcuts) in QUICK else pytest.mark.slow)
        for stage in range(4)
        for ranks in (1, 2, 4)
        for shortcuts in (True, False)
    ],
)
def test_planned_bytes_are_what_the_system_reports(tmp_path, stage, ranks, shortcuts):
    config = {"optimizer": {"type": "Adam"}, "zero_optimization": {"stage": stage}, "bf16": {"enabled": stage != ranks}}
    path = tmp_path / "c.json"
    path.write_text(json.dumps(config | {"zerocast": {"shortcuts": shortcuts}}))
    planned = sum(plan("--config", path, "--model=wide", "--ranks", ranks)["memory"]["total"].values())
    grown = float(run(COMMAND, "run", "--ranks", ranks, BUILD / "tests" / "memory-probe", path).stdout)
    print(f"planned / grown = {planned / grown:.4f}")
    assert planned == pytest.approx(grown, rel=0.05)


def test_a_huge_job_is_planned_in_little_memory():
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (64 << 20,) * 2)

    flags = ["--model=70B", "--ranks=1024", "--json", "--config=zero3", *sets("bf16.enabled=true")]
    flags += sets("zero_optimization.stage3_param_persistence_threshold=0")
    report = json.loads(run(COMMAND, "plan", *flags, preexec_fn=limit_memory).stdout)
    assert report["parameters"] == 70e9
    for kind, size in {"parameters": 2, "gradients": 4, "optimizer": 12}.items():
        assert report["memory"][kind]["device"] == pytest.approx(size * 70e9 / 1024, rel=0.05)
    for kind, size in {"gradients": 2, "parameters": 4, "between_nodes": 0}.items():
        assert report["traffic"][kind] == pytest.approx(size * 70e9, rel=0.01)


@pytest.mark.parametrize(
    ("ranks", "settings", "launches", "votes"),
    [
        (1, [], 0, 0),
        # Each of the 3 units is reduced in each micro-batch. One launch adds up the norm, and one gathers the weights.
        (4, ["zero_optimization.stage=2"], 2 * 3 + 2, 1),
        (4, ["zero_optimization.stage=1"], 3 + 2, 1),
        # With no reuse, each micro-batch gathers a unit twice, and reduces it once.
        (4, ["zero_optimization.stage=3"], 2 * 3 * 3 + 1, 1),
        (4, ["zero_optimization.stage=3", "zerocast.reproducible=true"], 2 * 3 * 3 + 1, 2 * 3 + 1),
        (4, ["pipeline.stages=2"], None, None),
    ],
)
def test_launches_and_votes_of_a_c_trainer(ranks, settings, launches, votes):
    """The model is two blocks of width 128, and 1,000 more elements. test_cluster_model.py has PyTorch's."""
    zeros = [f"zero_optimization.stage3_{key}=0" for key in ("param_persistence_threshold", "max_reuse_distance")]
    flags = sets("gradient_accumulation_steps=2", *zeros, *settings)
    traffic = plan(f"--model={2 * (12 * 128 + 2) * 128 + 1000}", f"--ranks={ranks}", *flags)["traffic"]
    assert (traffic["launches"], traffic["votes"]) == (launches, votes)


@pytest.mark.parametrize(
    ("config", "count"), [(GPT_2, 124439808), (LLAMA_2_7B, 6738415616), (MIXTRAL, 46702792704), (QWEN3_8B, 8190735360)]
)
def test_a_hugging_face_folder_gives_the_published_count(tmp_path, config, count):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert plan("--model", tmp_path)["parameters"] == count


@pytest.mark.parametrize(
    ("job", "change"),
    [
        (["--model=7B", "--ranks=8", "--memory=80GiB"], "zero_optimization.stage=1"),
        (["--model=70B", "--ranks=64", "--memory=80GB"], "zero_optimization.stage=3"),
        (["--model=70B", "--ranks=4", "--memory=80G"], "offload_optimizer.device=cpu"),
        (["--model=xl", "--ranks=2", "--memory=2 GiB"], "offload_param.device=nvme"),
        (["--model=small", "--ranks=4", "--memory=160MiB"], "train_micro_batch_size_per_gpu="),
    ],
)
def test_the_advised_change_makes_the_job_fit(job, change):
    report = plan("--config=bf16", *sets("zero_optimization.stage=0"), *job)
    assert not report["fits"]
    assert change in report["advice"]
    assert plan("--config=bf16", *job, *report["advice"].split(" with ")[1].split())["fits"]


def test_offload_moves_bytes_between_tiers():
    kept, moved = (plan("--model=7B", "--ranks=8", "--config", name)["memory"] for name in ("zero3", "nvme-offload"))
    assert moved["optimizer"] == {"device": 0, "host": 0, "disk": pytest.approx(kept["optimizer"]["device"], rel=1e-3)}


def answer(*flags):
    """The report's first paragraph."""
    return run(COMMAND, "plan", *flags).stdout.split("\n\n")[0].splitlines()


def test_the_manual_shows_what_its_example_prints():
    command, printed = re.findall(r"^```\w*\n(.*?)^```", (ROOT / "docs" / "plan.md").read_text(), re.M | re.S)
    assert run(COMMAND, *command.split()[1:]).stdout == printed


def test_the_report_has_the_answers_first_and_the_keys_on_request():
    job = ["--model=7B", "--ranks=8", "--config=zero3", *sets("bf16.enabled=true"), "--gpu=h100"]
    verdict, speed = answer(*job, "--seq-len=2048")
    assert verdict.startswith("The job fits in 72.0 GiB a rank")
    assert speed.startswith("An estimate of its speed")
    assert answer(*job, "--memory=80GiB")[0].startswith("Not counting activations, the job fits in 80.0 GiB")
    short, long = (run(COMMAND, "plan", *job, *keys).stdout for keys in ([], ["--keys"]))
    assert all(words in short for words in ("optimizer", "Traffic a step"))
    assert "zero3:3" in long.removeprefix(short)
    assert "zero3:3" not in short


@pytest.mark.parametrize(
    "flag", ["--model=7Q", "--model=1e30", "--model=bert", "--model=/", "--memory=lots", "--ranks=0"]
)
def test_bad_flags_are_named(flag):
    assert flag.split("=")[1] in run(COMMAND, "plan", flag, status=2).stderr


@pytest.mark.parametrize(
    "pattern",
    [
        "(((a{255}){255}){255}){255}",
        "a" + "+" * 40,
        "(a{,99}){99,}",
        "(^|a*)*{30}",
        "^" + "(a*|b*)*" * 28,
        r"(\b|\B)*" * 40,
        r"(.*)*\1x",
    ],
)
def test_a_pattern_that_would_not_end_is_refused(pattern):
    flags = ["--ranks=2", "--set=pipeline.stages=2", f"--set=pipeline.partition=type:{pattern}"]
    assert "a pattern may have no back-reference" in run(COMMAND, "plan", *flags, status=2, timeout=30).stderr


def folder_of(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return ["--model", tmp_path, "--config=zero3", *sets("bf16.enabled=true")]


def test_a_mesh_keeps_the_state_and_shrinks_buffers_and_traffic(tmp_path):
    job = [*folder_of(tmp_path, MIXTRAL), "--ranks=16"]
    axes = sets("tensor_parallel.autotp_size=2", "sequence_parallel_size=2", "expert_parallel.enabled=true")
    plain, split = plan(*job), plan(*job, *axes, *sets("expert_parallel.autoep_size=8"))
    assert split["mesh"] == {"data": 4, "sequence": 2, "expert": 8, "tensor": 2, "pipeline": 1}
    assert split["config"]["train_batch_size"] * 4 == plain["config"]["train_batch_size"]
    assert split["parameters"] == plain["parameters"]
    for kind in ("parameters", "gradients", "optimizer"):
        assert split["memory"][kind]["device"] == pytest.approx(plain["memory"][kind]["device"], rel=1e-2)
    assert split["memory"]["saved"] == pytest.approx(plain["memory"]["saved"], rel=1e-2)
    assert split["memory"]["buffers"]["device"] < plain["memory"]["buffers"]["device"] / 5
    assert split["traffic"]["parameters"] < plain["traffic"]["parameters"] / 10


@pytest.mark.parametrize(
    ("config", "flags", "key", "change"),
    [
        (MIXTRAL, ["--ranks=16", "--memory=55GiB"], "advice", "autoep_size=8"),
        (MIXTRAL, ["--ranks=16", "--memory=80GiB"], "mesh_advice", "autoep_size=8"),
        (LLAMA_2_7B, ["--ranks=64", "--memory=3GiB"], "advice", "autotp_size="),
    ],
)
def test_a_mesh_is_advised(tmp_path, config, flags, key, change):
    job = [*folder_of(tmp_path, config), *flags]
    report = plan(*job)
    assert change in report[key]
    changed = plan(*job, *report[key].split(" with ")[1].split())
    assert changed["fits"]
    assert changed["config"]["train_batch_size"] == report["config"]["train_batch_size"]
    assert "mesh_advice" not in changed


@pytest.mark.parametrize(
    ("config", "setting", "words"),
    [
        (MIXTRAL, "tensor_parallel.autotp_size=16", "8 KV heads, as 8 does"),
        (MIXTRAL, "sequence_parallel_size=3", "32 heads on a rank, as 2 and 4 do"),
        (MIXTRAL, "expert_parallel.autoep_size=6", "8 experts, as 4 and 8 do"),
        (MIXTRAL, "tensor_parallel.autotp_size=5", "48 ranks, as 4 and 6 do"),
        (LLAMA_2_7B, "expert_parallel.autoep_size=2", "splits no tensor"),
    ],
)
def test_a_degree_that_does_not_divide_gets_the_nearest_that_do(tmp_path, config, setting, words):
    flags = [*folder_of(tmp_path, config), "--ranks=48", *sets("expert_parallel.enabled=true", setting)]
    assert words in run(COMMAND, "plan", *flags, status=2).stderr


def test_adapters_train_alone_and_their_base_may_have_four_bits(tmp_path):
    job = [*folder_of(tmp_path, LLAMA_2_7B), "--ranks=2"]
    lora, qlora = (plan(*job, flag)["memory"] for flag in ("--lora=16", "--qlora=16"))
    adapters, matrices = 39976960, 32 * (4 * 4096 + 3 * 11008) * 4096
    assert lora["optimizer"] == qlora["optimizer"]
    assert lora["optimizer"]["device"] == adapters * 12 / 2
    assert lora["parameters"]["device"] - qlora["parameters"]["device"] == matrices * (16 - 4.5) / 8 / 2


def state_bytes(report):
    return sum(report["memory"][kind]["device"] for kind in ("parameters", "gradients", "optimizer"))


@pytest.mark.parametrize(
    ("flags", "each"),
    [
        ([], 18),
        (sets("optimizer.type=Muon"), 14 + 4 * 2 * 32000 * 4096 / 6738415616),
        (["--optimizer=2"], 12),
        (sets("bf16.bf16_master_weights_and_grads=true", "zerocast.eight_bit_moments=true"), 6.06),
    ],
)
def test_each_kind_of_optimizer_has_its_bytes(tmp_path, flags, each):
    report = plan(*folder_of(tmp_path, LLAMA_2_7B), "--ranks=2", *flags)
    assert 2 * state_bytes(report) / report["parameters"] == pytest.approx(each, rel=2e-3)


@pytest.mark.parametrize(("memory", "key"), [("96GiB", "bf16_optimizer_states"), ("48GiB", "eight_bit_moments")])
def test_small_state_is_offered_beside_an_offload(tmp_path, memory, key):
    job = [*folder_of(tmp_path, LLAMA_2_7B), f"--memory={memory}"]
    report = plan(*job)
    assert "offload_optimizer" in report["advice"]
    assert key in report["precision_advice"]
    need, changes = report["precision_advice"].split(" with ")
    assert f"{need}." in run(COMMAND, "plan", *job, *changes.split()).stdout


TOKENS, WIDTH, INNER, HEADS, VOCABULARY = 4096, 4096, 11008, 32, 32000
# Bytes for each token in bf16. A norm keeps its input in fp32, the normalised values and its output.
NORMS, ATTENTION, MLP = 2 * (4 + 2 + 2) * WIDTH, 2 * 4 * WIDTH + 4 * HEADS, 2 * 4 * INNER


@pytest.mark.parametrize(
    ("flags", "each"),
    [
        ([], NORMS + ATTENTION + MLP),
        (sets("train_micro_batch_size_per_gpu=3"), 3 * (NORMS + ATTENTION + MLP)),
        (["--lora=16"], NORMS - 2 * 2 * WIDTH + ATTENTION + MLP + 7 * 2 * 16),
        (["--recompute"], 2 * WIDTH),
        (["--recompute", *sets("zerocast.recompute.offload=true")], 0),
        (["--tile=1024"], NORMS + ATTENTION),
        (sets("tensor_parallel.autotp_size=2"), NORMS + (ATTENTION + MLP) / 2),
        (sets("sequence_parallel_size=2"), (NORMS + ATTENTION + 2 * WIDTH + MLP) / 2),
        (sets("optimizer.type=none"), 0),
    ],
)
def test_what_one_more_layer_keeps(tmp_path, flags, each):
    """`./dev bench plan` has the comparison with PyTorch."""
    few, more = (
        plan(*folder_of(tmp_path, LLAMA_2_7B | {"num_hidden_layers": layers}), "--ranks=2", "--seq-len=4096", *flags)
        for layers in (2, 3)
    )
    assert more["memory"]["activations"] - few["memory"]["activations"] == TOKENS * each
    assert more["peak"] == more["memory"]["total"]["device"] + more["memory"]["activations"]


def test_the_loss_is_counted_and_so_are_both_ways(tmp_path):
    job = [*folder_of(tmp_path, LLAMA_2_7B), "--seq-len=4096"]
    kept, recomputed, tiled = (
        plan(*job, *more)["memory"] for more in ([], ["--recompute"], ["--tile=2048", "--lora=8"])
    )
    assert kept["loss"] == 2 * tiled["loss"] == 3 * 4 * TOKENS * VOCABULARY
    assert kept["activations"] == recomputed["activations_all_kept"]
    assert recomputed["activations"] == kept["activations_all_recomputed"]
    assert plan("--model=1B", "--seq-len=4096", "--vocab=64000")["memory"]["loss"] == 2 * kept["loss"]


def test_a_pipelines_first_stage_holds_a_micro_batch_for_each_stage(tmp_path):
    settings = sets("pipeline.stages=4", "gradient_accumulation_steps=8", "pipeline.partition=uniform")
    report = plan(
        *folder_of(tmp_path, LLAMA_2_7B | {"num_hidden_layers": 30}), "--ranks=4", "--seq-len=4096", *settings
    )
    first, second, *_ = stages = report["pipeline"]["stages"]
    layer = TOKENS * (NORMS + ATTENTION + MLP + 2 * WIDTH)  # a pipeline keeps its input too
    assert (first["activations"], second["activations"]) == pytest.approx((4 * 7 * layer, 3 * 8 * layer), rel=0.03)
    assert report["peak"] == max(stage["state"] + stage["activations"] for stage in stages)
    assert report["traffic"]["pipeline"] == 8 * TOKENS * WIDTH * 2


def test_the_traffic_of_the_meshs_groups(tmp_path):
    job = [*folder_of(tmp_path, MIXTRAL), "--ranks=2", "--seq-len=4096"]
    hidden, layers = TOKENS * WIDTH * 2, 32
    tensor = sets("tensor_parallel.autotp_size=2")
    assert plan(*job, *tensor)["traffic"]["tensor"] == (4 * layers + 2) * hidden
    assert plan(*job, *tensor, "--recompute")["traffic"]["tensor"] == (6 * layers + 2) * hidden
    # Half of the tokens and half of their features travel: queries and outputs, and a quarter as many keys and values.
    assert plan(*job, *sets("sequence_parallel_size=2"))["traffic"]["sequence"] == 2 * layers * 2.5 * hidden / 4
    traffic = plan(*job, "--nnodes=2", *sets("expert_parallel.enabled=true", "expert_parallel.autoep_size=2"))[
        "traffic"
    ]
    assert traffic["expert"] == 4 * layers * 2 * hidden / 2
    assert traffic["between_nodes"] == traffic["expert"] + traffic["gradients"] + traffic["parameters"]


@pytest.mark.parametrize(
    ("flags", "copies"),
    [([], 1 / 8), (sets("zero_optimization.stage=2"), 1), (["--lora=8"], 0)],
    ids=["3", "2", "lora"],
)
def test_a_reference_is_a_frozen_copy_and_one_more_forward(tmp_path, flags, copies):
    job = [*folder_of(tmp_path, LLAMA_2_7B), "--ranks=8", "--seq-len=4096", "--gpu=H200", *flags]
    alone, both = plan(*job), plan(*job, "--reference")
    assert both["peak"] - alone["peak"] == both["memory"]["reference"]["device"]
    buffers = 2 << 30 if copies == 1 / 8 else 1 << 20
    assert 0 <= both["peak"] - alone["peak"] - copies * 2 * alone["parameters"] < buffers
    passes = alone["estimated_step"]["compute"] / (
        both["estimated_step"]["compute"] - alone["estimated_step"]["compute"]
    )
    assert passes == pytest.approx(3 if copies else 2, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        (["--ranks=8", "--seq-len=4096", *sets("train_micro_batch_size_per_gpu=6")], "per_gpu=1 --set gradient"),
        (["--ranks=8", "--seq-len=16384"], "sequence_parallel_size=2"),
        (["--ranks=8", "--seq-len=16384", "--link=10"], "with --tile 2048"),
        (["--seq-len=65536", "--lora=8"], "with --recompute"),
        (["--ranks=8", "--seq-len=500000"], "with --recompute --set sequence_parallel_size=8"),
        (["--ranks=8", "--seq-len=2000000", *sets("train_batch_size=8")], "with --ranks 16 --nnodes 2"),
    ],
)
def test_the_cheapest_change_for_activations(tmp_path, flags, change):
    job = [*folder_of(tmp_path, LLAMA_2_7B), "--gpu=H100", *flags]
    report = plan(*job)
    assert change in report["advice"]
    need, changes = report["advice"].split(" with ")
    assert answer(*job, *changes.split())[0] == f"The job fits in 72.0 GiB a rank: {need}."
    if "--ranks" not in changes:
        assert plan(*job, *changes.split())["config"]["train_batch_size"] == report["config"]["train_batch_size"]


def test_the_estimate_follows_the_arithmetic_and_the_rates(tmp_path):
    job = [*folder_of(tmp_path, LLAMA_2_7B), "--ranks=16", "--seq-len=4096", "--tflops=100", "--mfu=50"]
    matrices, scores = 32 * (4 * WIDTH + 3 * INNER) * WIDTH + VOCABULARY * WIDTH, 32 * TOKENS * WIDTH
    step = plan(*job)["estimated_step"]
    assert step["compute"] == pytest.approx(6 * (matrices + scores) * TOKENS / 50e12)
    assert step["tokens_per_second"] == pytest.approx(16 * TOKENS / step["seconds"])
    slow = plan(*job, "--nic=0.1")
    waited = slow["estimated_step"]["seconds"] - slow["estimated_step"]["update"]
    assert waited == pytest.approx(slow["traffic"]["between_nodes"] / 0.1e9)
    assert "--disk is not in the estimate" in run(COMMAND, "plan", *job, "--disk=7").stderr
    assert "estimated_step" not in plan(*job[:-2])


def test_a_tower_is_counted_or_named_in_the_verdict(tmp_path):
    job, decoder = [*folder_of(tmp_path, LLAVA), "--ranks=8", "--seq-len=512", "--memory=80GiB"], 6738415616
    without = plan(*job)
    assert (without["parameters"], without["not_counted"]) == (decoder, "the model's vision_config")
    assert answer(*job)[0].startswith("Not counting the model's vision_config, the job fits")
    for metadata in ({"total_parameters": decoder + 300_000_000}, {"total_size": 2 * (decoder + 300_000_000)}):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": metadata}))
        whole = plan(*job)
        assert whole["parameters"] == decoder + 300_000_000
        assert state_bytes(whole) - state_bytes(without) == pytest.approx(18 * 300_000_000 / 8, rel=1e-2)
        assert whole["not_counted"] == "the activations of the model's vision_config"


def test_a_header_gives_the_count_of_an_unknown_type(tmp_path):
    job = folder_of(tmp_path, {"model_type": "new", "hidden_size": 4, "num_hidden_layers": 1, "vocab_size": 8})
    tensors = {"all": {"dtype": "F16", "shape": [1000], "data_offsets": [0, 2000]}}
    header = json.dumps(tensors | {"lm_head.weight": {"dtype": "F16", "shape": [32], "data_offsets": [2000, 2064]}})
    (weights := tmp_path / "model.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header.encode() + bytes(2064)
    )
    assert plan(*job)["parameters"] == 1000  # the head is tied
    weights.write_bytes(b"version https://git-lfs")
    assert "model.safetensors" in run(COMMAND, "plan", *job, status=2).stderr


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (GPT_2, ["--recompute"], "--recompute needs --seq-len"),
        (GPT_2, ["--gpu=H100", "--mfu=30"], "--mfu needs --seq-len"),
        (GPT_2, ["--seq-len=8", "--nic=25"], "--nic needs --gpu or --tflops"),
        (GPT_2, ["--seq-len=8", "--tflops=fast"], '--tflops is "fast"'),
        (GPT_2, ["--seq-len=8", "--gpu=A100", "--mfu=101"], "from 0.001 to 100"),
        (GPT_2, ["--seq-len=8", "--tile=4", *sets("optimizer.type=none")], "--tile is for training"),
        (GPT_2, ["--seq-len=8", "--vocab=4"], "has its own, of 50257"),
        (GPT_2, ["--seq-len=2048"], "only 1024 positions"),
        (GPT_2, ["--gpu=K80"], "one of H100, "),
        (GPT_2, ["--gpu=H100", "--ranks=9"], "give --nnodes"),
        (GPT_2, ["--keys", "--json"], "leave out --keys"),
        (GPT_2, ["--model=tiny", "--seq-len=8"], "--seq-len is for PyTorch"),
        (MIXTRAL | {"num_local_experts": 2048}, [], "num_local_experts must be one number from 1 to 1024"),
    ],
)
def test_what_cannot_be_planned_is_refused(tmp_path, config, flags, words):
    assert words in run(COMMAND, "plan", *folder_of(tmp_path, config), *flags, status=2).stderr
