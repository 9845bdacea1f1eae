"""What a CUDA build of PyTorch has in torch._C, so that its own torch.cuda runs on the simulated GPU."""

import os
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import torch

C = torch._C
CUDA = 1  # as a device type


class Stream(C.Stream):
    def __new__(cls, priority=0, **identity):
        if "stream_ptr" in identity:  # an ExternalStream
            identity = {"stream_id": identity["stream_ptr"], "device_index": torch.cuda.current_device()}
            identity["device_type"] = CUDA
        if "stream_id" in identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", torch.cuda.current_device()))

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(C.Event):
    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def query(self):
        """The work has run already, but on a real GPU the first answer could well be no."""
        was_asked, self.was_asked = hasattr(self, "was_asked"), True
        return was_asked and super().query()


def _properties(_index):
    total = torch.cuda.mem_get_info()[1]
    memory = {"total_memory": total, "memory_clock_rate": 2_400_000, "memory_bus_width": 5120}
    return SimpleNamespace(name="simulated GPU", major=9, minor=0, multi_processor_count=1, **memory)


def install(simulator):
    simulator.sim_stream.restype = simulator.sim_allocate.restype = c_void_p
    started_in = []

    def set_device(index):
        if index >= simulator.sim_device_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        simulator.sim_set_device(index)

    def exchange_device(index):
        former = simulator.sim_device()
        if index >= 0:
            set_device(index)
        return former

    def set_stream(stream_id, device_index, device_type):
        set_device(device_index)
        simulator.sim_set_stream(c_void_p(stream_id))

    def allocate(size, stream):
        if not (address := simulator.sim_allocate(c_size_t(size), c_void_p(stream))):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        return address

    bindings = {
        "init": lambda: started_in.append(os.getpid()),
        "isInBadFork": lambda: any(process != os.getpid() for process in started_in),
        "getDeviceCount": lambda: simulator.sim_device_count(),
        "getDevice": lambda: simulator.sim_device(),
        "setDevice": set_device,
        "exchangeDevice": exchange_device,
        "maybeExchangeDevice": exchange_device,
        "hasPrimaryContext": lambda index: True,
        "getArchFlags": lambda: "sm_90",
        "getCompiledVersion": lambda: 13000,
        "getCurrentStream": lambda index: (simulator.sim_stream() or 0, index, CUDA),
        "getCurrentRawStream": lambda index: simulator.sim_stream() or 0,
        "getDefaultStream": lambda index: (0, index, CUDA),
        "setStream": set_stream,
        "isCurrentStreamCapturing": lambda: False,
        "synchronize": lambda: simulator.sim_synchronize(),
        "sleep": lambda cycles: None,  # the simulator's streams are as late as they may be anyway
        "emptyCache": lambda: simulator.sim_empty_cache(),
        "memoryStats": C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": C._accelerator_resetAccumulatedStats,
        "cudaCachingAllocator_raw_alloc": allocate,
        "cudaCachingAllocator_raw_delete": lambda address: simulator.sim_free(c_void_p(address)),
    }
    vars(C).update({f"_cuda_{name}": function for name, function in bindings.items()})
    vars(C).update(_CudaStreamBase=Stream, _CudaEventBase=Event)
    vars(C).update(
        _CUDAGraph=type("NoGraphs", (), {}),
        _graph_pool_handle=None,
        _nccl_version=lambda: 2 << 32 | 28 << 16,
        _nccl_version_suffix=bytes,
    )
    C._cudart = SimpleNamespace(cudaMemGetInfo=C._accelerator_getMemoryInfo)


def _new_storage(cls, *args, device=None, **options):
    """PyTorch's own leaves CUDA out when it is built without."""
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    return C.StorageBase.__new__(cls, *args, **options, **({} if device is None else {"device": device}))


def _histc(values, *args, **options):
    """CUDA's kernel also counts integers, and Transformers' experts rely on that."""
    histc = C._VariableFunctions.histc
    return histc(values.double() if values.is_cuda else values, *args, **options).to(values.dtype)


def finish():
    """What the real bindings put into torch.cuda when they start."""
    torch.cuda._get_device_properties = _properties
    torch.cuda.default_generators = (torch.default_generator,) * C._cuda_getDeviceCount()
    torch.cuda._device_count_nvml = lambda: -1
    torch.backends.cuda.is_built = lambda: True
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.histc = _histc
    torch.version.cuda = "13.0"
