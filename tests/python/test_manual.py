"""Follows the README's first screen, the tutorial and the recipes, with the commands and code that they show."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from debian import make_root
from safetensors.torch import load_file
from support import BUILD, ROOT, TEXT, run
from test_deepspeed_command import free_port
from test_docs import FOR_NEWCOMERS, blocks, blocks_in, lines_of
from test_package import ENVIRONMENT
from test_signals import PREEMPTED
from with_companion import Environment

pytestmark = pytest.mark.slow

TUTORIAL, RECIPES = FOR_NEWCOMERS
# Unbuffered, since a person at a terminal sees each line as it is printed.
SHELL = ENVIRONMENT | {"PATH": f"{BUILD}:{Path(sys.executable).parent}:{ENVIRONMENT['PATH']}", "PYTHONUNBUFFERED": "1"}
OWN_LOOP = "A training loop of your own"


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "LICENSE").symlink_to(TEXT)
    return tmp_path


# The mounts are the namespace's own, so they end with it.
IN_ROOT = """
mount -t proc proc "$0/proc"
mount --rbind /dev "$0/dev"
mount --rbind /sys "$0/sys"
exec chroot "$0" env -i -C /checkout HOME=/root PATH=/venv/bin:/usr/sbin:/usr/bin PYTHONUNBUFFERED=1 "$@"
"""
# What a machine needs to reach its mirrors of packages and models.
NETWORK_FILES = ["/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf", "/etc/ssl/certs/ca-certificates.crt"]
NETWORK_VARIABLES = r"HF_(HUB_.*|ENDPOINT)|PIP_(CERT|INDEX_URL)|SSL_CERT_FILE|REQUESTS_CA_BUNDLE|(?i:https?_proxy)"


@pytest.fixture
def fresh_checkout(tmp_path):
    """In a Debian with only Python, and the empty virtual environment that the README asks for."""
    root = make_root(tmp_path / "root", "--include=python3-venv,ca-certificates")
    for file in filter(os.path.exists, NETWORK_FILES):
        shutil.copyfile(file, root / file.lstrip("/"))
    shutil.copytree(ROOT, root / "checkout", ignore=shutil.ignore_patterns(".*", "build", "build-*", "__pycache__"))
    enter("python3 -m venv /venv", root / "checkout")
    yield root / "checkout"
    shutil.copy(root / "checkout" / "transcript.txt", tmp_path)
    shutil.rmtree(root)


def words_of(line, folder):
    if not (folder.parent / "etc" / "debian_version").exists():
        return shlex.split(line)
    passed = [f"{name}={value}" for name, value in os.environ.items() if re.fullmatch(NETWORK_VARIABLES, name)]
    return ["unshare", "--mount", "bash", "-ec", IN_ROOT, folder.parent, *passed, *shlex.split(line)]


def enter(line, folder, status=0):
    """All that the command prints. It is also kept in the folder, for whoever updates a page."""
    done = run(*words_of(line, folder), cwd=folder, env=SHELL, status=status, timeout=1800)
    return keep(folder, line, done.stdout + done.stderr)


def keep(folder, line, printed):
    with (folder / "transcript.txt").open("a") as transcript:
        transcript.write(f"$ {line}\n{printed}\n")
    return printed


def run_python(code, folder):
    (folder / "script.py").write_text(code)
    return enter("python script.py", folder)


def without_numbers(text):
    return re.sub(r"\d[\d.]*(e-\d+)?", "0", text)


def assert_shows(shown, printed, form=str):
    """Three dots stand for what the page leaves out."""
    assert not [part for part in re.split(r"\n|\.\.\.", shown) if form(part) not in form(printed)], printed


def steps_in(printed):
    return [float(loss) for loss in re.findall(r"^\{'loss': '([^']+)'", printed, re.M)]


def watch_and_interrupt(train, top, folder):
    """What each printed. The job has an endpoint of its own, since the machine may run others."""
    endpoint = f"ipc://@manual-{uuid.uuid4().hex}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": folder, "process_group": 0}
    with subprocess.Popen(words_of(f"env ZEROCAST_MONITOR={endpoint} {train}", folder), env=SHELL, **options) as job:
        try:
            printed = ""
            while len(steps_in(printed)) < 8:
                line = job.stdout.readline()
                assert line, printed
                printed += line
            screen = enter(f"{top} {endpoint} --count 1", folder)
            os.killpg(job.pid, signal.SIGINT)
            printed += job.stdout.read()
            assert job.wait() == -signal.SIGINT, printed
        finally:
            job.kill()
    return keep(folder, train, printed), screen


@pytest.mark.timeout(3600)
def test_the_tutorial_in_a_fresh_debian(fresh_checkout):
    checkout = fresh_checkout
    build, install, doctor, download, plan, train, top, resume, export = lines_of(TUTORIAL)
    (config,), (load,) = blocks(TUTORIAL, "json"), blocks(TUTORIAL, "python")
    ready, planned, first_steps, screen, stopped, last_steps, exported, answers = blocks(TUTORIAL, "text")

    enter(build, checkout)
    enter(install, checkout)
    assert_shows(ready, enter(doctor, checkout))
    printed = enter(download, checkout, status=None)
    if not (checkout / "smollm" / "model.safetensors").exists():
        pytest.skip(f"the model cannot be had: {printed}")
    (checkout / "ds_config.json").write_text(config)
    assert_shows(planned, enter(plan, checkout))
    assert "The cheapest change" in enter(plan.replace("4GiB", "1GiB"), checkout)

    before, watched = watch_and_interrupt(train, top, checkout)
    after = enter(resume, checkout)
    losses = steps_in(before + after)
    assert_shows(first_steps + stopped + last_steps, before + after, without_numbers)
    assert len(losses) == 30, "a step was lost or repeated"
    assert steps_in(first_steps) == pytest.approx(losses[: len(steps_in(first_steps))], rel=0.02)
    assert steps_in(last_steps)[-1] == pytest.approx(losses[-1], rel=0.02)
    labels = re.sub(r"^ +\d.*", "", screen, flags=re.M)  # a rank's row depends on the moment
    assert {*re.findall(r"[a-z_]{3,}", labels)} <= {*re.findall(r"[a-z_]{3,}", watched)}

    assert_shows(exported, enter(export, checkout))
    assert_shows(answers, run_python(load, checkout))
    ours, trainers = weights_in(checkout / "my-model"), weights_in(checkout / "finetuned")
    assert all(torch.equal(ours[name], trainers[name]) for name in trainers)


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def changed_weights(folder, other):
    ours, theirs = weights_in(folder), weights_in(other)
    return {name for name in theirs if not torch.equal(ours[name], theirs[name])}


def save_tiny_model(folder):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=384, eos_token_id=1)).save_pretrained(folder)
    ByT5Tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def model(checkout):
    return save_tiny_model(checkout / "smollm")


def test_the_readmes_first_screen(checkout):
    # A folder of the model's name is taken before the hub.
    model = save_tiny_model(checkout / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    install, train = blocks(ROOT / "README.md", "")[0].splitlines()
    assert install == " && ".join(lines_of(TUTORIAL)[:2])
    enter(train, checkout)
    assert changed_weights(checkout / "finetuned", model)


def recipe(title, language=""):
    """The one block of that language under the title."""
    (block,) = blocks_in(RECIPES.read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0], language)
    return block


def run_loop(title, folder, before="", after="", status=0):
    """The recipe at the end of the common script, between a test's own lines."""
    # With no weight kept whole, the tiny model is sharded as a real one is.
    start = recipe(OWN_LOOP, "python").replace('"stage": 3', '"stage": 3, "stage3_param_persistence_threshold": 0')
    (folder / "train.py").write_text("\n".join([start, before, recipe(title, "python"), after]))
    return enter(recipe(OWN_LOOP), folder, status)


