"""The package zerocast-deepspeed: what it gives an environment, and how it meets the real DeepSpeed."""

import json
import re
import sys
import zipfile
from pathlib import Path

import pytest
from support import COMMAND, ROOT, run
from test_deepspeed_command import free_port
from with_companion import SOURCE, Environment

RANKS = Path(__file__).parent / "ranks"
STAND_IN = ROOT / "python/zerocast/standin/path"
COMMANDS = ("deepspeed", "ds", "ds_report")
REFUSAL = "cannot stand beside the real DeepSpeed 0.9.9.*pip uninstall deepspeed.*pip uninstall zerocast-deepspeed"
FOUND = """
import importlib.metadata, importlib.util, sys
assert importlib.util.find_spec("deepspeed") and "torch" not in sys.modules
print(importlib.metadata.version("deepspeed"))
"""
# A small package whose files have the real DeepSpeed's names.
REAL = {
    "deepspeed/__init__.py": "IS_REAL = True\n",
    "deepspeed-0.9.9.dist-info/METADATA": "Metadata-Version: 2.1\nName: deepspeed\nVersion: 0.9.9\n",
    "deepspeed-0.9.9.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
} | {f"deepspeed-0.9.9.data/scripts/{name}": "#!/bin/sh\necho real\n" for name in COMMANDS}


def test_its_versions_are_zerocasts():
    (theirs,), (ours,) = ([*folder.rglob("METADATA")] for folder in (STAND_IN, SOURCE / "zerocast_deepspeed"))
    assert (ours.parent.name, ours.read_text()) == (theirs.parent.name, theirs.read_text())
    version = re.search(r"version: '(.*?)'", (ROOT / "meson.build").read_text())[1]
    assert (
        re.findall(r'(?:^version = "|zerocast==)(.*?)"', (SOURCE / "pyproject.toml").read_text(), re.M) == [version] * 2
    )


def test_it_is_found_without_a_flag_and_refuses_the_real_one(tmp_path):
    place = Environment(tmp_path / "venv").copy_companion()
    (tmp_path / "deepspeed").mkdir()  # for configs, as many projects have
    assert place.run(tmp_path, "python", "-c", FOUND).stdout.endswith("+zerocast\n")
    place.run(tmp_path, "zerocast-deepspeed", "link")
    (tmp_path / "deepspeed" / "__init__.py").touch()
    assert f"real DeepSpeed in {tmp_path}" in place.run(tmp_path, "python", "-c", "import deepspeed", status=1).stderr
    (tmp_path / "deepspeed" / "__init__.py").unlink()
    for name, text in REAL.items():
        (place.packages / name).parent.mkdir(parents=True, exist_ok=True)
        (place.packages / name).write_text(text)
    assert re.search(REFUSAL, place.run(tmp_path, "python", "-c", "import deepspeed", status=1).stderr)
    for command in (["deepspeed", "train.py"], ["ds_report"], ["zerocast-deepspeed", "link"]):
        assert re.search(REFUSAL, place.run(tmp_path, *command, status=2).stderr)
    origin = "import importlib.util; print(importlib.util.find_spec('deepspeed').origin)"
    asked = place.run(tmp_path, COMMAND, "run", "--replace-deepspeed", "--", "python", "-c", origin)
    assert Path(asked.stdout.strip()).parent == STAND_IN


def test_only_its_own_commands_are_replaced_or_removed(tmp_path):
    place = Environment(tmp_path / "venv").copy_companion()
    place.add_program("ds", "another's")
    assert "ds belongs to something else" in place.run(tmp_path, "zerocast-deepspeed", "link", status=2).stderr
    assert not (place.programs / "deepspeed").exists()
    (place.programs / "ds").unlink()
    for _ in range(2):
        place.run(tmp_path, "zerocast-deepspeed", "link")
    place.add_program("ds", "another's")
    place.run(tmp_path, "zerocast-deepspeed", "unlink")
    assert [name for name in COMMANDS if (place.programs / name).exists()] == ["ds"]
    assert (place.programs / "ds").read_text() == "another's"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, SOURCE)
    (ours,) = folder.iterdir()
    with zipfile.ZipFile(real := folder / "deepspeed-0.9.9-py3-none-any.whl", "w") as archive:
        record = "deepspeed-0.9.9.dist-info/RECORD"
        for name, text in (REAL | {record: "".join(f"{name},,\n" for name in [*REAL, record])}).items():
            (entry := zipfile.ZipInfo(name)).external_attr = 0o100755 << 16
            archive.writestr(entry, text)
    return ours, real


