"""What the scripts share: the rank's place, and how it speaks to the runner. Import it first."""

import faulthandler
import json
import os
import sys
import time

# If this rank hangs, its log shows where, shortly before the runner ends it.
faulthandler.dump_traceback_later(max(1, float(os.environ["GPU_TEST_DEADLINE"]) - time.time() - 3))

import torch  # noqa: E402

IS_REAL = "ZC_SIM_LIBRARY" not in os.environ  # which decides only the sizes
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda:0")


def tell(**facts):
    if RANK == 0:
        os.write(1, f"\nfacts {json.dumps(facts)}\n".encode())


if not torch.cuda.is_available():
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
