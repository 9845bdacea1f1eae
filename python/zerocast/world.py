"""This process's place in the job, and the collectives that a framework needs for its metrics."""

from __future__ import annotations

import atexit
import contextlib
import copy
import ctypes
import functools
import io
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from . import accelerator, call_names, process_group, rehearsal
from ._library import DTYPES, SUM, Handle, WorldInfo, WorldOptions, ZerocastError, address_of, call
from .interrupts import interrupted
from .rendezvous import Place, Rendezvous
from .watchdog import Watchdog

# Launchers that do not set PyTorch's variables, in the runtime's order. Each has a variable that proves it, and names
# for the size, rank, local rank and local size.
LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": [f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")],
    "MPI_LOCALNRANKS": ["PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    "SLURM_STEP_NUM_TASKS": ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"],
    "PMI_RANK": ["PMI_SIZE", "PMI_RANK", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"],
}
_default_threads = torch.get_num_threads()


def _adopt_launcher(timeout_s: float, starts_group: bool) -> bool:
    """Gives a rank of mpirun, mpiexec or srun the variables that scripts and torch.distributed read, if it is one."""
    names = next((names for proof, names in LAUNCHERS.items() if proof in os.environ), None)
    if "WORLD_SIZE" in os.environ or not names:
        return False
    size, rank, local_rank, local_size = (os.environ.get(name, "") for name in names)
    if local_rank:
        os.environ["LOCAL_RANK"] = local_rank
    has_way_to_key = starts_group and os.environ.get("MASTER_ADDR") and not os.environ.get("ZEROCAST_JOB_KEY")
    if size and rank and local_size != size and has_way_to_key:
        os.environ.update(RANK=rank, WORLD_SIZE=size)
        return True
    world = current(timeout_s)
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(world.local_rank))
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    if world.local_size == world.size:
        os.environ.setdefault("MASTER_PORT", str(world.from_rank_0(process_group.free_port())))
    return True


def _has_chosen_threads() -> bool:
    return "OMP_NUM_THREADS" in os.environ or torch.get_num_threads() != _default_threads


def _has_torchruns_thread() -> bool:
    """torchrun sets OMP_NUM_THREADS to 1 unasked. An update on the CPU would then leave all other cores idle."""
    is_one = os.environ.get("OMP_NUM_THREADS") == "1" and torch.get_num_threads() == 1
    return is_one and "TORCHELASTIC_RUN_ID" in os.environ


def limit_threads(most: int) -> None:
    """Left alone, PyTorch takes every core for each rank, whatever the cgroup's quota."""
    global _default_threads
    if not _has_chosen_threads() and most < _default_threads:
        torch.set_num_threads(_default_threads := most)


class World:
    def __init__(self, timeout_s: float = 0) -> None:
        self.accelerator, self.pid, self.handle = accelerator.find(), os.getpid(), Handle()
        self.device = self.accelerator.choose_device()
        self.is_forked = False  # for paths on which asking for the pid costs too much
        self.stream = functools.partial(self.accelerator.stream, self.device)
        # What must happen before it is left, such as an engine's end; the argument says whether to keep the weights.
        self.farewells: list[Callable[[bool], None]] = []
        options = WorldOptions(device=str(self.device).encode(), op_timeout_s=timeout_s)
        options.call_names = call_names.for_runtime([*dir(call), "acquire", "release", "weights"])
        options.threads = torch.get_num_threads() if _has_chosen_threads() and not _has_torchruns_thread() else 0
        self.callbacks = (interrupted, *self.accelerator.allocator())  # kept for as long as the runtime calls them
        if distributed.is_initialized() and not rehearsal.is_on():
            process_group.agree_on(options)
        call.world_join(options, self.callbacks, self.handle)
        self.rendezvous = Rendezvous(self.handle, 0)
        self.recovers = False  # an engine has zerocast.recovery on
        self.axes: list[weakref.ref[Any]] = []  # of all meshes, which a recovery brings up to date
        self.take_place()
        limit_threads(self.threads)

    def take_place(self) -> None:
        """After the join, and after each recovery."""
        call.world_describe(self.handle, place := WorldInfo())
        self.rank: int = place.rank
        self.size: int = place.world_size
        self.first_size: int = place.first_size  # for which configs are resolved
        self.is_new: bool = place.is_new  # it has yet to join a running job, and its collectives move nothing
        self.briefing = ctypes.string_at(place.briefing, place.briefing_bytes) if place.briefing_bytes else b""
        self.address: str = (place.address or b"").decode()
        # Scripts choose their GPU by it, so it stays 0 where the launcher shows each rank only its own.
        self.local_rank: int = int(os.environ.get("LOCAL_RANK") or place.local_rank)
        self.local_size: int = place.local_size
        self.threads: int = place.threads
        self.rendezvous.rank = self.rank
        self.watchdog = Watchdog(self.handle, self.rank, lambda: self.accelerator.set_device(self.device.index))

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        """In place, on a contiguous tensor in host memory."""
        call.broadcast(self.handle, address_of(tensor), tensor.nbytes, root)

    def from_rank_0(self, number: int) -> int:
        self.broadcast(shared := torch.tensor(number, device="cpu"), 0)
        return int(shared)

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """Collective. Of each number, the largest that any rank has."""
        return self.rendezvous.largest(numbers)

    def abort(self, reason: object) -> None:
        call.world_abort(self.handle, repr(reason).encode())


