"""The main job: Transformers' Trainer with default settings, against one plain process and against DeepSpeed."""

import json
import sys

import pytest
import torch
from support import TEXT, run, shared
from test_package import ENVIRONMENT, RANKS, TWO
from test_trainer import REPLACED, weights_in

pytestmark = pytest.mark.slow
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAGES = (2, 3)
COMMANDS = {"plain": [sys.executable], "zerocast": REPLACED, "deepspeed": TWO}


def fine_tune(folder, library, jobs):
    """For each job's name, its losses and the folder with its model."""
    outs = {name: folder / library / name for name in jobs}
    listed = folder / f"{library}.json"
    listed.write_text(json.dumps([job | {"out": outs[name]} for name, job in jobs.items()], default=str))
    flags = ["--on-deepspeed"] * (library == "deepspeed")
    run(*COMMANDS[library], RANKS / "fine_tune.py", listed, *flags, env=ENVIRONMENT, timeout=1800)
    facts = {name: json.loads((out / "facts.json").read_text()) for name, out in outs.items()}
    assert library == "plain" or {its["engine"] for its in facts.values()} == {library}
    return {name: (facts[name]["losses"], outs[name]) for name in jobs}


def at_each_stage(jobs):
    return {f"{name}-{stage}": job | {"stage": stage} for name, job in jobs.items() for stage in STAGES}


def assert_match(ours, plain, start):
    expected = weights_in(plain[1])
    error = ((weights_in(ours[1]) - expected).norm() / (expected - weights_in(start)).norm()).item()
    print(f"{ours[1].name}: the change in the weights is off by {error:.1e}")
    assert error <= 1e-4
    assert ours[0] == pytest.approx(plain[0], rel=1e-4)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A small Llama's runs on Zerocast and on DeepSpeed."""
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("small")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=128)).save_pretrained(folder / "model")
    torch.save(torch.tensor(list(TEXT.read_bytes())).unfold(0, 16, 16), folder / "samples")
    job, arguments = (
        {"model": folder / "model", "samples": folder / "samples"},
        {"max_steps": 20, "learning_rate": 3e-3},
    )
    halves = {name: job | {"arguments": arguments | {name: True}} for name in ("bf16", "fp16")}
    return [fine_tune(folder, library, at_each_stage(halves)) for library in ("zerocast", "deepspeed")]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("precision", "within"), [("bf16", 2e-3), ("fp16", 5e-4)])
def test_losses_follow_deepspeeds_in_16_bits(small, precision, within, stage):
    ours, theirs = (runs[f"{precision}-{stage}"][0] for runs in small)
    print(f"off by {max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)):.1e}")
    assert theirs[-1] < 0.8 * theirs[0]
    assert ours == pytest.approx(theirs, rel=within)


def test_smol_lm_learns_shakespeare_as_in_one_plain_process(tmp_path):
    from transformers import AutoTokenizer

    text = shared("data/shakespeare.txt").read_text()[:20_000]
    tokens = AutoTokenizer.from_pretrained(SMOL_LM)(text, return_tensors="pt")["input_ids"][0]
    torch.save(tokens.unfold(0, 64, 64), tmp_path / "samples")
    job = {"model": SMOL_LM, "samples": tmp_path / "samples", "arguments": {"max_steps": 8}}
    jobs = {"whole": job, "lora": job | {"lora": True}}
    plain, ours = fine_tune(tmp_path, "plain", jobs), fine_tune(tmp_path, "zerocast", at_each_stage(jobs))
    for name in jobs:
        for stage in STAGES:
            assert_match(ours[f"{name}-{stage}"], plain[name], SMOL_LM)
