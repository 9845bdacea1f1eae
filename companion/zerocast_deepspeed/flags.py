"""The flags of the `deepspeed` command."""

import argparse
import re
from collections.abc import Callable

from .commands import Refused
from .resources import MOST_RANKS

ELASTIC = "start the ranks with elastic torchrun"
# DeepSpeed's flags that cannot act here, and what to do instead.
REFUSED = {
    "--autotuning": "`zerocast plan` forecasts a config's memory and traffic",
    "--launcher_args": "put options for ssh in PDSH_SSH_ARGS_APPEND, or in ~/.ssh/config",
    "--save_pid": "the process that you start is the launcher, so signal that",
    "--elastic_training": ELASTIC,
    "--min_elastic_nodes": ELASTIC,
    "--max_elastic_nodes": ELASTIC,
}
OTHER_LAUNCHERS = {"openmpi": "mpirun", "mvapich": "mpiexec", "mpich": "mpiexec", "impi": "mpiexec", "slurm": "srun"}


def _number(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return number


def _count(most: int) -> Callable[[str], int]:
    """DeepSpeed's -1 stands for all there are, which is 0 here."""
    some = _number(1, most)

    def count(text: str) -> int:
        return 0 if text == "-1" else some(text)

    return count


def _cores(text: str) -> list[int]:
    found = [re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part.strip()) for part in text.split(",")]
    runs = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in found]
    if not all(runs):
        raise argparse.ArgumentTypeError(f"{text!r} does not have the form 0,2-5")
    return list(dict.fromkeys(core for run in runs for core in run))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "deepspeed",
        usage="deepspeed [FLAG]... SCRIPT [ARG]...",
        description="Zerocast's stand-in for DeepSpeed's launcher. It starts a rank for each GPU, here or over ssh.",
        epilog="example: deepspeed --num_gpus 2 train.py",
    )
    add, port = parser.add_argument, _number(1, 65535)

    def switch(*names: str, help: str) -> None:
        add(*names, action="store_true", help=help)

    add("-H", "--hostfile", metavar="FILE", help="lines such as `worker-1 slots=8` (/job/hostfile, if that exists)")
    add("-i", "--include", default="", metavar="SLOTS", help="only these, as in worker-0@worker-1:0,2 or localhost:1")
    add("-e", "--exclude", default="", metavar="SLOTS", help="all but these")
    add("--num_nodes", type=_count(1 << 20), default=0, metavar="N", help="only the first N hosts")
    add("--num_gpus", "--num_accelerators", type=_count(MOST_RANKS), default=0, metavar="N", help="ranks on each node")
    add("--master_addr", metavar="HOST", help="the first node's address (asked of that node)")
    add("--master_port", type=port, metavar="PORT", help="it and the next are used (29500; on one node, a free one)")
    switch("--module", help="SCRIPT is a module, as for python -m")
    switch("--no_python", help="SCRIPT is a program")
    switch("--no_local_rank", help="do not pass --local_rank=N to SCRIPT")
    switch("--no_ssh", help="start only this node's ranks; run the command on each node")
    add("--node_rank", type=int, default=-1, metavar="I", help="with --no_ssh, this node's place among the hosts")
    add("--ssh_port", type=port, metavar="PORT", help="the port of the hosts' ssh servers")
    add("--venv_script", metavar="FILE", help="each host's shell reads it first")
    switch("--force_multi", help="use ssh for a single host too")
    switch("--no_ssh_check", help="there is no separate check, so this always holds")
    add("--launcher", type=str.lower, default="pdsh", metavar="NAME", help="pdsh, for which plain ssh is used")
    add("--enable_each_rank_log", metavar="FOLDER", help="each rank's output goes to a file there")
    switch("--bind_cores_to_rank", help="give each rank its own share of the cores")
    add("--bind_core_list", type=_cores, metavar="CORES", help="the cores to share, as in 0,2-5")
    levels = ["debug", "info", "warning", "error", "critical"]
    add("--log_level", choices=levels, default="info", help="error and critical hide the launcher's notes")
    add("-q", "--quiet", action="store_const", dest="log_level", const="error", help="the same as --log_level error")
    for name in REFUSED:
        add(name, nargs="?", const=True, help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def parse() -> argparse.Namespace:
    flags = _parser().parse_args()
    for name, advice in REFUSED.items():
        if getattr(flags, name.removeprefix("--")):
            raise Refused(f"Zerocast's launcher has no {name}; {advice}")
    if flags.launcher not in ("pdsh", "ssh"):
        other = OTHER_LAUNCHERS.get(flags.launcher)
        advice = f", or start the script itself with {other}, whose ranks find their places" if other else ""
        raise Refused(f"Zerocast's launcher has no --launcher {flags.launcher}; use pdsh, which is plain ssh{advice}")
    if flags.words[:1] == ["--"]:
        del flags.words[0]
    if not flags.words or not flags.words[0]:
        raise Refused("name a script: deepspeed [FLAG]... SCRIPT [ARG]...")
    if flags.module and flags.no_python:
        raise Refused("give --module or --no_python, not both")
    if flags.bind_core_list and not flags.bind_cores_to_rank:
        raise Refused("--bind_core_list needs --bind_cores_to_rank")
    if flags.node_rank > 0 and not flags.no_ssh:
        raise Refused("--node_rank needs --no_ssh; without that, one command starts all nodes")
    if flags.force_multi and flags.no_ssh:
        raise Refused("give --force_multi or --no_ssh, not both")
    return flags
