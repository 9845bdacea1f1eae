"""A small model in three forms: plain, splitting itself as Megatron's do, and as the layers of a pipeline."""

import types

import torch
import zerocast
from torch import distributed, nn
from zerocast.mesh import process_group_of

WIDTH, HIDDEN, VOCABULARY = 8, 12, 10
SPECS = [
    {"patterns": [r".*up\.weight$"], "partition_type": "column", "shape": [2, -1], "partition_dim": 0},
    {"patterns": [r".*down\.weight$"], "partition_type": "row"},
]


def by_specs(degree):
    return {"tensor_parallel": {"autotp_size": degree, "partition_config": {"layer_specs": SPECS}}}


def make_mpu(degree):
    world, rank = zerocast.world.current(), zerocast.get_rank()
    group = process_group_of(world, degree, 1)
    return types.SimpleNamespace(
        get_model_parallel_group=lambda: group,
        get_model_parallel_world_size=lambda: degree,
        get_model_parallel_rank=lambda: rank % degree,
        get_data_parallel_world_size=lambda: world.size // degree,
        get_data_parallel_rank=lambda: rank // degree,
    )


class Summed(torch.autograd.Function):
    """Over a group of torch.distributed, in forward or else in backward."""

    @staticmethod
    def forward(ctx, x, group, in_forward):
        ctx.group, ctx.in_forward, x = group, in_forward, x.clone()
        if in_forward:
            distributed.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        if not ctx.in_forward:
            distributed.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad, None, None


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.tanh() * value)


def own_slice(whole, mpu, dim, stride=1, marks=True):
    rank, degree = mpu.get_model_parallel_rank(), mpu.get_model_parallel_world_size()
    parameter = nn.Parameter(
        torch.cat([its.chunk(degree, dim)[rank] for its in whole.detach().chunk(stride, dim)], dim)
    )
    if marks:
        parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, dim, stride
    return parameter


class OwnGated(Gated):
    def __init__(self, mpu, marks=True):
        super().__init__()
        self.group = mpu.get_model_parallel_group()
        self.up.weight, self.up.bias = (own_slice(its, mpu, 0, 2) for its in (self.up.weight, self.up.bias))
        self.down.weight = own_slice(self.down.weight, mpu, 1, marks=marks)

    def forward(self, x):
        gate, value = self.up(Summed.apply(self.norm(x), self.group, False)).chunk(2, -1)
        part = nn.functional.linear(gate.tanh() * value, self.down.weight)
        return x + Summed.apply(part, self.group, True) + self.down.bias


def layers(block=Gated, seed=0):
    torch.manual_seed(seed)
    return [nn.Embedding(VOCABULARY, WIDTH), block(), block(), nn.Linear(WIDTH, VOCABULARY)]


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Model(nn.Module):
    def __init__(self, block=Gated, seed=0):
        super().__init__()
        self.layers = nn.Sequential(*layers(block, seed))

    def forward(self, tokens):
        return loss_of(self.layers(tokens), tokens)


def batch_for(step, replica):
    return torch.randint(
        VOCABULARY, (2, 4), generator=torch.Generator().manual_seed(100 * step + replica), device="cpu"
    )
