"""Finds the attentions and MLPs whose layers of columns and of rows belong together, and counts their heads."""

from __future__ import annotations

import re

from torch import Tensor, nn

from .tensor_blocks import HEADS, KV_HEADS, number_in
from .tensor_cuts import Cuts, Layer, ancestors, is_within
from .tensor_quantized import is_4_bit, matrix_shape
from .tensor_rules import (
    SECTION,
    STANDALONE,
    Rule,
)

HEAD_WIDTHS = ("head_dim", "head_size")
HEAD_NORMS = re.compile(r"(q|k|v|query|key)_(layer)?norm")


def pair_up(cuts: Cuts, rules: dict[str, Rule]) -> dict[str, list[Layer]]:
    """A block is the innermost module around layers of both kinds."""
    paired = [layer for layer in cuts.layers if layer.rule.style not in STANDALONE]
    around = {
        side: {outer for layer in paired if layer.cuts_outputs == side for outer in ancestors(layer.path)}
        for side in (False, True)
    }
    blocks: dict[str, list[Layer]] = {}
    for layer in paired:
        if obstacle := layer.obstacle():
            raise ValueError(f"{SECTION}: {layer.path} cannot be split, since it {obstacle}")
        path = next((outer for outer in ancestors(layer.path) if outer in around[not layer.cuts_outputs]), "")
        blocks.setdefault(path, []).append(layer)
    for path in list(blocks):  # an attention's last layer may lie deeper, with a gate beside it
        if path in blocks and number_in(cuts.model.get_submodule(path), *HEAD_WIDTHS) and _is_one_sided(blocks[path]):
            for inner in [its for its in blocks if its != path and is_within(its, path)]:
                blocks[path] += blocks.pop(inner)
    for path, members in list(blocks.items()):
        if _is_one_sided(members) and any(layer.rule.source != "plan" for layer in members):
            own, other = ("columns", "rows") if members[0].cuts_outputs else ("rows", "columns")
            raise ValueError(
                f"{SECTION}: {members[0].path} is split by {own}, but no layer beside it by {other}; split both ends "
                "of an attention or MLP or neither, or give a lone layer of columns gather_output"
            )
        if _is_one_sided(members) or _needs_all_features(cuts.model, path, members, rules):
            for layer in blocks.pop(path):
                layer.rule = Rule("colwise_gather_output" if layer.cuts_outputs else "rowwise_split_input")
    return blocks


def _is_one_sided(members: list[Layer]) -> bool:
    return len({layer.cuts_outputs for layer in members}) == 1


def norms_of_heads(attention: nn.Module) -> list[Tensor]:
    norms = [its for name, its in attention.named_children() if HEAD_NORMS.fullmatch(name)]
    return [parameter for norm in norms for parameter in norm.parameters()]


def _needs_all_features(model: nn.Module, path: str, members: list[Layer], rules: dict[str, Rule]) -> bool:
    """Where a plan is too hopeful. The weights are then still split, but the features between them are gathered."""
    module = model.get_submodule(path)
    if not (width := number_in(module, *HEAD_WIDTHS)):
        return bool(getattr(module, "activation_sparsity", 0))  # Gemma 3n keeps the largest of all features
    rows = [layer for layer in members if not layer.cuts_outputs]
    has_second_sum = len({matrix_shape(layer.base)[1 - layer.dim] for layer in rows}) > 1
    has_whole_heads = any(
        its.shape == (rows[0].length // width,) and name not in rules and not name.endswith(("weight", "bias"))
        for name, its in module.named_parameters(path)
    )
    return has_second_sum or has_whole_heads or any(its.shape != (width,) for its in norms_of_heads(module))


def count_heads(cuts: Cuts, path: str, members: list[Layer]) -> None:
    """By the weights' shapes where it can, since layers may differ from their config."""
    module, degree = cuts.model.get_submodule(path), cuts.axis.size
    width, heads, kv_heads = number_in(module, *HEAD_WIDTHS), number_in(module, *HEADS), number_in(module, *KV_HEADS)
    for layer in members:
        if not layer.cuts_outputs and not heads and (of_value := number_in(module, "v_head_dim") or width):
            heads = layer.length // of_value
        if (
            layer.rule.style == "unit_colwise"
            and width
            and not is_4_bit(layer.base)
            and degree % (units := layer.length // width) == 0 != units - degree
        ):
            first = cuts.axis.index * units // degree * width  # several ranks use the same head
            layer.rows, kv_heads = slice(first, first + width), 0
        elif "k_proj" in layer.path.split(".") and width:
            kv_heads = layer.length // width
        elif layer.path.endswith("kv_b_proj"):
            kv_heads = 0
    named = {"heads": heads, "KV heads": kv_heads, "groups of heads": number_in(module, "mp_num")}
    cuts.counts |= {f"the {count} {name}": count for name, count in named.items() if count}
    for layer in members:
        for length in () if layer.rows else layer.sections or (layer.length,):
            cuts.counts[f"the {length} features of {layer.path.rpartition('.')[2]}"] = length
        cuts.counts |= layer.blocks()
