"""watched.py FOLDER: rank 1 is slow, and at last late. Rank 0 prints its figures, and waits for a file `seen`."""

import json
import sys
import time
from array import array
from pathlib import Path

import torch
import zerocast
from torch import nn
from zerocast._library import call

NAME = "h\x1b[2J\x07=1"
model = nn.Sequential(nn.Embedding(2, 64))
model.add_module(NAME, nn.Linear(64, 64))
config = {
    "optimizer": {"type": "SGD"},
    "zero_optimization": {"stage": 3, "param_persistence_threshold": 0, "max_reuse_distance": 0},
    "zerocast": {"timeout_s": 3, "recompute": {"layers": [0]}},
}
engine = zerocast.initialize(model=model, config=config)[0]
engine.set_total_steps(120)
for _ in range(20):
    loss = engine(torch.ones(2, 5, dtype=torch.long)).sum() * 0 + engine.global_rank - 5
    time.sleep(0.05 * engine.global_rank)
    for tokens in ([1, 0], [0, 1, 6 * engine.global_rank]):
        call.report_expert_load(engine._state.handle, array("q", tokens).tobytes(), len(tokens))
    engine.backward(loss)
    engine.step()
if engine.global_rank == 0:
    print(json.dumps(engine.figures()), flush=True)
while engine.global_rank == 1 and not (Path(sys.argv[1]) / "seen").exists():
    time.sleep(0.05)
zerocast.barrier()
