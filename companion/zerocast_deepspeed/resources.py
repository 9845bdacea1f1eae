"""Which hosts a job uses, and which GPUs of each."""

import os
import re
import subprocess
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from .commands import Refused, zerocast
from .files import read_hostfile

DEFAULT_HOSTFILE = Path("/job/hostfile")
VISIBLE = "CUDA_VISIBLE_DEVICES"
MOST_RANKS = 256  # that `zerocast run` starts on a node


class Node(NamedTuple):
    host: str
    ranks: int
    gpus: str  # its CUDA_VISIBLE_DEVICES


def _count_gpus() -> int:
    """All of this machine's, whatever CUDA_VISIBLE_DEVICES says."""
    environment = {name: value for name, value in os.environ.items() if name != VISIBLE}
    report = subprocess.run(zerocast("doctor", "--device=cpu"), env=environment, capture_output=True).stdout
    found = re.search(rb"^GPUs +(\d+)", report, re.MULTILINE)
    return int(found[1]) if found else 0


def _wants_cpus() -> bool:
    return os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get(VISIBLE) in ("", "-1")


def _read_filter(flag: str, text: str, hosts: dict[str, int]) -> dict[str, set[int]]:
    named: dict[str, set[int]] = {}
    for part in map(str.strip, text.split("@")):
        host, slots = (part, None) if part in hosts or ":" not in part else part.rsplit(":", 1)
        if host not in hosts:
            raise Refused(f"{flag} names the host {host!r}, but the hosts are {', '.join(hosts)}")
        if slots is not None and not re.fullmatch(r" *[0-9]{1,6} *(, *[0-9]{1,6} *)*", slots):
            raise Refused(f"{flag} has {part!r}; it must have the form worker-0@worker-1:0,2")
        numbers = set(range(hosts[host]) if slots is None else map(int, slots.split(",")))
        if max(numbers, default=-1) >= hosts[host]:
            raise Refused(f"{flag} names slot {max(numbers)} of {host}, which has {hosts[host]}, counted from 0")
        named.setdefault(host, set()).update(numbers)
    return named


def _select(flags: Namespace, hosts: dict[str, int]) -> list[Node]:
    slots = {host: set(range(flags.num_gpus or count)) for host, count in hosts.items() if count}
    if flags.include:
        named = _read_filter("--include", flags.include, hosts)
        slots = {host: named.get(host, set()) for host in slots}
    elif flags.exclude:
        named = _read_filter("--exclude", flags.exclude, hosts)
        slots = {host: own - named.get(host, set()) for host, own in slots.items()}
    hidden = os.environ.get(VISIBLE, "") if _wants_cpus() else None
    nodes = [
        Node(host, len(own), ",".join(map(str, sorted(own))) if hidden is None else hidden)
        for host, own in slots.items()
        if own
    ]
    if not nodes:
        raise Refused(f"{'--include' if flags.include else '--exclude'} leaves no slot to run on")
    if flags.num_nodes > len(nodes):
        raise Refused(f"--num_nodes is {flags.num_nodes}, but the hostfile has only {len(nodes)}")
    return nodes[: flags.num_nodes or None]


def _this_machine(flags: Namespace, note: Callable[[str], None]) -> Node:
    if flags.num_nodes > 1:
        raise Refused(f"--num_nodes is {flags.num_nodes}, which needs a --hostfile")
    if os.environ.get(VISIBLE) and not _wants_cpus():
        if not (flags.include or flags.exclude or flags.num_gpus):
            return Node("localhost", len(os.environ[VISIBLE].strip(",").split(",")), os.environ[VISIBLE])
        note(f"{VISIBLE} is ignored, as in DeepSpeed: --num_gpus, --include and --exclude count all of the GPUs")
    count = 0 if _wants_cpus() else _count_gpus()
    if flags.num_gpus > count > 0:
        raise Refused(f"--num_gpus is {flags.num_gpus}, but this machine has {count}")
    # Without GPUs, any slot is a rank on the CPU.
    return _select(flags, {"localhost": count or (MOST_RANKS if ":" in flags.include else 1)})[0]


def find_hostfile(given: str | None) -> Path | None:
    if given is None:
        return DEFAULT_HOSTFILE if DEFAULT_HOSTFILE.is_file() else None
    if given in ("", os.devnull):
        return None
    if not (path := Path(os.path.expanduser(given))).exists():
        raise Refused(f"--hostfile is {given}, and there is no such file; leave it out to use this machine alone")
    return path


def choose_nodes(flags: Namespace, hostfile: Path | None, note: Callable[[str], None]) -> list[Node]:
    if flags.include and flags.exclude:
        raise Refused("give --include or --exclude, not both")
    if (flags.include or flags.exclude) and (flags.num_nodes or flags.num_gpus):
        raise Refused("--num_nodes and --num_gpus do not go with --include or --exclude")
    nodes = _select(flags, read_hostfile(hostfile)) if hostfile else [_this_machine(flags, note)]
    for node in nodes:
        if node.ranks > MOST_RANKS:
            raise Refused(f"{node.host} would have {node.ranks} ranks; a node may have {MOST_RANKS}")
    return nodes
