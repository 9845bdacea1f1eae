"""The zero_to_fp32.py in a checkpoint's folder, and the command behind it."""

import json
import os
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, run
from test_package import ENVIRONMENT
from zerocast.import_deepspeed.__main__ import convert
from zerocast.to_fp32 import SCRIPT, leave_script
from zerocast.to_fp32.__main__ import main
from zerocast.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

STORED = ROOT / "tests/stored/deepspeed-0.20.3/stage-3"
SAVES = """
import torch, zerocast
model = torch.nn.Linear(8, 8)
torch.save(model.state_dict(), "expected.pt")
config = {"optimizer": {"type": "AdamW"}, "zerocast": {"checkpoint": {"background": True}}}
engine, *_ = zerocast.initialize(model=model, config=config | {"zero_optimization": {"stage": 3}})
engine.save_checkpoint("saved")
engine.wait_for_checkpoint()
"""


def test_the_script_in_a_saved_checkpoint(tmp_path):
    run(sys.executable, "-c", SAVES, cwd=tmp_path, env=ENVIRONMENT)
    assert os.access(tmp_path / "saved/zero_to_fp32.py", os.X_OK)
    run(sys.executable, "zero_to_fp32.py", ".", "out/", cwd=tmp_path / "saved", env=ENVIRONMENT)
    written, expected = (torch.load(tmp_path / name) for name in ("saved/out/pytorch_model.bin", "expected.pt"))
    torch.testing.assert_close(dict(written), dict(expected), rtol=0, atol=0)


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["zero_to_fp32.py", *map(str, words)])
    return main()


def test_its_flags(tmp_path, monkeypatch, capsys):
    flags = ["--safe_serialization", "--max_shard_size=100", "--exclude_frozen_parameters", "-t", "global_step3"]
    assert command(monkeypatch, STORED, tmp_path, *flags) == 0
    files = {*json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values()}
    written = {name: value for file in files for name, value in load_file(tmp_path / file).items()}
    expected = get_fp32_state_dict_from_zero_checkpoint(STORED, exclude_frozen_parameters=True)
    assert len(files) > 1
    torch.testing.assert_close(written, dict(expected), rtol=0, atol=0)
    for flag, named in (("--tag=absent", "absent"), ("--max_shard_size=much", "much")):
        assert command(monkeypatch, STORED, tmp_path / "other", flag) == 2
        assert named in capsys.readouterr().err
    with pytest.raises(ValueError, match="absent"):
        command(monkeypatch, STORED, tmp_path / "other", "--tag=absent", "--debug")


def test_it_takes_the_place_of_deepspeeds_and_never_fails_a_save(tmp_path):
    convert(STORED, None, tmp_path / "ours")
    script = tmp_path / "ours/zero_to_fp32.py"
    assert script.read_bytes() == SCRIPT
    script.write_text("import deepspeed")
    leave_script(script.parent)
    assert script.read_bytes() == SCRIPT
    (tmp_path / "zero_to_fp32.py").mkdir()
    with pytest.warns(UserWarning, match="cannot write"):
        leave_script(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["ours", "zero_to_fp32.py"]
