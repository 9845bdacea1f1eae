"""PyTorch jobs that are signalled from outside. ranks/lifetime.py has the cases that need no job of their own."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
from support import COMMAND, run
from test_package import ENVIRONMENT, RANKS, TWO
from test_signals import PREEMPTED
from test_trainer import REPLACED


def preempt(command, lines, delay_s, send):
    """What the job printed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
    with subprocess.Popen(command, process_group=0, **options) as job:
        try:
            printed = "".join(job.stdout.readline() for _ in range(lines))
            time.sleep(delay_s)
            send(job.pid, signal.SIGTERM)
            printed += job.stdout.read()
            report = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert job.returncode == PREEMPTED, report
    assert "is saved in" in report
    return printed


def test_a_signal_to_every_process_spares_the_loaders_workers(tmp_path):
    preempt([*TWO, RANKS / "preempted.py", "loop", tmp_path], 3, 0, os.killpg)
    assert "is whole" in run(COMMAND, "checkpoint", "verify", tmp_path / "saved").stdout


@pytest.mark.slow
def test_the_257th_engine_starts_when_the_others_were_dropped():
    script = """import gc, torch, zerocast
for number in range(260):
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
    engine, *_ = zerocast.initialize(model=torch.nn.Linear(2, 2), config=config)
    if not number:
        gc.freeze()
print(len(zerocast.world.current().rendezvous.members))"""
    assert run(sys.executable, "-c", script, env=ENVIRONMENT).stdout == "3\n"


@pytest.mark.slow
def test_trainer_preempted_ten_times_ends_with_the_weights_of_an_unbroken_run(tmp_path):
    import torch
    from safetensors.torch import load_file

    command, chance, printed = [*REPLACED, RANKS / "preempted.py", "trainer"], random.Random(0), ""
    run(*command, tmp_path / "unbroken", env=ENVIRONMENT)
    for _ in range(10):
        moment = chance.randint(1, 6), chance.uniform(0, 0.08), chance.choice([os.kill, os.killpg])
        printed += preempt([*command, tmp_path / "broken"], *moment)
    printed += run(*command, tmp_path / "broken", env=ENVIRONMENT).stdout
    assert [int(line.split()[1]) for line in printed.splitlines() if line.startswith("step ")] == [*range(120)]
    ours, expected = (load_file(tmp_path / name / "whole" / "model.safetensors") for name in ("broken", "unbroken"))
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[name], expected[name]) for name in expected)
