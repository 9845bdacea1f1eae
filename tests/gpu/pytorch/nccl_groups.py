"""torch.distributed's NCCL backend on the simulated GPU. Gloo moves the data, and the simulator sees each launch."""

import ctypes
import functools
import zlib
from datetime import timedelta

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

# All but `send` write their first argument.
OPERATIONS = """_allgather_base _reduce_scatter_base all_gather_single all_to_all_single allgather allreduce
allreduce_coalesced alltoall alltoall_base barrier broadcast gather recv reduce reduce_scatter reduce_scatter_single
scatter send""".split()  # noqa: SIM905
_streams = {}  # of each NCCL group, by its name
_batches = {}  # likewise, the works since the start of a batch


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Work:
    """As with NCCL, waiting for it orders the current stream, and tells the host nothing."""

    def __init__(self, stream, moving, outputs):
        self.stream, self.moving, self.outputs = stream, moving, outputs

    def finish(self):
        if self.moving:
            self.moving.wait()
            with torch.cuda.stream(self.stream), torch.no_grad():
                for tensor, on_host in self.outputs:
                    tensor.data.copy_(on_host, non_blocking=True)
            self.moving = None

    def wait(self, timeout=None):
        self.finish()
        torch.cuda.current_stream().wait_stream(self.stream)
        return True

    def is_completed(self):
        return not self.moving or self.moving.is_completed()


class Batch:
    def __init__(self, works):
        self.works = works

    def wait(self, timeout=None):
        return all(work.wait() for work in self.works)

    def is_completed(self):
        return all(work.is_completed() for work in self.works)


class Nccl:
    """A backend that launches a batch of sends and receives as one."""

    supports_coalescing = True

    def __init__(self, gloo):
        self.gloo = gloo

    def __getattr__(self, name):
        return getattr(self.gloo, name)


def _on_gpu(name, simulator):
    original = getattr(ProcessGroup, name)

    @functools.wraps(original)
    def operation(group, *args, **kwargs):
        tensors, options = _tensors(args), [its for its in (*args, *kwargs.values()) if hasattr(its, "asyncOp")]
        is_nccl = group.group_name in _streams
        if is_nccl and not all(tensor.is_cuda for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        if not is_nccl and not any(tensor.is_cuda for tensor in tensors):
            return original(group, *args, **kwargs)
        # PyTorch launches a blocking collective on the current stream, and any other on the group's own.
        blocks = any(not its.asyncOp for its in options)
        stream = _streams[group.group_name] if is_nccl and not blocks else torch.cuda.current_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch._C.DisableTorchFunction():
            members = c10d.get_process_group_ranks(group)
            members = [members[args[1]]] if name in ("send", "recv") else members
            if is_nccl and group.size() > 1:
                number = ctypes.c_uint64(1 << 32 | zlib.crc32(group.group_name.encode()))
                simulator.sim_note_launch(number, (ctypes.c_int * len(members))(*members), len(members))
            on_host = tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", non_blocking=True), args)
        for its in options if name == "barrier" else ():
            its.device = torch.device("cpu")
        outputs = [] if name == "send" else list(zip(_tensors(args[:1]), _tensors(on_host[:1]), strict=True))
        work = Work(stream, original(group, *on_host, **kwargs), outputs)
        work.kept = tensors
        if group.group_name in _batches:
            return _batches[group.group_name].append(work)
        if not blocks:
            return work
        work.finish()
        if name == "barrier":
            stream.synchronize()
        return None

    return operation


def install(simulator):
    make_group, device_for_objects = c10d._new_process_group_helper, c10d._get_object_coll_device

    def make_any_group(size, rank, ranks, backend, *args, **kwargs):
        is_nccl = backend in ("nccl", "cuda:nccl", "undefined")
        mover = backend if backend == "fake" else c10d.Backend("gloo")
        group, store = make_group(size, rank, ranks, mover, *args, **kwargs)
        if isinstance(group, ProcessGroup):
            _streams.pop(group.group_name, None)
            if is_nccl:
                _streams[group.group_name] = torch.cuda.Stream()
                c10d._world.pg_map[group] = (c10d.Backend.NCCL, store)
        return group, store

    def device_of(group=None):
        return "cuda" if (group or c10d._get_default_group()).group_name in _streams else device_for_objects(group)

    def backend_of(group, device, find=ProcessGroup._get_backend):
        is_nccl = device.type == "cuda" and group.group_name in _streams
        return Nccl(find(group, torch.device("cpu"))) if is_nccl else find(group, device)

    ProcessGroup._get_backend = backend_of
    ProcessGroup._start_coalescing = lambda group, _: _batches.update({group.group_name: []})
    ProcessGroup._end_coalescing = lambda group, _: Batch(_batches.pop(group.group_name))
    c10d._new_process_group_helper, c10d._get_object_coll_device = make_any_group, device_of
    c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL = True, type("ProcessGroupNCCL", (), {"Options": type(None)})
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    for name in OPERATIONS:
        if name in vars(ProcessGroup):
            setattr(ProcessGroup, name, _on_gpu(name, simulator))
