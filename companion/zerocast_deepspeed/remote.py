"""Runs each node's share over ssh, and sees that all nodes end when one fails."""

from __future__ import annotations

import contextlib
import dataclasses
import ipaddress
import json
import math
import os
import re
import selectors
import shlex
import signal
import subprocess
import sys
import time
from typing import IO, cast

from .commands import Refused
from .node import GRACE_S, PASSED_ON, POLL_S, Share

PREEMPTED, SSH_FAILED = 75, 255
# Seconds that the others get when a node has stopped on purpose: they may still be saving.
SAVED_GRACE_S = 30.0
# Seconds after which a node that was told to end is not waited for.
FAREWELL_S = 2 * GRACE_S + 6
# A signal that comes again within this time is the same one, as under `zerocast run`.
ECHO_S = 1.0
LONGEST_LINE = 1 << 16


class Ssh:
    def __init__(self, port: int | None) -> None:
        try:
            own = shlex.split(os.environ.get("PDSH_SSH_ARGS_APPEND", ""))
        except ValueError as error:
            raise Refused(f"cannot read PDSH_SSH_ARGS_APPEND: {error}") from None
        # ssh keeps the first value of an option, so the user's come first.
        self.options = [*(["-p", str(port)] if port else []), *own, "-T"]
        for option in ("BatchMode=yes", "ConnectTimeout=60", "ServerAliveInterval=30"):
            self.options += ["-o", option]

    def start(self, host: str, line: str) -> subprocess.Popen[bytes]:
        """In a session of its own: Ctrl-C must reach the ranks, and not cut the connection to them."""
        pipe, command = subprocess.PIPE, ["ssh", *self.options, "--", host, line]
        try:
            return subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        except OSError as error:
            raise Refused(f"cannot run ssh: {error.strerror}; with --no_ssh, start each node yourself") from None

    def address_of(self, host: str) -> str:
        """The hostfile's name may be one that only ssh knows."""
        with self.start(host, "hostname -I") as process:
            try:
                answer, complaint = (text.decode(errors="replace").strip() for text in process.communicate())
            finally:
                process.kill()
        if process.returncode == SSH_FAILED:
            raise Refused(f"cannot reach {host} by ssh, which must work without a password: {complaint}")
        # A login script may have printed something first.
        for word in answer.rpartition("\n")[2].split():
            with contextlib.suppress(ValueError):
                return str(ipaddress.ip_address(word))
        raise Refused(f"`hostname -I` on {host} gave no address; give that host's with --master_addr")


class Output:
    """Passes a node's stream on in whole lines, each after the host's name."""

    def __init__(self, host: str, target: IO[bytes]) -> None:
        self.prefix, self.target, self.rest = os.fsencode(f"{host}: "), target, b""

    def take(self, data: bytes) -> None:
        """No data is the stream's end. A progress bar's lines end with a carriage return."""
        *parts, self.rest = re.split(rb"(\r\n|\r|\n)", self.rest + data)
        if self.rest and (not data or len(self.rest) > LONGEST_LINE):
            parts, self.rest = [*parts, self.rest, b"\n"], b""
        self.target.writelines(self.prefix + text + end for text, end in zip(parts[::2], parts[1::2], strict=True))
        self.target.flush()


class Connection:
    def __init__(self, host: str, process: subprocess.Popen[bytes], share: Share) -> None:
        self.host, self.process, self.input = host, process, cast(IO[bytes], process.stdin)
        self.unsent = json.dumps(dataclasses.asdict(share)).encode() + b"\n"
        os.set_blocking(self.input.fileno(), False)  # one host that does not answer must not hold up the rest

    def send(self) -> None:
        if self.unsent and not self.input.closed:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                self.unsent = self.unsent[os.write(self.input.fileno(), self.unsent) :]