def pip(place, *words, **options):
    flags = ["--no-index", "--no-deps"] if words[0] == "install" else ["-y"]
    return place.run(place.programs.parent, "python", "-m", "pip", *words, *flags, **options)


def files_of(place):
    paths = [path for path in place.programs.parent.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path: path.read_bytes() for path in paths if not path.is_symlink()}


@pytest.mark.slow
def test_installed_after_the_real_one(tmp_path, wheels):
    place, (ours, real) = Environment(tmp_path / "venv", ["pip"]), wheels
    pip(place, "install", real)
    before = files_of(place)
    pip(place, "install", ours)
    assert before.items() < files_of(place).items()
    assert re.search(REFUSAL, place.run(tmp_path, "python", "-c", "import deepspeed", status=1).stderr)
    assert re.search(REFUSAL, place.run(tmp_path, "zerocast-deepspeed", "link", status=2).stderr)
    pip(place, "uninstall", "zerocast-deepspeed")
    assert files_of(place) == before
    place.run(tmp_path, "python", "-c", "from deepspeed import IS_REAL")

    # The message's other cure.
    pip(place, "install", ours)
    pip(place, "uninstall", "deepspeed")
    place.run(tmp_path, "zerocast-deepspeed", "link")
    assert "Zerocast's stand-in" in place.run(tmp_path, "deepspeed", "--help").stdout


@pytest.mark.slow
def test_installed_before_the_real_one(tmp_path, wheels):
    place, (ours, real) = Environment(tmp_path / "venv", ["pip"]), wheels
    pip(place, "install", ours)
    place.run(tmp_path, "zerocast-deepspeed", "link")
    assert "already satisfied" in pip(place, "install", "deepspeed>=0.16").stdout
    before = files_of(place)
    assert "installed by zerocast-deepspeed" in " ".join(pip(place, "install", real, status=1).stderr.split())
    assert files_of(place) == before

    pip(place, "install", "--ignore-installed", real)
    assert re.search(REFUSAL, place.run(tmp_path, "python", "-c", "import deepspeed", status=1).stderr)
    place.run(tmp_path, "zerocast-deepspeed", "unlink")
    pip(place, "uninstall", "zerocast-deepspeed")
    assert [place.run(tmp_path, name).stdout for name in COMMANDS] == ["real\n"] * 3
    place.run(tmp_path, "python", "-c", "from deepspeed import IS_REAL")


@pytest.mark.slow
def test_a_command_that_is_left_behind_says_so(tmp_path, wheels):
    place = Environment(tmp_path / "venv", ["pip"])
    pip(place, "install", wheels[0])
    place.run(tmp_path, "zerocast-deepspeed", "link")
    pip(place, "uninstall", "zerocast-deepspeed")
    assert "has been uninstalled" in place.run(tmp_path, "deepspeed", status=127).stderr
    assert "No module named 'deepspeed'" in place.run(tmp_path, "python", "-c", "import deepspeed", status=1).stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory, wheels):
    place = Environment(tmp_path_factory.mktemp("venv"), ["*"])
    pip(place, "install", wheels[0])
    run(place.programs / "zerocast-deepspeed", "link")
    return place


ONE_NODE = ["--num_machines=1", "--rdzv_backend=static", "--main_process_ip=127.0.0.1"]
TWO_NODES = ["--num_machines=2", "--machine_rank=0", "--deepspeed_hostfile=hosts"]


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [ONE_NODE, TWO_NODES], ids=["one node", "two nodes"])
def test_accelerate_launch_needs_no_flag(tmp_path, installed, nodes):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1\n")
    launch = ["python", "-m", "accelerate.commands.launch", "--use_deepspeed", "--zero_stage=3", "--num_processes=2"]
    launch += [*nodes, f"--main_process_port={free_port()}", RANKS / "under_accelerate_launch.py"]
    done = installed.run(tmp_path, *launch, variables={"DS_ACCELERATOR": "cpu", "HF_TOKEN": "a-secret"})
    assert "gives Zerocast" in done.stderr
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first.pop("error") < 1e-5
    assert first == {"engine": "zerocast", "stage": 3, "ranks": 2, "token": "a-secret"}
    assert not (tmp_path / ".deepspeed_env").exists()
    assert nodes is ONE_NODE or "a-secret" not in (tmp_path / "ssh.log").read_text()
