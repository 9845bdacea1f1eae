"""The trainer's GPT-2 in PyTorch, with the same tensor names and layouts. Benchmarks and tests share it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
DEVIATION = 0.02


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    sequence: int
    micro_batch: int


SHAPES = {
    "tiny": Shape(4, 128, 4, 128, 8),
    "small": Shape(6, 384, 6, 256, 4),
    "wide": Shape(12, 768, 12, 64, 1),
    "deep": Shape(80, 32, 2, 8, 1),
}


class Projection(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as in GPT-2's files."""

    def __init__(self, inputs: int, outputs: int, deviation: float = DEVIATION) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs).normal_(std=deviation))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.c_attn = Projection(shape.width, 3 * shape.width)
        self.c_proj = Projection(shape.width, shape.width, DEVIATION / math.sqrt(2 * shape.layers))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.c_attn(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.c_fc = Projection(shape.width, 4 * shape.width)
        self.c_proj = Projection(4 * shape.width, shape.width, DEVIATION / math.sqrt(2 * shape.layers))

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(functional.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(shape.width)
        self.attn = Attention(shape)
        self.ln_2 = nn.LayerNorm(shape.width)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, shape.width)
        self.wpe = nn.Embedding(shape.sequence, shape.width)
        self.h = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.ln_f = nn.LayerNorm(shape.width)
        self.lm_head = nn.Linear(shape.width, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=DEVIATION)
        nn.init.normal_(self.wpe.weight, std=DEVIATION)

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `text` [batch, sequence + 1] from those before it."""
        x = self.wte(text[:, :-1]) + self.wpe(torch.arange(text.shape[1] - 1, device=text.device))
        for block in self.h:
            x = block(x)
        logits = self.lm_head(self.ln_f(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())
