"""Trains under whichever launcher, beside one plain process on the global batch: launched.py FOLDER [stall].

Each rank leaves what it saw in FOLDER/RANK.json. With `stall`, a job that does not resume waits after its first save.
"""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import models
import torch
import zerocast
from torch.nn.utils import parameters_to_vector

STEPS, SAVED_STEP = 6, 3


def listeners():
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    return [line.split()[3] for line in lines if f"pid={os.getpid()}," in line]


def train_plainly(model, ranks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(model(models.batch_for(step, rank)) for rank in range(ranks)) / ranks).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters())


def main(folder, stalls=False):
    torch.manual_seed(0)
    model = models.Tied()
    plain, start = copy.deepcopy(model), parameters_to_vector(model.parameters()).detach().clone()
    sharding = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, "zero_optimization": sharding}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    engine, *_ = zerocast.initialize(model=model, optimizer=optimizer, config=config)
    place = zerocast.world.current()
    if (folder / "saved" / "latest").exists():
        engine.load_checkpoint(folder / "saved")
    for step in range(first := engine.global_steps, STEPS):
        engine.backward(engine(models.batch_for(step, place.rank)))
        engine.step()
        if stalls and engine.global_steps == SAVED_STEP:
            engine.save_checkpoint(folder / "saved")
            (folder / f"stalled{place.rank}").touch()
            while True:
                time.sleep(0.05)
                zerocast.barrier()
    with zerocast.zero.GatheredParameters(list(model.parameters())):
        weights = parameters_to_vector(model.parameters())
    expected = train_plainly(plain, place.size)
    torch.distributed.all_reduce(total := torch.ones(()))
    seen = {
        "error": ((weights - expected).norm() / (expected - start).norm()).item(),
        "ranks": int(total),
        "local_size": place.local_size,
        "local_rank": engine.local_rank,
        "first_step": first,
        "listeners": listeners(),
        "threads": torch.get_num_threads(),
        "has_key": "ZEROCAST_JOB_KEY" in os.environ,
        "restarts": os.environ.get("TORCHELASTIC_RESTART_COUNT"),
    }
    (folder / f"{place.rank}.json").write_text(json.dumps(seen))
    zerocast.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), "stall" in sys.argv)
