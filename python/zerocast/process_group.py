"""Starts torch.distributed for the script, open no wider than the job needs, and uses it to prepare the join."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import secrets
import socket
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as distributed
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.distributed.distributed_c10d import _get_default_store

from ._library import FIND_NODES, WorldOptions

LOOPBACK, DEFAULT_PORT, SIOCGIFADDR = "127.0.0.1", 29500, 0x8915
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
MEETING_AGAIN = timedelta(seconds=30)  # all ranks are known to be there, so only a further loss takes so long
_chosen_interfaces: set[str] = set()  # the variables that are not the user's


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def has_one_node_for_sure() -> bool:
    """By the launcher's word, or because ranks could not find another."""
    size = os.environ.get("WORLD_SIZE")
    local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
    return bool(size) and (local_size == size if local_size else not os.environ.get("MASTER_ADDR"))


def _choose_interface(variable: str, interface: str) -> None:
    if variable in _chosen_interfaces or variable not in os.environ:
        os.environ[variable] = interface
        _chosen_interfaces.add(variable)


def keep_to_loopback() -> None:
    """Gloo and NCCL would listen on the node's public address, also for the groups that the script makes later."""
    for name in (GLOO_INTERFACE, "NCCL_SOCKET_IFNAME"):
        _choose_interface(name, "lo")


def _uses_agent_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def _store(host: str, port: int, listener: socket.socket | None, size: int, timeout: timedelta | None) -> Store:
    """Given an address, PyTorch's server would still listen on all."""
    limit, descriptor = timeout or distributed.default_pg_timeout, listener.detach() if listener else None
    return TCPStore(host, port, size, bool(listener), limit, multi_tenant=True, master_listen_fd=descriptor)


def start_alone(backend: str) -> None:
    keep_to_loopback()
    distributed.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


def start_on_one_node(
    backend: str, rank: int, size: int, timeout: timedelta | None, from_rank_0: Callable[[int], int]
) -> None:
    keep_to_loopback()
    listener = None
    if rank == 0:
        try:
            listener = _listen(LOOPBACK, int(os.environ["MASTER_PORT"]))
        except OSError:  # torchrun's own store has it, or another job
            listener = _listen(LOOPBACK, 0)
    port = from_rank_0(listener.getsockname()[1] if listener else 0)
    if not _uses_agent_store():
        os.environ.update(MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    store = _store(LOOPBACK, port, listener, size, timeout)
    distributed.init_process_group(backend, None, timeout, size, rank, store)


def _interface_for_gloo(first: str) -> str | None:
    """Gloo tells its peers the address of the host's name, which on many nodes is a loopback address or none."""
    with contextlib.suppress(OSError):
        if not is_loopback(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])):
            return None
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((first, DEFAULT_PORT))  # this sends nothing
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                if fcntl.ioctl(probe, SIOCGIFADDR, name.encode().ljust(40, b"\0"))[20:24] == own:
                    return name
    return None


def start_again(backend: str, rank: int, size: int, host: str, from_rank_0: Callable[[int], int]) -> None:
    """After a recovery. `host` is the address of the new rank 0. Its port is one that is free there."""
    while _chosen_interfaces:
        os.environ.pop(_chosen_interfaces.pop(), None)
    if is_loopback(host):
        keep_to_loopback()
    elif interface := _interface_for_gloo(host):
        _choose_interface(GLOO_INTERFACE, interface)
    listener = None if rank else _listen(host, 0)
    port = from_rank_0(listener.getsockname()[1] if listener else 0)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    store = _store(host, port, listener, size, MEETING_AGAIN)
    distributed.init_process_group(backend, None, MEETING_AGAIN, size, rank, store)


