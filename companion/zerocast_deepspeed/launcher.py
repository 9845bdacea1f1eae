"""The `deepspeed` command. It turns DeepSpeed's flags into a `zerocast run` for each node."""

from __future__ import annotations

import os
import secrets
import signal
import socket
import sys
import time
from argparse import Namespace
from collections.abc import Callable

from .commands import Refused, refusals, refuse_real_deepspeed
from .files import read_variables
from .flags import parse
from .node import Share, run_here
from .remote import Ssh, run_over_ssh
from .resources import VISIBLE, Node, choose_nodes, find_hostfile

DEFAULT_PORT = 29500
# The beginnings of the variables that other nodes get.
EXPORTED = ("MLFLOW", "MV2", "NCCL", "PYTHON", "UCX", "DS_ACCELERATOR", "ZEROCAST_")
# And of those that describe this machine or this login, and never travel.
OF_THIS_MACHINE = ("HOSTNAME", "SSH_", "DISPLAY", "XDG_RUNTIME_DIR", "XDG_SESSION_", "SLURM_", "SLURMD_")


def _shares(flags: Namespace, nodes: list[Node], address: str | None) -> list[Share]:
    python = [] if flags.no_python else [sys.executable, "-u", *["-m"] * flags.module]
    logs = flags.enable_each_rank_log
    options = {
        "local_rank_at": 0 if flags.no_local_rank else len(python) + 1,
        "cores": (flags.bind_core_list or []) if flags.bind_cores_to_rank else None,
        "log": os.path.join(logs, time.strftime("%Y%m%d%H%M%S")) if logs and logs != "None" else None,
    }
    port = flags.master_port or (DEFAULT_PORT if len(nodes) > 1 else None)
    sizes = ",".join(str(node.ranks) for node in nodes)
    return [
        Share(
            run_flags=[f"--node-sizes={sizes}", f"--node-rank={number}", *[f"--master-addr={address}"] * bool(address)],
            rank_options=options | {"ranks": node.ranks},
            program=[*python, *flags.words],
            folder=os.getcwd(),
            variables=[(VISIBLE, node.gpus, False), *[("MASTER_PORT", str(port), False)] * bool(port)],
        )
        for number, node in enumerate(nodes)
    ]


def _exported() -> list[tuple[str, str, bool]]:
    """Later ones win."""
    # Accelerate's settings are in the environment. It expects the ranks to get all of that, through a file that the
    # stand-in keeps it from writing.
    is_accelerates = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    own = {
        name: value
        for name, value in os.environ.items()
        if (not name.startswith(OF_THIS_MACHINE) if is_accelerates else name.startswith(EXPORTED))
    }
    own["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), own.get("PYTHONPATH")]))
    ours, listed = [(name, value, False) for name, value in own.items()], read_variables()
    variables = [*listed, *ours] if is_accelerates else [*ours, *listed]
    # A monitor over TCP needs a key that the user knows.
    values = {name: value for name, value, _ in variables}
    if not values.get("ZEROCAST_JOB_KEY") and not values.get("ZEROCAST_MONITOR", "").startswith("tcp:"):
        variables.append(("ZEROCAST_JOB_KEY", secrets.token_hex(16), False))
    return variables


def _launch_over_ssh(flags: Namespace, nodes: list[Node], note: Callable[[str], None]) -> int:
    ssh, exported = Ssh(flags.ssh_port), _exported()
    address = (flags.master_addr or ssh.address_of(nodes[0].host)) if len(nodes) > 1 else None
    shares = _shares(flags, nodes, address)
    for share in shares:
        share.variables[:0] = exported
    if flags.log_level in ("debug", "info"):
        note("starting ranks over ssh: " + ", ".join(f"{node.ranks} on {node.host}" for node in nodes))
    return run_over_ssh(ssh, {node.host: share for node, share in zip(nodes, shares, strict=True)}, flags.venv_script)


def _own_share(flags: Namespace, nodes: list[Node], note: Callable[[str], None]) -> Share:
    for name in ("ssh_port", "venv_script"):
        if getattr(flags, name):
            note(f"--{name} has no effect, since this job does not use ssh")
    if flags.no_ssh:
        if not 0 <= flags.node_rank < len(nodes):
            raise Refused(f"--no_ssh needs a --node_rank from 0 to {len(nodes) - 1}, one for each host of --hostfile")
        address = (flags.master_addr or nodes[0].host.rpartition("@")[2]) if len(nodes) > 1 else None
        return _shares(flags, nodes, address)[flags.node_rank]
    if (host := nodes[0].host).partition(".")[0] not in ("localhost", "127", socket.gethostname().partition(".")[0]):
        note(f"a job of one host runs on this machine, as in DeepSpeed; --force_multi would start it on {host}")
    return _shares(flags, nodes, None)[0]


def main() -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # an early Ctrl-C needs no traceback
    with refusals("deepspeed"):
        refuse_real_deepspeed()
        flags = parse()

        def note(sentence: str) -> None:
            if flags.log_level not in ("error", "critical"):
                print(f"deepspeed: {sentence}", file=sys.stderr, flush=True)

        hostfile = find_hostfile(flags.hostfile)
        if flags.force_multi and not hostfile:
            raise Refused("--force_multi needs a --hostfile")
        nodes = choose_nodes(flags, hostfile, note)
        if flags.force_multi or (len(nodes) > 1 and not flags.no_ssh):
            sys.exit(_launch_over_ssh(flags, nodes, note))
        run_here(_own_share(flags, nodes, note))
