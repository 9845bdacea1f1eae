import json
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
COMMAND = BUILD / "zerocast"
TEXT = ROOT / "LICENSE"


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not there")
    return path


def run(*command, status=0, timeout=600, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=timeout, **options)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def sets(*assignments):
    return [f"--set={assignment}" for assignment in assignments]


def train(folder, *flags, data=TEXT):
    """The events of a run that must succeed."""
    log = folder / "log.json"
    run(COMMAND, "train", "--device=cpu", "--data", data, "--log-json", log, *flags)
    return [json.loads(line) for line in log.read_text().splitlines()]


def losses(events):
    return [event["loss"] for event in events if event["event"] == "step"]


def plan(*flags):
    return json.loads(run(COMMAND, "plan", "--json", *flags).stdout)


def flatten(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def small_gpt2(folder, vocabulary):
    """A folder as Transformers writes it, and a file of tokens that holds exactly one sample."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": vocabulary}
    GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)).save_pretrained(
        folder / "model"
    )
    torch.randint(vocabulary, (17,)).to(torch.uint16).numpy().tofile(folder / "tokens")
    return folder / "model", folder / "tokens"