def _keys_of_this_attempt(store: Store, rank: int, size: int, timeout: timedelta) -> Store:
    """torchrun's store keeps the addresses of earlier attempts, and its nodes do not count attempts alike.

    So each rank asks under a name that is new, and rank 0 answers every question with a prefix that is new.
    """
    if rank:
        question = secrets.token_hex(8)
        store.append("zerocast/questions", f" {question}")  # type: ignore[attr-defined]
        fresh = PrefixStore(store.get(f"zerocast/answers/{question}").decode(), store)
        fresh.add("arrived", 1)
        return fresh
    prefix, answered = f"zerocast/{secrets.token_hex(8)}", 0
    fresh, deadline = PrefixStore(prefix, store), time.monotonic() + timeout.total_seconds()
    while (arrived := 1 + fresh.add("arrived", 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {timeout}, only {arrived} of the {size} ranks are at torchrun's store")
        questions = store.get("zerocast/questions").decode().split()
        for question in questions[answered:]:
            store.set(f"zerocast/answers/{question}", prefix)
        answered = len(questions)
        time.sleep(0.01)
    return fresh


def start_on_any_nodes(backend: str, rank: int, size: int, timeout: timedelta | None) -> None:
    host, port = os.environ.get("MASTER_ADDR"), int(os.environ["MASTER_PORT"])
    if not host:
        raise ValueError("set MASTER_ADDR to the address of rank 0's node")
    store = None
    while _chosen_interfaces:  # for an earlier job of this process
        os.environ.pop(_chosen_interfaces.pop(), None)
    if is_loopback(host):
        keep_to_loopback()
    elif interface := _interface_for_gloo(host):
        _choose_interface(GLOO_INTERFACE, interface)
    if _uses_agent_store():
        shared = _store(host, port, None, size, timeout)
        store = _keys_of_this_attempt(shared, rank, size, timeout or distributed.default_pg_timeout)
    elif is_loopback(host):
        host = LOOPBACK if host == "localhost" else host
        store = _store(host, port, None if rank else _listen(host, port), size, timeout)
    distributed.init_process_group(backend, None, timeout, size, rank, store)


def fail_together(attempt: Callable[[], object]) -> None:
    """Collective. One rank's RuntimeError is raised on all. It goes through the store, since NCCL needs the GPUs."""
    if _uses_agent_store():  # that keeps the keys of earlier attempts, and torchrun ends all ranks by itself
        attempt()
        return
    store: Any = PrefixStore("zerocast/start", _get_default_store())

    def meet(name: str, waits: bool) -> None:
        if store.add(f"{name}/count", 1) == distributed.get_world_size():
            store.set(name, "")
        if waits:
            store.wait([name])

    try:
        attempt()
    except RuntimeError as error:
        store.set("error", f"on rank {distributed.get_rank()}: {error}")
    meet("tried", waits=True)
    if store.check(["error"]):
        sentence = store.get("error").decode()
        meet("told", waits=distributed.get_rank() == 0)  # the store ends with that rank
        raise RuntimeError(sentence)


def _choose_port(has_one_node: bool) -> int:
    """0 leaves it to the runtime's rule. torchrun takes MASTER_PORT at random, so the next may well be in use."""
    if os.environ.get("ZEROCAST_PORT"):
        return 0
    if has_one_node:
        return free_port()
    usual = int(os.environ.get("MASTER_PORT") or DEFAULT_PORT) + 1
    with contextlib.suppress(OSError, OverflowError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("", usual))
        return usual
    port = free_port()
    warnings.warn(f"port {usual} is in use, so the ranks meet on {port}; ZEROCAST_PORT fixes one", stacklevel=1)
    return port


def agree_on(options: WorldOptions) -> None:
    """Collective. Fills in where the ranks meet, and under which key.

    Whoever reaches the store can read all that was ever put there, so the key goes by a collective. It stays out of the
    environment, which launchers copy into files.
    """
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if "WORLD_SIZE" not in os.environ:
        options.rank, options.world_size, options.local_size = rank, size, FIND_NODES
        options.local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if size == 1 or (os.environ.get("ZEROCAST_PORT") and os.environ.get("ZEROCAST_JOB_KEY")):
        return
    hosts = [socket.gethostname()] * size
    if not os.environ.get("MASTER_ADDR"):
        distributed.all_gather_object(hosts, hosts[0])
    if len(set(hosts)) > 1:
        options.address = hosts[0].encode()
    has_one_node = has_one_node_for_sure() or not (options.address or os.environ.get("MASTER_ADDR"))
    # A key that the user has given never travels.
    new_key = None if os.environ.get("ZEROCAST_JOB_KEY") else secrets.token_hex(16).encode()
    terms = [(_choose_port(has_one_node), new_key) if rank == 0 else (0, None)]
    distributed.broadcast_object_list(terms)
    options.port, key = terms[0]
    if new_key:
        options.job_key = key
