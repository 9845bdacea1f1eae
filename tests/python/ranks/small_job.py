"""A few steps under whichever launcher: small_job.py LIBRARY STAGES [spawn | stall | fail | fail-in-backward].

Rank 0 prints its losses, for each of the stages that commas separate.
"""

import importlib
import sys
import time

import models
import torch


def train(deepspeed, stage):
    torch.manual_seed(0)
    model = models.Tied()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1e5},
    }
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-5)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    rank = torch.distributed.get_rank()
    if rank == 1 and "stall" in sys.argv:
        time.sleep(600)
    if rank == 1 and "fail" in sys.argv:
        raise KeyError("no data")
    if "fail-in-backward" in sys.argv:
        # The later branch has spoiled a saved tensor. It fails while the model's is queued with its saved weights.
        engine.backward(engine(models.batch_for(0, rank)) + torch.ones((), requires_grad=True).exp().add_(1))
    for step in range(40):
        loss = engine(models.batch_for(step % 4, rank))
        engine.backward(loss)
        if rank == 0:
            print("loss", loss.item(), flush=True)
        engine.step()


def main(_rank=None):
    deepspeed = importlib.import_module(sys.argv[1])
    if sys.argv[1] == "deepspeed":
        # Its collectives then go through Gloo, and it compiles nothing.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for stage in sys.argv[2].split(","):
        train(deepspeed, int(stage))


if __name__ == "__main__":
    if "spawn" in sys.argv:
        importlib.import_module(sys.argv[1]).spawn(main, 2)
    else:
        main()
