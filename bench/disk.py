"""The parts of the benchmark that use a disk."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from measure import COMMAND, HAS_BF16, PROGRAMS, alternate, in_pytorch, ours, peak_mib, verdict

LARGE_MODEL_MIB, EXPORT_MIB = 1536, 512


def scratch(flags: argparse.Namespace) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=flags.folder)


def cached_mib() -> float:
    return int(Path("/proc/meminfo").read_text().split("\nCached:")[1].split()[0]) / 1024


def on_disk(folder: str) -> list[str]:
    keys = ("device=nvme", f"nvme_path={folder}")
    return [f"zero_optimization.offload_{part}.{key}" for part in ("optimizer", "param") for key in keys]


def large(flags: argparse.Namespace) -> list[str]:
    cached = [cached_mib()]
    with scratch(flags) as folder:
        command = [*ours("xl", 1, 3, True, *on_disk(folder)), f"--out={folder}/saved"]
        peak = peak_mib(command, also=lambda: cached.append(cached_mib()), until_exit=True)  # with its save
        export = subprocess.Popen(
            [COMMAND, "checkpoint", "export", f"{folder}/saved", f"{folder}/whole"], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(export.pid, 0)
        exported = usage.ru_maxrss / 1024
    return [
        f"xl, 1 rank, bf16, all on disk: {peak:.0f} MiB, and {max(cached) - cached[0]:.0f} MiB more page cache; "
        + verdict(0 < peak + max(cached) - cached[0] <= LARGE_MODEL_MIB, str(LARGE_MODEL_MIB)),
        f"xl, its export: {exported:.0f} MiB; {verdict(status == 0 and exported < EXPORT_MIB, str(EXPORT_MIB))}",
    ]


def fio_rate(folder: str, read_share: float) -> float:
    settings = "--ioengine=io_uring --direct=1 --rw=rw --bs=1M --iodepth=32 --size=3G --loops=2 --output-format=json"
    command = [
        "fio",
        "--name=mix",
        f"--directory={folder}",
        f"--rwmixread={round(100 * read_share)}",
        *settings.split(),
    ]
    # Huge pages, as ours are: on small ones a request has many segments, and some drives slow to a third.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    job = json.loads(subprocess.check_output(command, env=environment))["jobs"][0]
    return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])


def swapper(flags: argparse.Namespace) -> list[str]:
    rates, peers = [], []
    for _ in range(flags.rounds):
        with scratch(flags) as folder:
            lines = subprocess.check_output([PROGRAMS / "swap-speed", folder], text=True).splitlines()
            read, written, seconds = (sum(map(float, column)) for column in zip(*map(str.split, lines), strict=True))
            rates.append((read + written) / seconds)
            peers.append(fio_rate(folder, read / (read + written)))
    rate, peer = statistics.median(rates), statistics.median(peers)
    return [f"the update moves {rate / 1e9:.2f} GB/s, {rate / peer:.2f} of fio; {verdict(rate >= 0.85 * peer, '0.85')}"]


def offload(flags: argparse.Namespace) -> list[str]:
    with scratch(flags) as folder:
        commands = {
            name: in_pytorch(name.split()[0], "wide", 2, HAS_BF16, "--stage=3", f"--nvme={folder}", *name.split()[1:])
            for name in ("zerocast", "deepspeed", "deepspeed --pipelined")
        }
        times = alternate("A step of wide under PyTorch, with the optimizer on disk", commands, flags)
        peer = min(list(times)[1:], key=times.__getitem__)
        ratio, peak, peers = times[peer] / times["zerocast"], peak_mib(commands["zerocast"]), peak_mib(commands[peer])
    return [
        f"wide, optimizer on disk: {ratio:.2f} times as fast as {peer}; {verdict(ratio >= 1.3, '1.3')}",
        f"wide, optimizer on disk: {peak:.0f} MiB a rank, against {peers:.0f}; {verdict(peak <= peers, 'no more')}",
    ]


def checkpoint(flags: argparse.Namespace) -> list[str]:
    with scratch(flags) as folder:
        engines = ("zerocast", "deepspeed", "fsdp2")
        pauses = alternate(
            "The pause for a save of wide under PyTorch",
            {name: in_pytorch(name, "wide", 2, HAS_BF16, "--stage=3", f"--save={folder}") for name in engines},
            flags,
        )
    shares = {peer: (pauses["zerocast"] / pauses[peer], target) for peer, target in (("deepspeed", 0.2), ("fsdp2", 1))}
    return [
        f"wide, a background save: {share:.2f} of the pause of {peer}; {verdict(share <= target, str(target))}"
        for peer, (share, target) in shares.items()
    ]
