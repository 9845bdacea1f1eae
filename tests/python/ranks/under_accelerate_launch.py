"""A script that names neither DeepSpeed nor Zerocast. It takes a step, and compares it with one plain process's."""

import copy
import json
import os
from pathlib import Path

import torch
from accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
model, samples = torch.nn.Linear(4, 4), torch.randn(4, 4)
plain = copy.deepcopy(model)
plain(samples).square().mean().backward()
torch.optim.SGD(plain.parameters(), lr=0.1).step()

accelerator.state.deepspeed_plugin.deepspeed_config["gradient_clipping"] = 0.0
loader = torch.utils.data.DataLoader(samples, batch_size=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
with torch.no_grad():
    error = (model(samples) - plain(samples)).abs().max().item()
seen = {
    "engine": type(model).__module__.partition(".")[0],
    "stage": model.zero_optimization_stage(),
    "ranks": accelerator.num_processes,
    "token": os.environ.get("HF_TOKEN"),
    "error": error,
}
Path(f"rank-{accelerator.process_index}.json").write_text(json.dumps(seen))
