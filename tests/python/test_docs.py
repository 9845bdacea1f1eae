"""Runs the commands and the code that the manual and --help show, for a few steps each, and follows the links."""

import ast
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from jobs import Jobs
from support import BUILD, COMMAND, ROOT, TEXT, run
from test_cluster import KEY, MPIRUN
from test_gpu import PROGRAMS, TRAINER
from test_package import ENVIRONMENT, TWO

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_manual.py follows these, in the slow suite.
FOR_NEWCOMERS = [ROOT / "docs" / "tutorial.md", ROOT / "docs" / "recipes.md"]
RUN_HERE = [page for page in PAGES if page not in FOR_NEWCOMERS]
# Lines that are not run, and what covers them instead.
ELSEWHERE = {
    r"^\./dev [^&]*$": "test_the_commands_of_dev_exist",
    r"^srun |\$\(scontrol ": "test_launchers.py, in the slow suite",
    r"^(\./dev build && )?pip ": "test_package.py, in the slow suite",
    "^(zerocast-deepspeed|accelerate) ": "test_companion.py",
    "^(deepspeed|ds_report) ": "test_deepspeed_command.py",
    "zero_to_fp32.py": "test_to_fp32.py",
    "finetune_with_trainer": "test_trainer.py and test_manual.py",
}
INSTALLED = "export PKG_CONFIG_SYSROOT_DIR=root LD_LIBRARY_PATH=$(dirname $(find root -name libzerocast.so))"
# What brings a line down to a few steps on one machine, with no GPU, download or installation.
SMALLER = {
    r"zerocast train (?!.*--resume).*": r"\g<0> --steps=1",
    r"zerocast train .*--resume.*": r"\g<0> --steps=2",
    "--model xl": "--model tiny",
    "--ranks 8(?=.*cuda)": "--ranks 2",
    "build/zerocast( train .*--device cuda.*)": rf"{TRAINER}\1 --set train_micro_batch_size_per_gpu=1",
    "build/example-regression-cuda": f"{PROGRAMS}/example-sim",
    r"mpirun --host \S+": shlex.join([*MPIRUN, "-n", "2"]),
    "node0": "127.0.0.1",
    "~/": "",
    "zerocast top": 'zerocast top "$ENDPOINT" --count=1',
    r"\./dev build && sudo (meson install -C build)": r"\1 --no-rebuild --destdir $PWD/root",
    "sudo ldconfig": f"{INSTALLED} && export PKG_CONFIG_PATH=$LD_LIBRARY_PATH/pkgconfig",
    r"examples/finetune_gpt2\.py.*": r"\g<0> --model gpt2 --steps=1",
    r"examples/make_tokens\.py.*": r"\g<0> --model gpt2",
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
    "compile.md": (
        "engine, *_ = zerocast.initialize(model=model, config=config)",
        "engine.is_compiled",
    ),
    "rl.md": (
        "import types; prompts, sent = {}, []; model.generate = lambda: model.weight.sum()\n"
        "engine, *_ = zerocast.initialize(model=model, config=config)\n"
        "server_model = types.SimpleNamespace(load_weights=sent.extend)",
        "sequences == dict(sent)['weight'].sum()",
    ),
    "sequence-parallelism.md": (
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "sizes = {'hidden_size': 16, 'intermediate_size': 16, 'num_hidden_layers': 1, 'num_attention_heads': 2}\n"
        "model, batches = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=16)), torch.arange(15).view(3, 1, 5)\n"
        "loader = [{'input_ids': tokens, 'labels': tokens} for tokens in batches]",
        "engine.global_steps == 6",
    ),
    "recovery.md": ("engine, *_ = zerocast.initialize(model=model, config=config)", "engine.global_steps == 3"),
    "pytorch.md": ("", "engine.global_steps == 3"),
    "offload.md": ("engine, *_ = zerocast.initialize(model=model, config=config)", "engine.memory()['optimizer']"),
    "pipelines.md": ("batches = itertools.repeat(tuple(batches[:2]))", "loss > 0"),
}


@pytest.fixture
def folder(tmp_path):
    for name in ("build", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "train.c").symlink_to(ROOT / "examples" / "regression.c")
    (tmp_path / "train.py").write_text("import os; print(os.environ['RANK'], os.environ['MASTER_ADDR'])")
    (tmp_path / "job.key").write_text(KEY)
    for name in ("book.txt", "LICENSE"):
        (tmp_path / name).symlink_to(TEXT)
    (tmp_path / "ds_config.json").write_text('{"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}')
    shutil.copytree(ROOT / "tests/stored/deepspeed-0.20.3/stage-3", tmp_path / "old" / "checkpoint-500")
    return tmp_path


