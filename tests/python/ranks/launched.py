"""Trains under whichever launcher, beside one plain process on the global batch: launched.py FOLDER [stall | URL].

Each rank leaves what it saw in FOLDER/RANK.json. With `stall`, a job that does not resume waits after its first save.
With a URL, the script starts torch.distributed itself, and takes the launcher's variables away.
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


def watch_key():
    """Gives a list that gets the key which the ranks agree on."""
    keys, agree_on = [], zerocast.process_group.agree_on

    def agree_and_tell(options):
        agree_on(options)
        keys.append(options.job_key)

    zerocast.process_group.agree_on = agree_and_tell
    return keys


def is_exposed(key):
    store = torch.distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return any(key in value for value in [*map(store.get, store.list_keys()), *os.environb.values()])


def train_plainly(model, ranks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(model(models.batch_for(step, rank)) for rank in range(ranks)) / ranks).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters())


def main(folder, stalls=False):
    torch.manual_seed(0)
    model, keys = models.Tied(), watch_key()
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
        "key_is_exposed": [is_exposed(key) for key in keys if key],
        "restarts": os.environ.get("TORCHELASTIC_RESTART_COUNT"),
    }
    (folder / f"{place.rank}.json").write_text(json.dumps(seen))
    zerocast.shutdown()


if __name__ == "__main__":
    if "://" in sys.argv[-1]:
        rank, size, *_ = (os.environ.pop(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
        torch.distributed.init_process_group("gloo", sys.argv[-1], rank=int(rank), world_size=int(size))
    main(Path(sys.argv[1]), "stall" in sys.argv)
