"""Two nodes on one machine: namespaces with a name, a network and a /dev/shm each, and one link between them."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")


def why_not() -> str | None:
    if missing := [name for name in ("mpirun", "ip", "unshare", "nsenter") if not shutil.which(name)]:
        return f"two nodes need {', '.join(missing)}"
    refused = subprocess.run(
        ["unshare", "-num", "ip", "link", "add", "name", "a0", "type", "veth"], capture_output=True
    ).returncode
    return "this user cannot make namespaces with a link" if refused else None


class Nodes:
    def __init__(self, holders: list[int], folder: Path) -> None:
        self.holders, self.agent = holders, folder / "agent"
        self.agent.write_text(f'#!/bin/sh\nshift\nexec nsenter -t {holders[1]} -n -u -m sh -c "$*"\n')
        self.agent.chmod(0o700)
        self.environment = {
            "MASTER_ADDR": ADDRESSES[0],
            "ZEROCAST_JOB_KEY": secrets.token_hex(16),
            "GLOO_SOCKET_IFNAME": "link0",
        }

    def on(self, node: int) -> list[str]:
        return ["nsenter", "-t", str(self.holders[node]), "-n", "-u", "-m", f"--wd={Path.cwd()}"]

    def mpirun(self) -> list[str]:
        """The start of a command for two ranks on each. It needs `environment`."""
        hosts = ",".join(f"{address}:2" for address in ADDRESSES)
        options = [
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "--host",
            hosts,
            "--mca",
            "plm_rsh_agent",
            str(self.agent),
        ]
        passed = [word for name in self.environment for word in ("-x", name)]
        return [
            *self.on(0),
            "mpirun",
            *options,
            "--mca",
            "pml",
            "ob1",
            "--mca",
            "btl",
            "self,vader,tcp",
            *passed,
            "-n",
            "4",
        ]

    def mpiexec(self) -> list[str]:
        """The same for MPICH, which passes the whole environment on."""
        hosts = ",".join(f"{address}:2" for address in ADDRESSES)
        launcher = ["-launcher", "rsh", "-launcher-exec", str(self.agent), "-localhost", ADDRESSES[0]]
        return [*self.on(0), "mpiexec.mpich", *launcher, "-hosts", hosts, "-n", "4"]

    def link_bytes(self) -> int:
        """Both ways, by the link's own counters."""
        counters = json.loads(subprocess.check_output([*self.on(0), "ip", "-j", "-s", "link", "show", "link0"]))[0]
        return sum(counters["stats64"][way]["bytes"] for way in ("rx", "tx"))

    def set_link(self, node: int, state: str) -> None:
        subprocess.run([*self.on(node), "ip", "link", "set", "link0", state], check=True)

    def end_processes(self) -> None:
        """Whatever was started in them, but for their holders."""
        ours = {os.readlink(f"/proc/{pid}/ns/net") for pid in self.holders}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if int(process.name) not in self.holders and os.readlink(process / "ns" / "net") in ours:
                    os.kill(int(process.name), 9)


@contextlib.contextmanager
def two_nodes() -> Iterator[Nodes]:
    """Each lasts as long as its holder, which ends when this process does."""
    with contextlib.ExitStack() as stack:
        holders = []
        for node in range(2):
            script = f"hostname node{node} && mount -t tmpfs none /dev/shm && ip link set lo up && echo && exec cat"
            holder = subprocess.Popen(
                ["unshare", "-num", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            stack.enter_context(holder)
            if not holder.stdout or not holder.stdout.readline():
                raise RuntimeError("cannot make a node")
            holders.append(holder.pid)
        nodes = Nodes(holders, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(nodes.end_processes)
        pair = ["ip", "link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", str(holders[1])]
        subprocess.run([*nodes.on(0), *pair], check=True)
        for node, address in enumerate(ADDRESSES):
            subprocess.run([*nodes.on(node), "ip", "address", "add", f"{address}/24", "dev", "link0"], check=True)
            nodes.set_link(node, "up")
        yield nodes
