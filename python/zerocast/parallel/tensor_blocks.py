"""An attention or MLP whose first layers are split by columns and whose last by rows.

Between them each rank has its own heads or features. Forward sums once, after the rows, and backward once, before the
columns.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from ..mesh import Axis
from ..splits import is_partial, split_of
from ..storages import uncompiled
from .collectives import copy_to

HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
WIDTHS = ("split_size", "all_head_size", "embed_dim", "hidden_size", "inner_dim")
# In backward, what lies before these nodes has whole gradients again.
ENTRANCES = frozenset(["_CopyToBackward", "_CopyEndToBackward", "_ScatterToBackward", "CompiledFunctionBackward"])
WHOLE_RESULTS = frozenset(["_SumOverBackward", "_GatherFromBackward", "_JoinBackward"])
REDUCTIONS = re.compile(r"(Mean|Sum|Std|Var|VarMean|Amax|Max|Topk|(Log)?Softmax|\w*Norm)Backward\d")


def number_in(module: Any, *names: str) -> int:
    return next((value for name in names if type(value := getattr(module, name, None)) is int), 0)


class _ConfigOfShare:
    """For an attention that asks its config how many heads it has."""

    def __init__(self, config: Any, degree: int) -> None:
        self._config = config
        vars(self).update({name: count // degree for name in HEADS + KV_HEADS if (count := number_in(config, name))})

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)


def count_own_heads(module: Any, degree: int, is_packed: bool) -> None:
    """For an attention that was not written to be split, and reshapes by the numbers that it keeps."""
    for name in HEADS + KV_HEADS + WIDTHS:
        if type(count := vars(module).get(name)) is int:
            setattr(module, name, count // degree)
    if is_packed and "config" in vars(module):
        module.config = _ConfigOfShare(module.config, degree)


def _has_dropout(module: nn.Module) -> bool:
    rates = [its.p for its in module.modules() if isinstance(its, nn.Dropout)]
    return any(rates + [its for name, its in vars(module).items() if "drop" in name and type(its) is float])


def _reduces_features(node: Any, shapes: set[torch.Size]) -> bool:
    source, output = node.next_functions[0]
    if source is None or (shape := torch.Size(source._input_metadata[output].shape)) not in shapes:
        return False
    dims = getattr(node, "_saved_dim", None)
    last = {len(shape) - 1, -1, (1 << 64) - 1}  # autograd may show -1 without its sign
    return not last.isdisjoint([dims] if isinstance(dims, int) else dims or [-1])


class Block:
    def __init__(self, axis: Axis, module: nn.Module, path: str, rows: int) -> None:
        self.axis, self.module, self.name = axis, module, path or type(module).__name__
        self.inputs: list[tuple[Tensor, int, Tensor]] | None = None  # of the present call, with versions and copies
        self.shapes: set[torch.Size] = set()  # of what the columns have given since the last rows
        self.has_summed = False
        self.drops = rows == 1 and _has_dropout(module)
        self.common_stream: Tensor | None = None
        self.unsplit: list[Tensor] | None = None
        self.checked = -1
        module.register_forward_pre_hook(self._begin, with_kwargs=True)
        module.register_forward_hook(self._end, always_call=True)

    @uncompiled
    def _begin(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self.inputs, self.has_summed, self.common_stream = [], False, None
        if (alibi := kwargs.get("alibi")) is not None and (heads := number_in(module, *HEADS)):
            mine = alibi.unflatten(0, (-1, self.axis.size, heads))[:, self.axis.index]  # BLOOM's bias of each head
            return args, kwargs | {"alibi": mine.flatten(0, 1)}
        return None

    @uncompiled
    def _end(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.inputs = None
        self.draw_alike()
        if output is not None and not self.has_summed:
            raise RuntimeError(
                f"{self.name} is split over tensor ranks, but did not call the layer that sums their parts; turn off "
                "what fuses its layers, or leave it whole with a spec of the partition_type skip"
            )

    def enter(self, x: Tensor) -> Tensor:
        """Layers that read the same tensor get the same copy, so that its gradient is summed once for all."""
        if self.inputs is None or not (x.requires_grad and torch.is_grad_enabled()):
            return copy_to(x, self.axis)
        for known, version, copy in self.inputs:
            if known is x and version == x._version:
                return copy
        self.inputs.append((x, x._version, copy := copy_to(x, self.axis)))
        return copy

    def draw_apart(self) -> None:
        """Each rank's heads get dropout of their own. The seed comes from the common numbers, so that recomputation,
        which restores those, draws the same again."""
        if self.drops and self.module.training and self.common_stream is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
            generator = self.axis.world.accelerator.generator()
            self.common_stream = generator.get_state()
            generator.manual_seed(seed + self.axis.index)

    def draw_alike(self) -> None:
        if self.common_stream is not None:
            self.axis.world.accelerator.generator().set_state(self.common_stream)
            self.common_stream = None

    def leave(self, x: Tensor) -> None:
        """`x` goes to a layer of rows."""
        self.has_summed = True
        shapes, self.shapes = self.shapes, set()
        if x.grad_fn is None:
            return
        if self.unsplit is None:
            self.unsplit = [its for its in self.module.parameters() if not split_of(its) and not is_partial(its)]
        if (trained := sum(its.requires_grad for its in self.unsplit)) != self.checked:
            self._check_graph(x.grad_fn, shapes)
            self.checked = trained

    def _check_graph(self, last: Any, shapes: set[torch.Size]) -> None:
        """A plan may have overlooked something between the columns and the rows, which would give a wrong result."""
        waiting, seen = [last], set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or (kind := type(node).__name__) in ENTRANCES:
                continue
            seen.add(node)
            if REDUCTIONS.fullmatch(kind) and _reduces_features(node, shapes):
                raise RuntimeError(
                    f"tensor_parallel: {self.name} takes a {kind.partition('Backward')[0]} over features of which each "
                    "rank has a part; leave it whole with a spec of the partition_type skip"
                )
            leaf = getattr(node, "variable", None)
            if kind in WHOLE_RESULTS or (
                isinstance(leaf, nn.Parameter) and not split_of(leaf) and not is_partial(leaf)
            ):
                names = [name for name, its in self.module.named_parameters() if its is leaf]
                cure = "a spec with the partition_type skip" + (" and grad_allreduce for it" if names else " for all")
                raise RuntimeError(
                    f"tensor_parallel: {self.name} mixes this rank's features with {[*names, 'a whole tensor'][0]}, "
                    f"which would get only a part of its gradient; add {cure}"
                )
            waiting += [its for its, _ in node.next_functions]
