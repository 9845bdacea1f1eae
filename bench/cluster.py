"""The benchmarks on two nodes, and the simulated ones."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time

from measure import COMMAND, HAS_BF16, PROGRAMS, alternate, finish, in_pytorch, ours, start, verdict
from nodes import Nodes, two_nodes

ALWAYS_GATHER = "zero_optimization={stage3_max_reuse_distance: 0, stage3_param_persistence_threshold: 0}"
LINK_STEPS = 9
LOSSY = {
    "8-bit weights": "zero_optimization.zero_quantized_weights=true",
    "4-bit gradients": "zero_optimization.zero_quantized_gradients=true",
    "top-k": "zerocast.compress_gradients=true",
}


def _on_both(nodes: Nodes, command: list[str]) -> list[str]:
    """A command of `ours` or `in_pytorch`, under mpirun."""
    os.environ.update(nodes.environment)
    passed = [
        word
        for name in ("DS_ACCELERATOR", "PYTHONPATH", "PATH")
        if name in os.environ or command[1] == "run"
        for word in ("-x", name)
    ]
    return [*nodes.mpirun(), *passed, *(command[command.index("--") + 1 :] if command[1] == "run" else command)]


def _bytes_in_a_step(nodes: Nodes, command: list[str]) -> float:
    """Read as the log grows, since a run ends with a sample of text whose length varies."""
    marks: list[int] = []
    with tempfile.NamedTemporaryFile("r") as log:
        job = start(_on_both(nodes, command), LINK_STEPS, log.name)
        while job.poll() is None:
            marks += [nodes.link_bytes() for line in log if '"event":"step"' in line]
            time.sleep(0.005)
        finish(job)
    return (marks[-1] - marks[0]) / (len(marks) - 1)


def link(_: argparse.Namespace) -> list[str]:
    settings = {
        "plain": [],
        "ZeRO++": ["zero_optimization.zero_hpz_partition_size=2", LOSSY["8-bit weights"], LOSSY["4-bit gradients"]],
    }
    results, moved = [], {}
    with two_nodes() as nodes:
        for name, more in settings.items():
            command = ours("wide", 4, 3, True, ALWAYS_GATHER, *more)
            moved[name] = _bytes_in_a_step(nodes, command)
            report = json.loads(subprocess.check_output([COMMAND, "plan", "--json", "--nnodes=2", *command[3:]]))
            share = 4 * report["traffic"]["between_nodes"] / moved[name]
            results.append(
                f"{name}: {moved[name] / 2**20:.0f} MiB a step; plan says {share:.3f} of that; "
                + verdict(abs(share - 1) <= 0.1, "10%")
            )
    ratio = moved["plain"] / moved["ZeRO++"]
    return [*results, f"ZeRO++ moves {ratio:.2f} times fewer bytes; {verdict(ratio >= 3.5, '3.5')}"]


def lossy(flags: argparse.Namespace) -> list[str]:
    def train(*more: str) -> tuple[float, str]:
        with tempfile.NamedTemporaryFile("r") as log:
            command = _on_both(
                nodes, ours("tiny", 4, 3, False, ALWAYS_GATHER, "train_micro_batch_size_per_gpu=4", *more)
            )
            subprocess.run(
                [*command, "--data", flags.text, "--steps=300", "--log-json", log.name], check=True, capture_output=True
            )
            events = list(map(json.loads, log))
        return statistics.mean(event["loss"] for event in events[-11:-1]), events[-1]["weights_hash"]

    with two_nodes() as nodes:
        exact, outcomes = train(), {name: train(setting) for name, setting in LOSSY.items()}
    return [
        f"{name}: a loss of {loss:.4f} against {exact[0]:.4f}; "
        + verdict(digest != exact[1] and abs(loss / exact[0] - 1) <= 0.03, "3%, with another hash")
        for name, (loss, digest) in outcomes.items()
    ]


def overhead(flags: argparse.Namespace) -> list[str]:
    with two_nodes() as nodes:
        commands = {"alone": _on_both(nodes, in_pytorch("alone", "wide", 4, HAS_BF16))}
        for name in ("zerocast 2", "zerocast 3", "deepspeed 2", "deepspeed 3"):
            commands[name] = _on_both(nodes, in_pytorch(name[:-2], "wide", 4, HAS_BF16, f"--stage={name[-1]}"))
        times = alternate("A step of wide under PyTorch, on 2 nodes of 2 ranks", commands, flags)
    shares = {n: (times[f"zerocast {n}"] - times["alone"]) / (times[f"deepspeed {n}"] - times["alone"]) for n in (2, 3)}
    return [
        f"stage {n}: {share:.2f} of DeepSpeed's overhead; {verdict(share <= 0.5, '0.5')}" for n, share in shares.items()
    ]


def simulated(_: argparse.Namespace) -> list[str]:
    results = []
    for ranks, loss in ((64, 0.01), (1024, 0), (1024, 0.01), (16384, 0)):
        seeds = range(20 if ranks < 10000 else 2)
        runs = [
            json.loads(subprocess.check_output([PROGRAMS / "simulation", str(ranks), str(seed), str(loss)]))
            for seed in seeds
        ]
        worst = {key: max(run[key] for run in (runs[::2] if key == "verdict_s" else runs)) for key in runs[0]}
        results.append(
            f"simulated, {ranks} ranks, {loss:.0%} loss, at worst: join {worst['join_s']:.2f} s, "
            f"a vote {1000 * worst['vote_s']:.0f} ms, {worst['messages_per_s']:.0f} messages a second, "
            f"a crash known in {worst['verdict_s']:.2f} s, a silent node in "
            f"{max(run['verdict_s'] for run in runs[1::2]):.1f} s; "
            + verdict(worst["join_s"] < 5 and worst["verdict_s"] < 2, "5 and 2")
        )
    return results
