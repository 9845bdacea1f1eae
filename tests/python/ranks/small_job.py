"""A few steps under whichever launcher: small_job.py LIBRARY STAGE [spawn | stall | fail | fail-in-backward].

Rank 0 prints its losses.
"""

import importlib
import sys
import time

import models
import torch


def main(_rank=None):
    deepspeed = importlib.import_module(sys.argv[1])
    torch.manual_seed(0)
    model = models.Tied()
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}},
        "zero_optimization": {"stage": int(sys.argv[2]), "reduce_bucket_size": 1e5},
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


if __name__ == "__main__":
    if "spawn" in sys.argv:
        importlib.import_module(sys.argv[1]).spawn(main, 2)
    else:
        main()
