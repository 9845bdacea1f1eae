"""Draws programs from what scripts do to a model, and runs each under an engine and in plain PyTorch.

usage: random_programs.py FIRST_SEED COUNT. Rank 0 prints how often each action ran, as JSON.
"""

import copy
import functools
import json
import random
import sys
from collections import Counter

import imports
import models
import torch
import torch.distributed as dist
import zerocast
from torch import nn, optim
from twins import Twins, assert_near, common_folder, vector
from zerocast.utils import safe_get_full_grad
from zerocast.zero import GatheredParameters

WIDTH = 8
OPTIMIZERS = [
    functools.partial(optim.SGD, lr=0.1),
    functools.partial(optim.SGD, lr=0.1, momentum=0.7, weight_decay=0.1),
    functools.partial(optim.AdamW, lr=0.02, eps=1e-2, weight_decay=0.1),
    functools.partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
    functools.partial(optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5),
]


class Net(nn.Module):
    """Its data decides whether it skips a layer, so ranks take different paths."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(models.TOKENS, WIDTH)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, tokens):
        x = self.table(tokens)
        for number, layer in enumerate(self.layers):
            x = x if number == tokens[0, 0] % 6 else layer(x)
        return (self.head(x).squeeze(-1) - tokens.sin()).square().mean()


class Program:
    def __init__(self, seed, folder):
        self.random, self.folder, self.saved = (draw := random.Random(seed)), folder / str(seed), None
        # The head always learns, so that every loss has a gradient.
        self.names = [name for name, _ in Net().named_parameters() if name != "head.weight"]
        frozen, self.left_out = draw.sample(self.names, draw.randrange(4)), draw.sample(self.names, draw.randrange(2))

        def build():
            model = Net()
            for name in frozen:
                model.get_parameter(name).requires_grad_(False)
            return model

        stage = draw.randrange(4)
        self.twins = Twins(
            stage,
            build,
            draw.choice(OPTIMIZERS),
            accumulation=draw.choice([1, 1, 2, 3]),
            chosen=lambda model: [value for name, value in model.named_parameters() if name not in self.left_out],
            zero={"reduce_bucket_size": draw.choice([128, 10**6]), "prefetch_bucket_size": draw.choice([0, 10**6])},
        )
        self.sides = (self.twins.model, self.twins.optimizer), (self.twins.plain, self.twins.plain_optimizer)

    def some_ranks(self):
        ranks = range(zerocast.get_world_size())
        return zerocast.get_rank() in self.random.sample(ranks, self.random.randint(1, len(ranks)))

    def pair(self, name=None):
        name = name or self.random.choice(self.names)
        return self.twins.both(lambda model: model.get_parameter(name))

    def trained_pairs(self):
        return [self.pair(name) for name in [*self.names, "head.weight"] if name not in self.left_out]

    def learn(self):
        self.twins.train(1)

    def learn_and_compare_gradients(self):
        self.twins.backward()
        pairs = [(ours, plain) for ours, plain in self.trained_pairs() if plain.grad is not None]
        assert_near(vector(safe_get_full_grad(ours) for ours, _ in pairs), vector(plain.grad for _, plain in pairs))
        self.twins.step()

    def learn_and_clip(self):
        self.twins.backward()
        for parameters in zip(*self.trained_pairs(), strict=True):
            nn.utils.clip_grad_norm_(parameters, 0.1)
        self.twins.step()

    def learn_with_a_weight_in_the_loss(self):
        name, usual = self.random.choice(self.names), self.twins.loss
        self.twins.loss = lambda model, batch: model(batch) + model.get_parameter(name).flatten().square().mean()
        self.twins.train(1)
        self.twins.loss = usual

    def edit(self):
        action = self.random.choice(
            [
                lambda value: value.mul_(0.9),
                lambda value: value.data.clamp_(-0.2, 0.2),
                lambda value: value.detach()[0].fill_(0.1),
                lambda value: value.view(-1)[::2].neg_(),
                lambda value: setattr(value, "data", value.data.flip(0)),
            ]
        )
        with torch.no_grad():
            for value in self.pair():
                action(value)

    def edit_on_one_rank(self):
        (ours, plain), rank = self.pair(), self.random.randrange(zerocast.get_world_size())
        with GatheredParameters(ours, modifier_rank=rank):
            if rank == zerocast.get_rank():
                ours.data.add_(0.05)
        plain.data.add_(0.05)

    def load_weights(self):
        weights = {name: value.roll(1) for name, value in self.twins.plain.state_dict().items()}
        # The plain twins of the ranks agree bit for bit, since each computes the same.
        self.twins.both(lambda model: model.load_state_dict(weights))

    def freeze(self):
        for value in self.pair():
            value.requires_grad_(False)

    def unfreeze(self):
        frozen = [name for name in self.names if not self.pair(name)[1].requires_grad]
        for value in self.pair(self.random.choice(frozen or self.names)):
            value.requires_grad_(True)

    def add_a_group(self):
        if self.left_out:
            name, self.saved = self.left_out.pop(), None
            for model, optimizer in self.sides:
                model.get_parameter(name).grad = None
                optimizer.add_param_group({"params": [model.get_parameter(name)], "lr": 0.03})

    def zero_grad(self):
        self.random.choice([self.twins.engine, self.twins.optimizer, self.twins.model]).zero_grad()

    def drop_a_batch(self):
        if self.some_ranks():
            self.twins.engine.backward(self.twins.model(models.batch_for(99, zerocast.get_rank())))
        self.zero_grad()
        self.twins.drop_plain_window()

    def touch(self):
        ours, plain = self.pair()
        read = self.random.choice([torch.clone, lambda value: value.data.t() * 1, copy.deepcopy])
        if self.some_ranks():
            torch.testing.assert_close(read(ours), read(plain), atol=1e-4, rtol=0)
        if self.random.random() < 0.5:
            dist.barrier()

    def evaluate(self):
        if self.some_ranks():
            torch.testing.assert_close(*self.twins.both(lambda model: model(models.batch_for(7, 7))), atol=1e-4, rtol=0)

    def save(self):
        self.twins.engine.save_checkpoint(self.folder)
        self.saved = copy.deepcopy([self.twins.plain.state_dict(), self.twins.plain_optimizer.state_dict()])

    def load(self):
        if self.saved:
            self.twins.engine.load_checkpoint(self.folder)
            self.twins.plain.load_state_dict(self.saved[0])
            self.twins.plain_optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
            self.twins.drop_plain_window()

    def reload_the_optimizer(self):
        saved = [copy.deepcopy(optimizer.state_dict()) for _, optimizer in self.sides]
        self.learn()
        for (_, optimizer), state in zip(self.sides, saved, strict=True):
            optimizer.load_state_dict(state)


HELPERS = ("some_ranks", "pair", "trained_pairs")
ACTIONS = [name for name in vars(Program) if name[0] != "_" and name not in HELPERS]


def main(first, count):
    ran = Counter()
    with common_folder() as folder:
        for seed in range(first, first + count):
            program = Program(seed, folder)
            actions = program.random.choices([*ACTIONS, *["learn"] * 5, "load"], k=program.random.randint(6, 16))
            try:
                for action in actions:
                    getattr(program, action)()
                program.twins.finish()
            except BaseException as error:
                error.add_note(f"seed {seed}, {program.twins.config}: {actions}")
                raise
            ran.update([*actions, "programs", f"stage {program.twins.stage}"])
    if zerocast.get_rank() == 0:
        print(json.dumps(ran))


if __name__ == "__main__":
    imports.freeze()
    main(*map(int, sys.argv[1:]))