def blocks_in(text, language):
    return [code for tag, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S) if tag == language]


def blocks(page, language):
    return blocks_in(page.read_text(), language)


def lines_of(page):
    lines = (re.sub(r"(^|\s+)#.*", "", line) for block in blocks(page, "") for line in block.splitlines())
    return [line for line in lines if line]


def runnable(lines):
    return [line for line in lines if not any(re.search(pattern, line) for pattern in ELSEWHERE)]


def save_gpt2_of_bytes(folder):
    from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 384}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)


@pytest.fixture
def run_lines(folder, held_port):
    """Runs lines in one shell. Each must succeed, and Zerocast's own must print something."""
    jobs = Jobs(folder / "watched.json")
    path = f"{BUILD}:{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}"
    environment = ENVIRONMENT | {"PATH": path, "ZEROCAST_PORT": str(held_port.getsockname()[1])}

    def run_all(lines):
        script = ""
        for number, line in enumerate(lines):
            for pattern, replacement in SMALLER.items():
                line = re.sub(pattern, replacement, line)
            script += f"{{ {line}; }} >{number}.txt 2>&1 || {{ echo {shlex.quote(line)}; cat {number}.txt; exit 1; }}\n"
        if "cuda" in script and not TRAINER.exists():
            pytest.skip("the simulated GPU needs the CUDA toolkit's headers")
        if "mpirun" in script and not shutil.which("mpirun"):
            pytest.skip("needs Open MPI's mpirun")
        if "--model gpt2" in script:
            save_gpt2_of_bytes(folder / "gpt2")
        if "$ENDPOINT" in script:
            jobs()
            environment["ENDPOINT"] = jobs.endpoint
        run("bash", "-c", script, cwd=folder, env=environment)
        ours = {number: line for number, line in enumerate(lines) if re.search("zerocast[ .]", line)}
        assert ours, "no line runs Zerocast"
        assert not [line for number, line in ours.items() if not (folder / f"{number}.txt").read_text()]

    yield run_all
    for process in jobs.processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    "page",
    [page for page in RUN_HERE if not all(re.fullmatch(r"\./dev [^&]*", line) for line in lines_of(page))],
    ids=lambda page: page.name,
)
def test_commands(page, run_lines):
    run_lines(runnable(lines_of(page)))


def test_each_commands_help_has_an_example_that_runs(folder, run_lines):
    commands = re.findall(r"^  (\w+) ", run(COMMAND, "--help").stdout, re.M)
    run_lines([re.search("example: (.*)", run(COMMAND, name, "--help").stdout)[1] for name in commands])
    assert (folder / "my-gpt2" / "model.safetensors").exists()


def test_the_commands_of_dev_exist():
    """Running them would take minutes, or run these tests again."""
    cases = re.findall(r"^(\w[\w |-]*)\) ?", (ROOT / "dev").read_text(), re.M)
    commands = {name for case in cases for name in case.split(" | ")}
    suites = re.search(r"one suite: (.*), or", run(ROOT / "dev", "--help").stdout)[1].split(", ")
    suites += [path.stem.removeprefix("test_") for path in Path(__file__).parent.glob("test_*.py")]
    bench = ast.parse((ROOT / "bench" / "run.py").read_text())
    tables = [node for node in ast.walk(bench) if isinstance(node, ast.Dict)]
    parts = [
        key.value
        for table in tables
        for key, value in zip(table.keys, table.values, strict=True)
        if isinstance(value, ast.Attribute)
    ]
    shown = {
        found for page in PAGES for found in re.findall(r"\./dev\s(\w[\w-]*)((?: [a-z][\w-]*)*)", page.read_text())
    }
    assert {"demo", "test", "bench"} <= {command for command, _ in shown} <= commands
    for name, known in {"test": suites, "bench": [*parts, "all"]}.items():
        assert {word for command, words in shown if command == name for word in words.split()} <= {*known}


def test_python(folder):
    """In one job, since PyTorch takes longer to import than the pages take to run."""
    script = ""
    for page in (page for page in RUN_HERE if blocks(page, "python")):
        before, claim = FRAMES[page.name]
        code = "\n".join([SETTING, before, *blocks(page, "python"), f"assert {claim}", "engine.destroy()"])
        script += f"exec(compile({code!r}, {page.name!r}, 'exec'), {{}})\n"
    run(*TWO, "-c", script, cwd=folder, env=ENVIRONMENT)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], page.name