_world: World | None = None
_owns_process_group = False


def _note_fork() -> None:
    if _world:
        _world.is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def current(timeout_s: float = 0) -> World:
    """Joins the job on first use."""
    global _world
    _world = _world or World(timeout_s)
    return _world


def has_joined() -> bool:
    return _world is not None


def engine_states() -> list[Any]:
    return list(_world.rendezvous.members.values()) if _world and not _world.is_forked else []


def _tell_launcher_of_waiting() -> None:
    """Only `zerocast run` can know that a rank which the store waits for has exited. See base/launcher.h."""
    with contextlib.suppress(KeyError, OSError), open(os.environ["ZEROCAST_PROGRESS_FILE"], "r+b") as progress:
        at = 8 + 4 * int(os.environ["LOCAL_RANK"])
        joins = int.from_bytes(os.pread(progress.fileno(), 4, at), sys.byteorder)
        os.pwrite(progress.fileno(), (joins | 1).to_bytes(4, sys.byteorder), at)


def _start_from_environment(backend: str, rank: int, size: int, timeout: timedelta | None) -> None:
    """The runtime's join comes first where it can, because that names a rank which never comes."""
    timeout_s = timeout.total_seconds() if timeout else 0
    if not _world and process_group.has_one_node_for_sure():
        process_group.keep_to_loopback()
        current(timeout_s)
    if not _world:
        _tell_launcher_of_waiting()
    if not _world or _world.local_size < size:
        process_group.start_on_any_nodes(backend, rank, size, timeout)
        if backend != "gloo":
            process_group.fail_together(accelerator.find().choose_device)
        if current(timeout_s).local_size < size or process_group.is_loopback(os.environ["MASTER_ADDR"]):
            return
        # All ranks have turned out to be here, so nothing need stay open to other nodes.
        distributed.destroy_process_group()
    process_group.start_on_one_node(backend, rank, size, timeout, current().from_rank_0)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Collective. Joins the job that the launcher has started, and sets up `torch.distributed` if the script has not.

    `initialize` calls it, so a script needs it only to use `torch.distributed` before that.
    """
    global _owns_process_group
    timeout_s = timeout.total_seconds() if timeout else 0
    starts_group = dist_init_required is not False and not distributed.is_initialized()
    if starts_group and rehearsal.is_on():
        distributed.init_process_group()
        _owns_process_group, starts_group = True, False
    is_adopted = auto_mpi_discovery and not distributed.is_initialized() and _adopt_launcher(timeout_s, starts_group)
    if starts_group:
        backend = (dist_backend or "nccl") if accelerator.find().kind == "cuda" else "gloo"
        size = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE") or 1)
        if init_method not in (None, "env://"):
            distributed.init_process_group(backend, init_method, timeout, world_size, rank)
        elif size == 1:
            process_group.start_alone(backend)
        elif rank < 0 and not os.environ.get("RANK"):
            raise ValueError(f"the job has {size} ranks, but the environment has no RANK")
        else:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
            _start_from_environment(backend, rank if rank >= 0 else int(os.environ["RANK"]), size, timeout)
        _owns_process_group = True
    world = current(timeout_s)
    if is_adopted:
        os.environ["LOCAL_WORLD_SIZE"] = str(world.local_size)


def _leave(keep_weights: bool) -> None:
    global _world, _owns_process_group
    world, _world = _world, None
    if world and world.pid == os.getpid():
        with contextlib.suppress(RuntimeError):  # leaving tells of a failure, or of a rank that is elsewhere
            world.rendezvous.meet(Place.SHUTDOWN)
        for farewell in list(world.farewells):
            farewell(keep_weights)
        world.watchdog.leave()
        call.world_leave(world.handle)
        if _owns_process_group and distributed.is_initialized():
            distributed.destroy_process_group()
        _owns_process_group = False


def _join_first() -> tuple[int, int]:
    return current().rank, current().size


rehearsal.begin_if_new(_join_first)


def shutdown() -> None:
    """Collective. Destroys the engines that are left, and leaves the job. It also happens when the script exits."""
    _leave(keep_weights=True)


def leave_at_exit(failure: BaseException | None) -> None:
    if _world and failure and _world.recovers and not isinstance(failure, KeyboardInterrupt):
        sys.stdout.flush()
        os._exit(1)  # so that the other ranks take this one for lost, and go on
    if _world and failure:
        _world.abort(failure)
    # A failed job has raised its verdict already, or this rank's work was done.
    with contextlib.suppress(ZerocastError):
        _leave(keep_weights=False)


atexit.register(lambda: leave_at_exit(getattr(sys, "last_value", None)))


def get_rank() -> int:
    """This process's number in the job, from 0. It joins the job if the process has not yet done so."""
    return current().rank


