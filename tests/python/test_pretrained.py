"""Hugging Face's GPT-2 into the trainer, and out again."""

import json
import struct
import sys

import numpy
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import COMMAND, ROOT, TEXT, losses, run, sets, small_gpt2, train
from transformers import GPT2LMHeadModel


def loss_in_transformers(folder, tokens):
    model, notes = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not notes["missing_keys"]
    ids = torch.from_numpy(numpy.fromfile(tokens, numpy.uint16).astype(numpy.int64))
    with torch.no_grad():
        return torch.nn.functional.cross_entropy(model.eval()(ids[None, :-1]).logits[0], ids[1:]).item()


def check_round_trip(folder, model, tokens):
    flags = [
        "--model",
        model,
        "--ranks=2",
        "--config=zero3",
        "--out",
        folder / "out",
        *sets("optimizer.params.lr=1e-5"),
    ]
    before = losses(train(folder, *flags, "--steps=2", data=tokens))[0]
    run(COMMAND, "checkpoint", "export", folder / "out", folder / "tuned")
    after = losses(train(folder, *flags, "--steps=3", "--resume", data=tokens))[-1]
    print(f"loss {before} before, and {after} after")
    assert before == pytest.approx(loss_in_transformers(model, tokens), rel=1e-5)
    assert after == pytest.approx(loss_in_transformers(folder / "tuned", tokens), rel=1e-5)
    assert after < before
    assert losses(train(folder, "--model", folder / "tuned", "--steps=1", data=tokens))[-1] == pytest.approx(
        after, rel=1e-5
    )
    weights = load_file(folder / "tuned" / "model.safetensors")
    GPT2LMHeadModel.from_pretrained(model).load_state_dict(weights, strict=True)
    assert torch.equal(weights["lm_head.weight"], weights["transformer.wte.weight"])


def test_a_small_gpt2_has_one_loss_on_both_sides(tmp_path):
    check_round_trip(tmp_path, *small_gpt2(tmp_path, vocabulary=301))
    for shard in (tmp_path / "out").rglob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            assert "checksums" in set(file.keys())


@pytest.mark.slow
def test_openais_gpt2_has_one_loss_on_both_sides(tmp_path):
    from huggingface_hub import snapshot_download

    try:
        model = snapshot_download(
            "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    run(sys.executable, ROOT / "examples" / "make_tokens.py", TEXT, tmp_path / "tokens", "--model", model)
    (tmp_path / "sample").write_bytes((tmp_path / "tokens").read_bytes()[: 2 * 1025])
    check_round_trip(tmp_path, model, tmp_path / "sample")


def with_header(data, magic=20240520, version=1):
    return struct.pack("<3i", magic, version, len(data) // 2).ljust(1024, b"\0") + data


def test_llmc_files_are_read_and_bad_input_is_named(tmp_path):
    model, tokens = small_gpt2(tmp_path, vocabulary=301)
    ids, other = tokens.read_bytes(), tmp_path / "other"
    other.write_bytes(with_header(ids))
    first, second = (losses(train(tmp_path, "--model", model, "--steps=1", data=data)) for data in (tokens, other))
    assert first == second

    def refusal(data):
        other.write_bytes(data)
        return run(COMMAND, "train", "--model", model, "--data", other, status=2).stderr

    assert "is text, and this model needs token ids" in refusal(TEXT.read_bytes())
    assert "token 17 of" in refusal(ids + struct.pack("<H", 301))
    assert "is truncated" in refusal(ids + b"\1")
    assert "is truncated" in refusal(with_header(ids)[:-2])
    assert "not in its version 1" in refusal(with_header(ids, 20240801, 7))
    config = json.loads((model / "config.json").read_text())
    for change, words in [
        ({"n_layer": 3}, "has no h.2.ln_1.weight"),
        ({"activation_function": "relu"}, "another activation"),
    ]:
        (model / "config.json").write_text(json.dumps(config | change))
        assert words in refusal(ids)
