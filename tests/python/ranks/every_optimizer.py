"""Each optimizer of torch.optim and of Trainer beside one plain process: at stages 1-3, and then across a resume.

Arguments: `train` or `resume`, a folder, and the names. Rank 0 prints a line of JSON for each. It takes GPUs if
there are any.
"""

import functools
import importlib
import json
import sys
import types
from pathlib import Path

import imports
import pytest
import torch
import zerocast
from torch import nn, optim
from twins import config_for, vector
from zerocast import world
from zerocast.utils import safe_get_full_fp32_param

RATE, FIRST_RANKS, CLIPPING = 3e-3, 3, 0.5
OTHERS = {
    "pytorch_optimizer.SOAP": {"precondition_frequency": 2},
    "pytorch_optimizer.Shampoo": {},
    "pytorch_optimizer.ScalableShampoo": {"start_preconditioning_step": 2, "preconditioning_compute_steps": 2},
    "prodigyopt.Prodigy": {},
    "pytorch_optimizer.DAdaptAdam": {},
}
# These turn the last bit of a gradient into a whole step of a code, a sign or a basis.
COARSE = ("bit", "lion", "galore", "SOAP", "Shampoo")


class Model(nn.Module):
    """Its matrices are large enough for 8-bit state."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 64)) for _ in range(2))

    def forward(self, step, rank):
        tokens = torch.randint(64, (2, 48), generator=torch.Generator().manual_seed(10 * step + rank))
        tokens = tokens.to(self.head.bias.device)
        x = self.table(tokens[0])
        for layer in self.layers:
            x = x + layer(x)
        return nn.functional.cross_entropy(self.head(x), tokens[1])


def as_trainer_would(name, model):
    from transformers import Trainer
    from transformers.training_args import OptimizerNames

    args = types.SimpleNamespace(optim=OptimizerNames(name), optim_args=None, optim_target_modules=["layers.*"])
    vars(args).update(learning_rate=RATE, adam_beta1=0.9, adam_beta2=0.99, adam_epsilon=1e-5, weight_decay=0.1)
    vars(args).update(warmup_steps=2, parallel_mode=None, gradient_accumulation_steps=1)
    args.optim_args = "rank=8,update_proj_gap=2" if name.startswith(("galore", "apollo")) else None
    kind, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    given = [options.pop(key) for key in ("params", "model", "optimizer_dict") if key in options]
    optimizer = kind(given[-1] if given else zerocast.decay_groups(model, 0.1), **options)
    if "bitsandbytes" in kind.__module__ and options.get("optim_bits") == 8:
        optimizer.mng.register_module_override(model.table, "weight", {"optim_bits": 32})
    return optimizer


def make(name, model):
    if "." not in name:
        return as_trainer_would(name, model)
    package, _, kind = name.rpartition(".")
    kind = getattr(importlib.import_module(package), kind)
    if kind is optim.Muon:
        return kind([its for its in model.parameters() if its.dim() == 2], RATE)
    groups = model.parameters() if kind is optim.LBFGS else zerocast.decay_groups(model, 0.1)
    return kind(groups, RATE, **OTHERS.get(name, {}))


def start(name):
    torch.manual_seed(0)
    model = Model().to(world.current().device)
    for parameter in model.parameters() if any(part in name for part in COARSE) else ():
        parameter.register_hook(lambda grad: (grad * 2**18).round() * 3 / 2**18)  # their means are exact
    optimizer = make(name, model)
    return model, optimizer, 0 if any(part in name for part in COARSE) else CLIPPING


def switch(optimizer, mode):
    getattr(optimizer, mode, lambda: None)()


def steps_of(name):
    """In each job. RAdam's first four do little or nothing."""
    return 6 if "radam" in name.lower() else 3


def plain_run(name, ranks_by_step):
    model, optimizer, clipping = start(name)
    trained = [its for group in optimizer.param_groups for its in group["params"]]
    for step, ranks in enumerate(ranks_by_step):
        switch(optimizer, "train")
        for rank in range(ranks):
            model(step, rank).backward()
        for parameter in trained:
            parameter.grad /= ranks
        if clipping:
            nn.utils.clip_grad_norm_(trained, clipping)
        optimizer.step()
        model.zero_grad()
        if (step + 1) % steps_of(name) == 0:
            switch(optimizer, "eval")
    return vector(model.parameters())


def error_of(name, stage, steps, expected, load=None, save=None):
    model, optimizer, clipping = start(name)
    first = vector(model.parameters())
    engine = zerocast.initialize(
        model=model, optimizer=optimizer, config=config_for(stage, gradient_clipping=clipping)
    )[0]
    if load:
        engine.load_checkpoint(load)
    for step in steps:
        switch(optimizer, "train")
        engine.backward(engine(step, zerocast.get_rank()))
        engine.step()
    switch(optimizer, "eval")
    if save:
        engine.save_checkpoint(save)
    found, way = vector(model.parameters()), type(engine._planner.own_optimizer).__name__
    assert torch.equal(found, vector(map(safe_get_full_fp32_param, model.parameters())))
    engine.destroy()
    return way, float((found - expected()).norm() / (expected() - first).norm())


def facts_of(name, phase, folder):
    try:
        start(name)
    except (ImportError, ValueError, AssertionError) as error:  # the last is for want of CUDA
        return {"way": "absent", "reason": str(error)}
    steps = steps_of(name)
    if phase == "resume":
        expected = functools.cache(lambda: plain_run(name, [FIRST_RANKS] * steps + [2] * steps))
        runs = [functools.partial(error_of, name, 2, range(steps, 2 * steps), expected, load=folder)]
    else:
        expected = functools.cache(lambda: plain_run(name, [zerocast.get_world_size()] * steps))
        runs = [functools.partial(error_of, name, n, range(steps), expected, save=n == 3 and folder) for n in (1, 2, 3)]
    try:
        ways, errors = zip(*(run() for run in runs), strict=True)
    except ValueError as error:
        if "cannot be sharded" not in str(error):
            raise
        if "a trial step failed" in str(error):
            with pytest.raises(type(error.__cause__.__cause__)):
                plain_run(name, [1])
            return {"way": "absent", "reason": f"it fails in one plain process too: {error}"}
        return {"way": "refused", "reason": str(error)}
    return {"way": {"OnOwners": "owners", "OnShards": "flat"}.get(ways[0], "fused"), "errors": errors}


if __name__ == "__main__":
    phase, folder, *names = sys.argv[1:]
    torch.compiler.set_stance("force_eager")  # torchao would compile a kernel for each shape
    zerocast.init_distributed()
    for name in names:
        imports.freeze()
        facts = facts_of(name, phase, Path(folder) / name)
        if zerocast.get_rank() == 0:
            print(json.dumps({"name": name} | facts), flush=True)