def get_world_size() -> int:
    """The number of ranks in the job. It joins the job if the process has not yet done so."""
    return current().size


def barrier() -> None:
    """Collective. Returns when all ranks have called it."""
    current().rendezvous.meet(Place.BARRIER)


def sync_tensor(tensor: torch.Tensor, mode: str = "mean") -> torch.Tensor:
    """Collective. Returns the mean of `tensor` over all ranks as a new tensor, or the sum if `mode` is "sum"."""
    if mode not in ("sum", "mean"):
        raise ValueError(f"mode is {mode!r}; it must be 'sum' or 'mean'")
    current().rendezvous.meet(Place.SYNC_TENSOR)
    wide = torch.float64 if tensor.is_floating_point() else torch.int64
    total = tensor.detach().to("cpu", wide, copy=True).contiguous()
    call.all_reduce(current().handle, address_of(total), total.numel(), DTYPES[wide], SUM)
    result = total / current().size if mode == "mean" else total
    return result.to(tensor) if tensor.is_floating_point() else result.to(tensor.device)


def all_gather(value: Any) -> list[Any]:
    """Collective. Returns every rank's tensor or other picklable value, in a list by rank. Shapes may differ."""
    world, gathered = current(), []
    world.rendezvous.meet(Place.ALL_GATHER)
    if world.is_new:
        return [copy.deepcopy(value) for _ in range(world.size)]

    def place(storage: Any, source: str) -> Any:
        """Never on the sender's GPU, where this rank would start a context of its own."""
        device = value.device if isinstance(value, torch.Tensor) else source if source == "cpu" else world.device
        return storage.to(device=torch.device(device))

    for root in range(world.size):
        stream = io.BytesIO()
        if root == world.rank:
            torch.save(value.detach().clone() if isinstance(value, torch.Tensor) else value, stream)
        length = torch.tensor(stream.tell(), device="cpu")
        world.broadcast(length, root)
        data = bytearray(stream.getvalue().ljust(int(length)))
        world.broadcast(torch.frombuffer(data, dtype=torch.uint8), root)
        gathered.append(torch.load(io.BytesIO(data), map_location=place, weights_only=False))
    return gathered