def test_every_block_of_the_recipes_has_a_test():
    assert (len(blocks(RECIPES, "")), len(blocks(RECIPES, "python"))) == (4, 5)


def test_lora_and_merging(checkout, model):
    enter(recipe("LoRA and merging"), checkout)
    run_python(recipe("LoRA and merging", "python"), checkout)
    assert {name.split(".")[-2] for name in changed_weights(checkout / "merged", model)} == {"q_proj", "v_proj"}


def test_reinforcement_learning(checkout, model):
    assert "step 10  reward" in enter(recipe("Reinforcement learning"), checkout)


def test_accelerate_launch(checkout, model):
    place = Environment(checkout / "venv", ["*"]).copy_companion()
    place.add_program("accelerate", f"#!{place.python}\nfrom accelerate.commands.accelerate_cli import main\nmain()\n")
    _uninstall, _install, link, launch = map(shlex.split, recipe("accelerate launch").splitlines())
    place.run(checkout, *link)
    launch.insert(2, f"--main_process_port={free_port()}")
    done = place.run(checkout, *launch, variables={"DS_ACCELERATOR": "cpu"})
    assert "gives Zerocast" in done.stderr
    assert len([*checkout.glob("finetuned/checkpoint-20/*/*.safetensors")]) == 2, "one for each rank"
    assert changed_weights(checkout / "finetuned", model)


def test_logging_gradients(checkout, model):
    check = "assert abs(torch.tensor([*norms.values()]).norm() / engine.get_global_grad_norm() - 1) < 1e-4"
    assert run_loop("Logging gradients", checkout, after=check).count("the largest is") == 10


# PyTorch's own average of a whole copy, which starts from the same weights.
PLAIN_AVERAGE = """
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn
plain = AveragedModel(AutoModelForCausalLM.from_pretrained("smollm"), avg_fn=get_ema_avg_fn(0.9))
plain.update_parameters(model)
step = engine.step
engine.step = lambda: (step(), plain.update_parameters(model))
"""


def test_a_moving_average(checkout, model):
    save = "plain.module.save_pretrained('plain', is_main_process=engine.global_rank == 0)"
    run_loop("A moving average of the weights", checkout, PLAIN_AVERAGE, save)
    torch.testing.assert_close(weights_in(checkout / "averaged"), weights_in(checkout / "plain"), rtol=0, atol=1e-6)
    assert changed_weights(checkout / "averaged", model) == weights_in(model).keys()


SIGNAL_IN_STEP_4 = """
import signal
def signal_or_report(*_):
    if engine.global_rank == 0:
        print("batch", engine.global_steps)
    if engine.global_steps == 3:
        signal.raise_signal(signal.SIGUSR1)
model.register_forward_pre_hook(signal_or_report)
"""


def test_slurms_signal_saves_and_the_next_job_goes_on(checkout, model):
    """test_launchers.py runs the batch script."""
    printed = run_loop("Slurm", checkout, SIGNAL_IN_STEP_4, status=PREEMPTED)
    printed += run_loop("Slurm", checkout, SIGNAL_IN_STEP_4)
    assert re.findall(r"^batch (\d+)", printed, re.M) == [*map(str, range(10))]
    assert (checkout / "saved" / "latest").read_text().strip() == "global_step10"
