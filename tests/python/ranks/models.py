"""Small models with the habits of real ones. Each maps a batch of tokens to a loss."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, TOKENS = 24, 19


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tied(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.table, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS, bias=False)
        self.layers = nn.ModuleList(layer() for _ in range(4))
        self.head.weight = self.table.weight
        nn.init.normal_(self.table.weight, std=0.2)

    def body(self, x, tokens):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, tokens):
        logits = self.head(self.body(self.table(tokens[:, :-1]), tokens))
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


class LoraLayer(Layer):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def forward(self, x):
        x = super().forward(x)  # so frozen weights are needed after the unit's last gradient
        return x + self.b(self.a(x))


def lora():
    model = Tied(LoraLayer)
    model.table.requires_grad_(False)
    return model


class Buffered(Tied):
    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.randn(WIDTH))

    def body(self, x, tokens):
        return super().body(x + self.offsets, tokens)


class Wandering(Tied):
    """Its data decides which layers it skips, and which it calls twice."""

    def body(self, x, tokens):
        for token in tokens[0, : 2 + tokens[1, 0] % 3]:
            x = self.layers[token % 4](x)
        return x


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 5), nn.ModuleList(Layer() for _ in range(5))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        out = x.clone()
        for number in choices.unique():
            out[choices == number] = self.experts[number](x[choices == number]) * weights[choices == number, None]
        return out


class Checkpointed(Tied):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def body(self, x, tokens):
        x = checkpoint(self.layers[0], x, use_reentrant=self.reentrant)
        x = checkpoint(lambda y: self.layers[2](self.layers[1](y)), x, use_reentrant=self.reentrant)
        return self.layers[3](x)


class InPlace(Tied):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 30), nn.SiLU(inplace=True), nn.Linear(30, WIDTH))


def batch_for(step, turn):
    return torch.randint(TOKENS, (2, 5), generator=torch.Generator().manual_seed(1000 * step + turn))


def is_whole(parameter):
    """Whether this rank holds all of its values right now."""
    placement = getattr(parameter, "_zerocast_placement", None)
    return not placement or placement.values is not None
