"""The importer of DeepSpeed's checkpoints. ranks/from_deepspeed.py wrote the stored ones."""

import json
import os
import shutil
import sys

import pytest
import torch
import zerocast
from from_deepspeed import CASES, Model
from safetensors.torch import load_file
from support import COMMAND, ROOT, run
from test_package import ENVIRONMENT, RANKS, TWO
from zerocast.import_deepspeed import pickles
from zerocast.import_deepspeed.__main__ import convert
from zerocast.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

STORED = ROOT / "tests" / "stored" / "deepspeed-0.20.3"
IMPORT = [sys.executable, "-m", "zerocast.import_deepspeed"]
SECOND_RANK = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("origin", ["stored", pytest.param("fresh", marks=pytest.mark.slow)])
def test_two_ranks_of_deepspeed_go_on_as_three_of_ours(tmp_path, origin):
    source = STORED if origin == "stored" else tmp_path / "theirs"
    if origin == "fresh":
        run(*TWO, RANKS / "from_deepspeed.py", "deepspeed", source, env=ENVIRONMENT, timeout=1200)
    for case in CASES:
        convert(source / case, None, tmp_path / case)
        run(COMMAND, "checkpoint", "verify", tmp_path / case)
    three = [COMMAND, "run", "--ranks=3", "--", sys.executable]
    errors = json.loads(run(*three, RANKS / "from_deepspeed.py", "zerocast", tmp_path, env=ENVIRONMENT).stdout)
    assert errors.pop("bf16") < 0.03
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("case", ["stage-1", "stage-2", "stage-3"])
def test_whole_weights_come_from_either_format(tmp_path, case):
    convert(STORED / case, None, tmp_path / "ours")
    torch.manual_seed(0)
    start = Model()
    for folder in (STORED / case, tmp_path / "ours"):
        (model := Model()).load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder))
        trained = torch.cat([value.flatten() for value in model.parameters() if value.requires_grad])
        assert torch.equal(trained, load_file(folder / "expected.safetensors")["half"])
        assert torch.equal(model.layers[1].weight, start.layers[1].weight) and torch.equal(model.shift, start.shift)
        assert "layers.1.weight" not in get_fp32_state_dict_from_zero_checkpoint(folder, exclude_frozen_parameters=True)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


DAMAGE = {
    f"{SECOND_RANK} is missing": lambda folder: (folder / SECOND_RANK).unlink(),
    "rank_1_mp_rank_00_model_states.pt is missing": lambda folder: (
        folder / SECOND_RANK.replace("optim", "model")
    ).unlink(),
    "not allowed.*mkdir": lambda folder: torch.save({"x": MakesFolder(folder / "ran")}, folder / SECOND_RANK),
    f"{SECOND_RANK} cannot be read": lambda folder: os.truncate(folder / SECOND_RANK, 2000),
    "not a ZeRO checkpoint": lambda folder: torch.save({"optimizer_state_dict": {}}, folder / SECOND_RANK),
    "mp_rank_01_model_states.pt is of a": lambda folder: (folder / "global_step3/mp_rank_01_model_states.pt").touch(),
    "is no tag": lambda folder: (folder / "latest").write_text("../elsewhere"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name_and_left_untouched(tmp_path, words):
    DAMAGE[words](source := shutil.copytree(STORED / "stage-3", tmp_path / "source"))
    before = contents(tmp_path)
    with pytest.raises(pickles.Refused, match=words):
        convert(source, None, tmp_path / "new")
    assert contents(tmp_path) == before
    assert os.listdir(tmp_path) == ["source"] and not (source / "ran").exists()


def test_the_command_needs_no_deepspeed_and_replaces_nothing(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise SystemExit('DeepSpeed was imported')")
    options = {"cwd": tmp_path, "env": ENVIRONMENT}
    assert "from stage 2 on 2 ranks" in run(*IMPORT, STORED / "stage-2", "new", **options).stdout
    assert "exists already" in run(*IMPORT, STORED / "stage-1", "new", status=2, **options).stderr


def test_loading_an_unconverted_checkpoint_points_to_the_importer():
    engine, *_ = zerocast.initialize(model=Model(), config="zero3", dist_init_required=False)
    with pytest.raises(zerocast.ZerocastError, match=r"python -m zerocast\.import_deepspeed"):
        engine.load_checkpoint(STORED / "stage-1")
    zerocast.shutdown()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    count, folder = 1 << 27, tmp_path / "large"
    folder.mkdir()
    shard = {"zero_stage": 2, "partition_count": [1], "single_partition_of_fp32_groups": [torch.ones(count)]}
    shard["base_optimizer_state"] = [{"exp_avg": torch.ones(count), "exp_avg_sq": torch.ones(count)}]
    torch.save({"optimizer_state_dict": shard}, folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    model = {"param_shapes": [{"w": [count]}], "module": {}, "global_steps": 1, "skipped_steps": 0}
    torch.save(model | {"ds_config": {}, "lr_scheduler": None}, folder / "mp_rank_00_model_states.pt")
    os.sync()
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read())); "
    program = [sys.executable, "-c", report + "from zerocast.import_deepspeed.__main__ import main; main()"]
    small, large = (
        int(run(*program, source, tmp_path / name, env=ENVIRONMENT).stdout.split("VmHWM:")[1].split()[0]) / 1024
        for source, name in ((STORED / "stage-2", "a"), (folder, "b"))
    )
    print(f"peaks of {small:.0f} and {large:.0f} MiB")
    assert (tmp_path / "b" / "latest").exists() and large - small < 100
