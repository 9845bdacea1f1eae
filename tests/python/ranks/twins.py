"""A model under an engine, beside its twin in plain PyTorch, which trains on the batches of all ranks."""

import contextlib
import copy
import sys
import tempfile
from pathlib import Path

import imports
import models
import torch
import zerocast
from torch import optim
from zerocast.utils import safe_get_full_fp32_param

STAGES = (0, 1, 2, 3)


def sgd(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.5)


def adamw(parameters):
    return optim.AdamW(parameters, lr=1e-2, eps=1e-4, weight_decay=0.1)


def config_for(stage, **more):
    zero = {"stage": stage, "param_persistence_threshold": 0, "max_reuse_distance": 0}
    return {"zero_optimization": zero | more.pop("zero", {}), "gradient_clipping": 0} | more


def vector(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def assert_near(found, expected, start=0, within=1e-4):
    error, change = (found - expected).norm(), (expected - start).norm()
    assert error <= within * change, f"off by {error:.3g}, of {change:.3g}"


@contextlib.contextmanager
def common_folder():
    with tempfile.TemporaryDirectory() as mine:
        yield Path(zerocast.all_gather(mine)[0])
        zerocast.barrier()


class Twins:
    def __init__(self, stage, model=models.Tied, optimizer=sgd, loss=None, accumulation=1, chosen=None, **config):
        torch.manual_seed(0)
        self.stage, self.accumulation, self.batches, self.micro_batches = stage, accumulation, 0, 0
        self.loss = loss or (lambda model, batch: model(batch))
        self.model = model()
        self.plain = copy.deepcopy(self.model)
        self.start = {name: value.clone() for name, value in self.plain.state_dict().items()}
        chosen = chosen or (lambda model: model.parameters())
        self.optimizer, self.plain_optimizer = optimizer(chosen(self.model)), optimizer(chosen(self.plain))
        self.config = config_for(stage, gradient_accumulation_steps=accumulation, **config)
        self.engine = zerocast.initialize(model=self.model, optimizer=self.optimizer, config=self.config)[0]

    def both(self, action):
        with torch.no_grad():
            return action(self.model), action(self.plain)

    def backward(self):
        ranks = zerocast.get_world_size()
        self.batches += 1
        self.engine.backward(self.loss(self.model, models.batch_for(self.batches, zerocast.get_rank())))
        for rank in range(ranks):
            (self.loss(self.plain, models.batch_for(self.batches, rank)) / ranks / self.accumulation).backward()

    def step(self):
        self.engine.step()
        self.micro_batches += 1
        if self.micro_batches == self.accumulation:
            self.plain_optimizer.step()
            self.drop_plain_window()

    def drop_plain_window(self):
        self.plain.zero_grad()
        self.plain_optimizer.zero_grad()
        self.micro_batches = 0

    def train(self, micro_batches=2):
        for _ in range(micro_batches):
            self.backward()
            self.step()
        return self

    def check(self, within=1e-4):
        """The model's weights, their masters, and what it computes from them."""
        named = dict(self.plain.named_parameters())
        start = vector(
            self.start[name]
            if name in self.start and self.start[name].shape == value.shape
            else torch.zeros_like(value)
            for name, value in named.items()
        )
        ours, expected = [self.model.get_parameter(name) for name in named], vector(named.values())
        assert_near(vector(ours), expected, start, within)
        assert_near(vector(map(safe_get_full_fp32_param, ours)), expected, start, within)
        assert (self.gathers() > 0) == (self.stage == 3)

    def finish(self):
        self.train(2 * self.accumulation - self.micro_batches).check()
        self.engine.destroy()

    def gathers(self):
        return self.engine.figures()["gathers"]["count"]


def checks_in(namespace):
    """Each check once for each stage if it takes one, and otherwise once."""
    checks = {}
    for name, check in namespace.items():
        if name.startswith("check_") and check.__code__.co_argcount:
            checks |= {f"{name[6:]}-{stage}": (check, [stage]) for stage in STAGES}
        elif name.startswith("check_"):
            checks[name[6:]] = check, []
    return checks


def run(checks):
    """Those whose names start with an argument, or all. Rank 0 prints each name once its check has passed."""
    imports.freeze()
    for name, (check, arguments) in checks.items():
        if name.startswith(tuple(sys.argv[1:]) or ""):
            check(*arguments)
            if zerocast.get_rank() == 0:
                print(name, flush=True)
