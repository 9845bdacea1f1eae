"""Tiles for the MLPs, the experts and the loss of a Transformers model."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..splits import split_of
from ..storages import uncompiled
from .tiles import on_tiles
from .wrapped_models import (
    Forward,
    argument_names,
    body_of,
    count_labels,
    decoder_of,
    pretrained_in,
    replaced,
    shifted,
    takes_shift_labels,
    thread,
)

Model = TypeVar("Model", bound=nn.Module)
ACROSS_TOKENS = (nn.modules.conv._ConvNd, nn.RNNBase, nn.ZeroPad2d, nn.modules.batchnorm._BatchNorm)


class _Tiled(Forward):
    tokens: int

    def count_tiles(self, tokens: int) -> int:
        return -(-tokens // self.tokens)


class _TiledBlock(_Tiled):
    """Its first argument has a row for each token. Any other with the same leading dimensions is cut alike."""

    def count_tiles(self, tokens: int) -> int:
        count = super().count_tiles(tokens)
        splits = (split for parameter in self.module.parameters() if (split := split_of(parameter)))
        if axis := next((split.axis for split in splits if split.axis.name == "expert"), None):
            # Each tile exchanges tokens with the other holders of experts, whose batches have other lengths.
            return int(axis.all_reduce_(torch.tensor([count], device=axis.world.device), "max"))
        return count

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        x = next(iter(given.values()))
        if not isinstance(x, Tensor) or x.dim() < 2 or (count := self.count_tiles(x.shape[:-1].numel())) <= 1:
            return self.__wrapped__(*args, **kwargs)
        leading, dim = x.shape[:-1], x.dim() - 2
        cut = [key for key, its in given.items() if isinstance(its, Tensor) and its.shape[: dim + 1] == leading]
        # A tensor that `call` held would stay until backward, even under a layer's checkpoint.
        others, positions = {key: its for key, its in given.items() if key not in cut}, range(len(args))

        def call(*tile: Tensor) -> Tensor:
            named: dict[Any, Any] = others | dict(zip(cut, tile, strict=True))
            return self.__wrapped__(*[named.pop(position) for position in positions], **named)

        tiles = zip(*(_cut(given[key], count, dim) for key in cut), strict=True)
        return torch.cat(on_tiles(call, list(tiles)), dim)


def _cut(tensor: Tensor, count: int, dim: int) -> tuple[Tensor, ...]:
    """The gradient of `tensor_split` would be a tensor of the full size for each tile."""
    length, longer = divmod(tensor.shape[dim], count)
    return tensor.split([length + (index < longer) for index in range(count)], dim)


class _TiledLoss(_Tiled):
    """The model's forward runs its head on one token, and asks for the loss. That calls the same forward for each tile,
    with the decoder's output at hand. So whatever a model does to its logits needs no copy here."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # What the model's forward calls for its hidden states. A multimodal one has more than a decoder there.
        self.body = decoder_of(model) if model.config.get_text_config() is model.config else body_of(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, given = self.module, self.by_name(args, kwargs)
        keeps_some = isinstance(kept := given.get("logits_to_keep"), Tensor) or kept
        if thread.runs_head_alone or not model.training or given.get("labels") is None or keeps_some:
            return self.__wrapped__(*args, **kwargs)
        if given.get("fused_lm_head"):  # TRL's, which has no logits either
            return self.__wrapped__(*args, **kwargs)
        decode, decoded = self.body.forward, []

        def keep_one_token(*args: Any, **kwargs: Any) -> Any:
            output = decode(*args, **kwargs)
            decoded.append((type(output), output.last_hidden_state))
            output.last_hidden_state = output.last_hidden_state[:, :1]
            return output

        def loss(logits: Tensor, labels: Tensor, vocab_size: Any = None, **options: Any) -> Tensor:
            if not decoded:
                raise RuntimeError(f"{type(model).__name__} runs its layers in its own way; tile it with loss=False")
            return self._loss(*decoded.pop(), labels, loss_function, **options)

        loss_function = model.loss_function
        with replaced(self.body, "forward", keep_one_token), replaced(model, "_loss_function", loss):
            output = self.__wrapped__(*args, **kwargs)
        if decoded:
            raise RuntimeError(
                f"the forward of {type(model).__name__} has been replaced by one that computes the loss itself; tile "
                "it with loss=False"
            )
        if isinstance(output, tuple):
            place = 2 if output[1].dim() == 0 else 1  # a router's loss stands between the loss and the logits
            return (*output[:place], None, *output[place + 1 :])
        return type(output)(**{name: its for name, its in output.items() if name != "logits"})

    def _loss(self, kind: type, hidden: Tensor, labels: Tensor, loss_function: Any, **options: Any) -> Tensor:
        targets, count = options.get("shift_labels"), options.get("num_items_in_batch")
        targets = (shifted(labels) if targets is None else targets).to(hidden.device).reshape(1, -1)
        if "ignore_index" in options:
            raise ValueError("the tiled loss ignores only the label -100; remove ignore_index")
        count = count_labels(targets) if count is None else count
        rows, tiles = hidden.reshape(1, targets.numel(), -1), self.count_tiles(targets.numel())
        call = functools.partial(self._loss_of_tile, kind, loss_function, count)
        losses = on_tiles(call, list(zip(_cut(rows, tiles, 1), _cut(targets, tiles, 1), strict=True)))
        return torch.stack(losses).sum(0)

    def _loss_of_tile(self, kind: type, loss_function: Any, count: Any, hidden: Tensor, targets: Tensor) -> Tensor:
        model = self.module
        with (
            replaced(self.body, "forward", lambda *_, **__: kind(last_hidden_state=hidden)),
            replaced(model, "_loss_function", loss_function),
            replaced(thread, "runs_head_alone", True),
        ):
            options = {"output_router_logits": False} if hasattr(kind, "router_logits") else {}
            return model.forward(
                inputs_embeds=hidden, labels=targets, shift_labels=targets, num_items_in_batch=count, **options
            )[0]


def _is_block(name: str, module: nn.Module) -> bool:
    """A router stays outside the tiles, so that its logits and its loss are those of the whole batch."""
    if name == "experts":  # those that take only the tokens have them sorted by expert, and cannot be given a part
        return len(argument_names(module)) >= 3
    is_mlp = any(kind.__name__.endswith(("MLP", "FeedForward")) for kind in type(module).__mro__)
    return is_mlp and not any(
        isinstance(part, ACROSS_TOKENS) or re.search("experts|router", path) for path, part in module.named_modules()
    )


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        yield from [child] if _is_block(name, child) else _blocks_in(child)


@contextlib.contextmanager
def set_aside(model: nn.Module) -> Iterator[None]:
    """While the model is split over a mesh, so that the tiles end up around whatever forward that gives a block."""
    wrappers = [its for module in model.modules() if isinstance(its := vars(module).get("forward"), _TiledBlock)]
    for wrapper in wrappers:
        wrapper.unwrap()
    try:
        yield
    finally:
        for wrapper in wrappers:
            wrapper.wrap()


def tile(model: Model, tokens: int = 2048, *, mlp: bool = True, loss: bool = True) -> Model:
    """Makes a Transformers model compute its MLPs and its training loss for `tokens` tokens at a time.

    That saves memory on long sequences. It changes the model in place, and returns it. `mlp=False` or `loss=False`
    leaves that part alone. A pass with the tiled loss returns no logits. See docs/sequence-parallelism.md#tiles.
    """
    if tokens < 1:
        raise ValueError(f"tokens is {tokens}; it must be at least 1")
    blocks, heads = list(_blocks_in(model)) if mlp else [], pretrained_in(model) if loss else []
    if mlp and not blocks:
        raise ValueError(
            f"{type(model).__name__} has no module whose class is named ...MLP or ...FeedForward, and no experts; pass "
            "mlp=False, and call TiledMLP.apply in its layers"
        )
    if loss and not (heads and all(takes_shift_labels(its) and body_of(its) is not its for its in heads)):
        raise ValueError(
            f"{type(model).__name__} is no causal language model that leaves its loss to loss_function; pass "
            "loss=False, and call TiledFusedLogitsLoss.apply for its loss"
        )
    for wrapper in (*map(_TiledBlock.on, blocks), *map(_TiledLoss.on, heads)):
        wrapper.tokens = tokens
    return model
