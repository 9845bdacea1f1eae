"""`zerocast plan`: its bytes are those of a real run, and its advice holds."""

import json
import resource

import pytest
from support import BUILD, COMMAND, plan, run, sets

LLAMA_2_7B = {"model_type": "llama", "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_2_7B |= {"intermediate_size": 11008, "vocab_size": 32000, "tie_word_embeddings": False}
MIXTRAL = LLAMA_2_7B | {
    "model_type": "mixtral",
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
}
GPT_2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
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


@pytest.mark.parametrize(("config", "count"), [(GPT_2, 124439808), (LLAMA_2_7B, 6738415616), (MIXTRAL, 46702792704)])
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


def test_the_report_for_people():
    text = run(COMMAND, "plan", "--model=7B", "--ranks=8", "--config=zero3", "--memory=80GiB").stdout
    assert all(words in text for words in ("stage = 3", "zero3:3", "optimizer", "Traffic a step", "fits in 80.0 GiB"))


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
