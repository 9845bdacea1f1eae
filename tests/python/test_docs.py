"""Runs the commands and the code that the manual and --help show, for a few steps each, and follows the links."""

import re
import shlex
import shutil
import sys

import pytest
from support import BUILD, COMMAND, ROOT, TEXT, run
from test_package import ENVIRONMENT, TWO

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What needs a GPU, a cluster, a download, a running job or minutes, and where the like of it is run.
ELSEWHERE = {
    r"^\./dev |^cc |a\.out": ".ci/run and test_project.py",
    "cuda": "test_gpu.py",
    "--nnodes|^mpirun|^srun|^export|^#": "test_cluster.py",
    "zerocast top": "test_monitor.py",
    "--model xl": "./dev bench large",
    "^pip |finetune_gpt2": "test_package.py",
    "finetune_with_trainer": "test_trainer.py",
    "make_tokens|--model gpt2": "test_pretrained.py",
}
SETTING = """
import itertools, torch, zerocast
from torch import nn
class Model(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).square().mean()
model, batches, generate = Model(64, 64), torch.randn(3, 1, 64), lambda: None
optimizer, config = torch.optim.AdamW(model.parameters()), "ds_config.json"
"""
# For each page with Python in it: what comes before, and what must hold afterwards.
FRAMES = {
    "pytorch.md": ("", "engine.global_steps == 3"),
    "offload.md": ("engine, *_ = zerocast.initialize(model=model, config=config)", "engine.memory()['optimizer']"),
    "pipelines.md": ("batches = itertools.repeat(tuple(batches[:2]))", "loss > 0"),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    for name in ("book.txt", "LICENSE"):
        (tmp_path / name).symlink_to(TEXT)
    (tmp_path / "ds_config.json").write_text('{"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}')
    shutil.copytree(ROOT / "tests/stored/deepspeed-0.20.3/stage-3", tmp_path / "old" / "checkpoint-500")
    return tmp_path


def blocks(page, language):
    return [code for tag, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S) if tag == language]


def run_lines(lines, folder):
    for line in lines:
        if not any(re.search(pattern, line) for pattern in ELSEWHERE):
            program, *words = shlex.split(line, comments=True)
            steps = [f"--steps={2 if '--resume' in words else 1}"] * (words[0] == "train")
            program = {"zerocast": COMMAND, "python": sys.executable}.get(program, program)
            done = run(program, *words, *steps, cwd=folder, env=ENVIRONMENT)
            assert done.stdout or done.stderr, line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "")], ids=lambda page: page.name)
def test_commands(page, folder):
    run_lines([line for block in blocks(page, "") for line in block.splitlines()], folder)


def test_each_commands_help_has_an_example_that_runs(folder):
    commands = re.findall(r"^  (\w+) ", run(COMMAND, "--help").stdout, re.M)
    run_lines([re.search("example: (.*)", run(COMMAND, name, "--help").stdout)[1] for name in commands], folder)
    assert (folder / "my-gpt2" / "model.safetensors").exists()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python(page, folder):
    before, claim = FRAMES[page.name]
    run(
        *TWO,
        "-c",
        "\n".join([SETTING, before, *blocks(page, "python"), f"assert {claim}"]),
        cwd=folder,
        env=ENVIRONMENT,
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page.name
