"""All that differs between a real GPU and the simulated one, and how a rank speaks to the runner."""

import contextlib
import faulthandler
import json
import os
import sys
import time

# If this rank hangs, its log shows where, shortly before the runner ends it.
faulthandler.dump_traceback_later(max(1, float(os.environ["GPU_TEST_DEADLINE"]) - time.time() - 3))

import torch  # noqa: E402

IS_REAL = "ZC_SIM_LIBRARY" not in os.environ
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda:0" if IS_REAL else "cpu")


def tell(**facts):
    if RANK == 0:
        os.write(1, f"\nfacts {json.dumps(facts)}\n".encode())


if IS_REAL and not torch.cuda.is_available():
    tell(skip=f"PyTorch {torch.__version__} of {sys.executable} sees no GPU; PYTHON names another interpreter")
    sys.exit()


def insist_on_gpu(engine):
    """On CPU ranks, every check would pass too."""
    backend = engine._state.describe().backend
    assert backend.startswith(b"cuda"), f"the engine runs on {backend}"


def keep_barriers_on_this_gpu():
    """Accelerate asks for its barriers on GPU number LOCAL_RANK, which rank 1 does not have."""
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, **kwargs: barrier(*args, **kwargs | {"device_ids": [0]})


def synchronize():
    if IS_REAL:
        torch.cuda.synchronize()


def delay_stream(milliseconds):
    """The simulator runs all work as late as it may anyway."""
    if IS_REAL:
        torch.cuda._sleep(int(milliseconds * 2e6))  # cycles of about 2 GHz


@contextlib.contextmanager
def side_stream():
    if not IS_REAL:
        import simulated_gpu

        with simulated_gpu.side_stream():
            yield
        return
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


def memory():
    """PyTorch's own counts miss what the runtime and NCCL allocate, so the first is the driver's."""
    if not IS_REAL:
        return {"device_mib": None}
    free, total = torch.cuda.mem_get_info()
    return {
        "device_mib": (total - free) >> 20,
        "pytorch_peak_mib": torch.cuda.max_memory_allocated() >> 20,
        "pytorch_reserved_mib": torch.cuda.memory_reserved() >> 20,
    }
