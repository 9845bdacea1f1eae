"""SGD at stage 3. Rank 0 prints the ranks, the error against one plain process, and whether MPICH is in use."""

import copy
from pathlib import Path

import models
import torch
import zerocast

torch.manual_seed(0)
model = models.Tied()
plain, initial = copy.deepcopy(model), torch.nn.utils.parameters_to_vector(model.parameters()).detach()
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
}
engine, *_ = zerocast.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
for step in range(3):
    engine.backward(engine(models.batch_for(step, rank)))
    engine.step()
    optimizer.zero_grad()
    plain(torch.cat([models.batch_for(step, turn) for turn in range(ranks)])).backward()
    optimizer.step()
with zerocast.zero.GatheredParameters(list(model.parameters())):
    ours, theirs = (torch.nn.utils.parameters_to_vector(one.parameters()).detach() for one in (model, plain))
if rank == 0:
    error = float((ours - theirs).norm() / (theirs - initial).norm())
    print("result", ranks, error, "libmpich" in Path("/proc/self/maps").read_text())
