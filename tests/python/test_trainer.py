"""Transformers' Trainer and Accelerate on the stand-in, against the same script on one plain process."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import COMMAND, ROOT, TEXT, run
from test_package import ENVIRONMENT, RANKS, TWO

REPLACED = [COMMAND, "run", "--ranks=2", "--replace-deepspeed", "--", sys.executable]
PUBLIC = {
    "huggingface-transformers__ds_config_zero3": {"warms_up": True},
    "haotian-liu-LLaVA__zero2": {},
    "hiyouga-LLaMA-Factory__ds_z3_offload_config": {},
}
KINDS = {"llama": {"sgd": True}, "lora": {"lora": True}, "experts": {"model": "experts"}}
CASES = {
    f"{name} under {host}": {"config": name, "accelerate": host == "Accelerate"} | job
    for host in ("Trainer", "Accelerate")
    for name, job in PUBLIC.items()
} | {f"{kind} at stage {stage}": {"config": stage} | job for kind, job in KINDS.items() for stage in (2, 3)}
CASES["llama at stage 3"]["evaluates_first"] = CASES["llama at stage 2"]["is_preempted"] = True


def save_models(tmp_path_factory):
    from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

    folder = tmp_path_factory.mktemp("models")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    for name, config in {
        "llama": LlamaConfig(**sizes, vocab_size=64, tie_word_embeddings=True),
        "experts": MixtralConfig(**sizes, vocab_size=64, num_local_experts=8, num_experts_per_tok=2),
        "bytes": LlamaConfig(**sizes, vocab_size=384, eos_token_id=1),
    }.items():
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory)


def config_file(folder, which):
    if which in PUBLIC:
        return ROOT.parent / "shared" / "configs" / f"{which}.json"
    zero = {"stage": which, "stage3_gather_16bit_weights_on_model_save": True}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "reduce_bucket_size": "auto"}
    batch = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    (path := folder / f"{which}.json").write_text(json.dumps(batch | {"zero_optimization": zero}))
    return path


def run_cases(models, names, environment):
    """Their folder, and what the job printed."""
    jobs = {"ours": [], "plain": []}
    for name, case in ((name, CASES[name]) for name in names):
        if (config := config_file(models, case["config"])).exists():
            job = case | {"model": str(models / case.get("model", "llama"))}
            jobs["ours"].append(job | {"config": str(config), "out": str(models / "ours" / name)})
            jobs["plain"].append(job | {"config": None, "out": str(models / "plain" / name)})
            if case.get("is_preempted"):
                keys = {"zerocast": {"checkpoint": {"on_signal": str(models / "preempted")}}}
                (config := models / "preempted.json").write_text(
                    json.dumps(json.loads(config_file(models, 2).read_text()) | keys)
                )
                jobs["ours"][-1] |= {"config": str(config), "preempted_to": str(models / "preempted")}
    for side, listed in jobs.items():
        (models / f"{side}.json").write_text(json.dumps(listed))
    run(sys.executable, RANKS / "under_trainer.py", models / "plain.json", env=ENVIRONMENT)
    return models, run(*REPLACED, RANKS / "under_trainer.py", models / "ours.json", env=environment, status=None).stderr


@pytest.fixture(scope="module")
def results(models):
    return run_cases(models, CASES, ENVIRONMENT)


def facts_of(results, side, name):
    folder, printed = results
    if not config_file(folder, CASES[name]["config"]).exists():
        pytest.skip("../shared/configs is not there")
    path = folder / side / name / "facts.json"
    assert path.exists(), printed[-5000:]
    return json.loads(path.read_text())


def weights_in(folder):
    from transformers import AutoModelForCausalLM

    if (adapter := Path(folder) / "adapter_model.safetensors").exists():
        return torch.cat([value.flatten() for _, value in sorted(load_file(adapter).items())])
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    return torch.cat([value.detach().flatten() for value in model.parameters()])


@pytest.mark.parametrize("name", CASES)
def test_a_run_and_its_resumption_match_one_plain_process(results, name):
    folder, case = results[0], CASES[name]
    ours, plain = (facts_of(results, side, name) for side in ("ours", "plain"))
    expected = weights_in(folder / "plain" / name / "whole")
    start = folder / "plain" / name / "checkpoint-3" if case.get("lora") else folder / case.get("model", "llama")
    change = (expected - weights_in(start)).norm()
    for run_name in ("whole", "resumed"):
        assert (weights_in(folder / "ours" / name / run_name) - expected).norm() < 1e-4 * change
    if not case.get("accelerate"):
        assert ours["engine"] == "zerocast.engine"
        assert torch.allclose(torch.tensor(ours["steps"]), torch.tensor(plain["steps"]), rtol=1e-4)
        assert (ours["first_eval"], ours["eval"]) == pytest.approx((plain["first_eval"], plain["eval"]), rel=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_merged_lora_is_the_plain_processes_model(results, stage):
    ours, plain = (weights_in(results[0] / side / f"lora at stage {stage}" / "merged") for side in ("ours", "plain"))
    assert (ours - plain).norm() < 1e-4 * (plain - weights_in(results[0] / "llama")).norm()


def test_stage_3_loads_into_shards_and_gathers(results):
    sharded, whole = (facts_of(results, "ours", f"llama at stage {stage}") for stage in (3, 2))
    assert sharded["loaded"] <= 4 < whole["loaded"]
    assert sharded["figures"]["gathers"]["count"] >= 6 * 2 * 2 * 2  # steps, micro-batches, layers, passes
    assert results[1].count("`import deepspeed` gives Zerocast") == 1


@pytest.mark.parametrize("stage", [2, 3])
def test_loras_gradients_and_state_follow_the_trainable_share(results, stage):
    name = f"lora at stage {stage}"
    memory = facts_of(results, "ours", name)["memory"]
    trained, frozen = (len(weights_in(results[0] / place)) for place in (f"ours/{name}/whole", "llama"))
    assert trained < frozen / 50
    share = 4 * trained / 2  # a rank's bytes in fp32, which padding may raise
    assert 0 < memory["gradients"] <= 3 * share
    assert 2 * share <= memory["optimizer"] <= 3 * 3 * share


@pytest.fixture(scope="module")
def byte_model(models):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(models / "bytes")
    return models / "bytes"


@pytest.mark.slow
def test_the_trainer_example_saves_a_changed_model(byte_model, tmp_path):
    example = [ROOT / "examples" / "finetune_with_trainer.py", TEXT, "--model", byte_model, "--out", tmp_path]
    run(*REPLACED, *example, "--steps=3", env=ENVIRONMENT)
    assert 0 < (weights_in(tmp_path) - weights_in(byte_model)).abs().max() < 1e-3


@pytest.mark.slow
def test_the_rlhf_example_raises_its_reward(byte_model):
    example = [ROOT / "examples" / "rlhf.py", "--model", byte_model, "--steps=60", "--lr=3e-3"]
    lines = [line.split() for line in run(*TWO, *example, env=ENVIRONMENT).stdout.split("\n") if line]
    rewards, drifts = ([float(words[column]) for words in lines] for column in (3, 5))
    assert abs(drifts[0]) < 1e-3 < drifts[-1]
    assert sum(rewards[-10:]) > 1.5 * sum(rewards[:10])