class Job:
    def __init__(self) -> None:
        self.running: list[Connection] = []
        self.streams = selectors.DefaultSelector()
        self.status = self.interrupted_by = 0
        self.interrupted_at = self.ends_at = math.inf

    def add(self, connection: Connection) -> None:
        self.running.append(connection)
        for stream, target in ((connection.process.stdout, sys.stdout), (connection.process.stderr, sys.stderr)):
            self.streams.register(cast(IO[bytes], stream), selectors.EVENT_READ, Output(connection.host, target.buffer))

    def end_in(self, seconds: float) -> None:
        self.ends_at = min(self.ends_at, time.monotonic() + seconds)

    def take_signal(self, number: int) -> None:
        for connection in self.running:
            connection.unsent += f"{signal.Signals(number).name}\n".encode()
        if number in (signal.SIGUSR1, signal.SIGUSR2):
            return
        # A closed terminal sends SIGHUP more than once, and no one is there to insist.
        if number != signal.SIGHUP and time.monotonic() > self.interrupted_at + ECHO_S:
            self.end_in(0)
        self.interrupted_by, self.interrupted_at = number, min(self.interrupted_at, time.monotonic())

    def copy_output(self, wait_s: float) -> bool:
        ready = self.streams.select(wait_s)
        for key, _ in ready:
            if not (data := os.read(key.fd, 1 << 16)):
                self.streams.unregister(key.fileobj)
            try:
                key.data.take(data)
            except OSError:  # nobody reads on, as after `| head`
                if not self.interrupted_by:
                    self.status = self.status or 1
                    self.end_in(0)
        return bool(ready)

    def say(self, sentence: str) -> None:
        with contextlib.suppress(OSError):
            print(f"deepspeed: {sentence}", file=sys.stderr, flush=True)

    def note_end(self, connection: Connection) -> None:
        self.running.remove(connection)
        if not (status := connection.process.returncode):
            return
        on_purpose = status == PREEMPTED or (self.interrupted_by and status != SSH_FAILED)
        if not (self.status or on_purpose):
            self.copy_output(0)
            what = "ssh failed or was cut off" if status == SSH_FAILED or status < 0 else f"exit status {status}"
            self.say(f"{connection.host}: {what}{'; ending the other nodes' if self.running else ''}")
        self.status = self.status or (status if 0 < status < SSH_FAILED else 1)
        self.end_in(SAVED_GRACE_S if on_purpose else 0)

    def tend(self) -> None:
        self.copy_output(POLL_S)
        for connection in [*self.running]:
            connection.send()
            if connection.process.poll() is not None:
                self.note_end(connection)
            elif time.monotonic() > self.ends_at + FAREWELL_S:
                self.say(f"{connection.host} does not answer; its ranks end when it sees the connection close")
                connection.process.kill()
                connection.process.wait()
                self.note_end(connection)
            elif time.monotonic() > self.ends_at:
                connection.input.close()


def run_over_ssh(ssh: Ssh, shares: dict[str, Share], venv_script: str | None) -> int:
    """Returns the job's exit status. If this process dies, the connections' input ends, and with that the ranks."""
    line = f"exec {shlex.quote(sys.executable)} -m {__package__}.node"
    if venv_script:
        line = f". {shlex.quote(os.path.abspath(os.path.expanduser(venv_script)))} </dev/null && {line}"
    job = Job()
    caught: list[int] = []
    for number in PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: caught.append(number))
    for host, share in shares.items():
        job.add(Connection(host, ssh.start(host, line), share))
    while job.running:
        while caught:
            job.take_signal(caught.pop(0))
        job.tend()
    # A shared connection's master may keep the streams open, so their end is not waited for.
    while job.copy_output(0):
        pass
    # A shell's loop stops at Ctrl-C only if its command dies of it.
    if job.interrupted_by == signal.SIGINT or (job.interrupted_by and job.status != PREEMPTED):
        signal.signal(job.interrupted_by, signal.SIG_DFL)
        signal.raise_signal(job.interrupted_by)
    return job.status
