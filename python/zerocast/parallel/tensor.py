"""Tensor parallelism: decides from the rules how each layer is cut, checks all of it, and then cuts."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..mesh import Axis, Mesh
from ..splits import mark_partial, split_parameter
from . import tensor_layers as layers
from .experts import blocks_of
from .plans import is_wrapped, plain_path
from .tensor_blocks import HEADS, Block, count_own_heads, number_in
from .tensor_cuts import Cuts, Layer, is_within
from .tensor_dora import cut_magnitudes
from .tensor_experts import plan_adapters_of_experts, plan_experts
from .tensor_pairs import HEAD_WIDTHS, count_heads, norms_of_heads, pair_up
from .tensor_passes import Passes
from .tensor_quantized import is_4_bit
from .tensor_rules import (
    COLUMNS,
    PARTIAL,
    ROWS,
    SECTION,
    STANDALONE,
    WHOLE,
    Rule,
    Settings,
    base_of,
    is_transposed,
    rules_for,
)
from .vocabulary import Parts


def _copies(path: str, module: Any) -> dict[str, nn.Module]:
    """PEFT's `modules_to_save` calls one of several copies of a layer."""
    if "modules_to_save" not in module._modules:
        return {path: module}
    saved = {f"{path}.modules_to_save.{name}": its for name, its in module.modules_to_save.items()}
    return {f"{path}.original_module": module.original_module} | saved


def _outside_experts(model: nn.Module, mesh: Mesh, rules: dict[str, Rule]) -> tuple[dict[str, Rule], list[str]]:
    """Without the blocks that expert parallelism has taken, and their paths."""
    if mesh.expert.size == 1:
        return rules, []
    taken = list(blocks_of(model))
    inside = {path for path in rules if any(is_within(path, block) for block in taken)}
    for path in sorted(inside):
        if rules[path].source == "spec" and rules[path].style not in (WHOLE, PARTIAL):
            raise ValueError(
                f"{SECTION}: a spec splits {path}, but tensor parallelism inside an expert does not go with "
                "expert_parallel; remove the spec, or one of the two"
            )
    return {path: rule for path, rule in rules.items() if path not in inside}, taken


def _heads(settings: Settings, modules: dict[str, Any]) -> list[str]:
    """The paths of the layers that give logits."""
    named = [its.get_output_embeddings() for its in modules.values() if hasattr(type(its), "get_output_embeddings")]
    return [
        path
        for path, module in modules.items()
        if path.rpartition(".")[2] in settings.head_names or any(module is its for its in named)
    ]


def _follow_vocabulary_keys(
    cuts: Cuts, rules: dict[str, Rule], modules: dict[str, Any], heads: list[str], is_pipeline: bool
) -> None:
    settings = cuts.settings
    if is_pipeline and (settings.parallel_head or settings.parallel_embedding):
        raise ValueError(
            f"{SECTION}: vocab_parallel_lm_head and vocab_parallel_embedding cannot tell a pipeline's head and "
            "embedding from its other layers; name them in partition_config.layer_specs"
        )
    if settings.parallel_head:
        if not heads:
            raise ValueError(f"{SECTION}.vocab_parallel_lm_head is set, but no layer is named {settings.head_names}")
        rules |= dict.fromkeys(heads, Rule("colwise_gather_output", source="vocab_parallel_lm_head"))
    if settings.parallel_embedding is None:
        return
    try:
        embedding = cuts.model.get_input_embeddings()  # type: ignore[operator]
        paths = [path for path, module in modules.items() if module is embedding]
    except (AttributeError, NotImplementedError):
        paths = [path for path, module in modules.items() if isinstance(module, nn.Embedding)][:1]
    if settings.parallel_embedding and not paths:
        raise ValueError(f"{SECTION}.vocab_parallel_embedding is set, but the model has no embedding")
    for path in paths:
        if settings.parallel_embedding:
            rules[path] = Rule("embedding_rowwise", source="vocab_parallel_embedding")
        elif path in rules and rules[path].source == "plan":
            del rules[path]  # one that is tied still follows its head


def _check_degree(cuts: Cuts) -> None:
    degree, common = cuts.axis.size, math.gcd(*cuts.counts.values())
    if failing := [name for name, count in cuts.counts.items() if count % degree]:
        works = [size for size in range(1, common + 1) if common % size == 0]
        nearest = [size for size in works if size < degree][-1:] + [size for size in works if size > degree][:1]
        failing = [name for name in failing if "heads" in name] or failing
        raise ValueError(
            f"{SECTION}.autotp_size is {degree}, which does not divide {' or '.join(failing[:3])} of "
            f"{type(cuts.model).__name__}; the nearest that works is {' or '.join(map(str, nearest))}"
        )


def _settle_standalone(cuts: Cuts, rules: dict[str, Rule]) -> None:
    """Layers that share a weight are cut alike. Those that cannot be stay whole, which changes no result."""
    owners: dict[Tensor, dict[nn.Module, str]] = {}
    for path, module in cuts.model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, {})[module] = path
    planned, degree = {layer.base: layer for layer in cuts.layers}, cuts.axis.size
    cuts.layers = [layer for layer in cuts.layers if layer.rule.style not in STANDALONE]
    for layer in cuts.layers:
        for module, path in owners[layer.base.weight].items():
            if module not in planned or planned[module].rule != layer.rule:
                raise ValueError(f"{SECTION}: {layer.path} shares its weight with {path}, which is not split alike")
    settled: set[nn.Module] = set()
    for layer in planned.values():
        if layer.rule.style not in STANDALONE or layer.base in settled:
            continue
        tied, obstacle = [layer], layer.obstacle()
        for module, path in () if obstacle else owners[layer.base.weight].items():
            styles = ("embedding_rowwise", "embedding_colwise")
            styles = styles if isinstance(module, nn.Embedding) else ("colwise_gather_output", "rowwise_split_input")
            if module is not layer.base:
                outer = path.removesuffix(".base_layer")
                rule = rules.get(outer, Rule(styles[layer.dim]))
                tied.append(planned.get(module) or Layer(outer, cuts.model.get_submodule(outer), rule))
        bases = {its.base for its in tied}
        settled |= bases
        if not obstacle and any(
            its.rule.style not in STANDALONE
            or its.obstacle()
            or its.dim != layer.dim
            or any(owners[parameter].keys() - bases for parameter in its.base.parameters(recurse=False))
            for its in tied
        ):
            obstacle = "shares a parameter with a module that cannot be split alike"
        if not obstacle and layer.length % degree:
            parts, has_head = Parts(cuts.axis, layer.length), any(its.cuts_outputs for its in tied)
            if layer.dim == 0 and has_head and not is_4_bit(layer.base) and parts.width * (degree - 1) < layer.length:
                tied = [replace(its, rows=parts.mine) for its in tied]
            else:
                obstacle = f"has {layer.length} features, which {degree} ranks cannot share evenly"
        if not obstacle and (odd := [name for name, count in layer.blocks().items() if count % degree]):
            obstacle = f"has {odd[0]}, which {degree} ranks cannot share evenly"
        if not obstacle:
            cuts.layers += tied
        elif asked := [its for its in tied if its.rule.source != "plan"]:
            raise ValueError(f"{SECTION}: a {asked[0].rule.source} splits {asked[0].path}, but it {obstacle}")


def _plan_parameter(cuts: Cuts, path: str, rule: Rule) -> None:
    """One that is of no linear layer, such as attention's sinks or the stacked weights of experts."""
    parameter = cuts.model.get_parameter(path)
    if rule.style not in COLUMNS | ROWS:
        raise ValueError(f"{SECTION}: the style {rule.style} is for a module, and {path} is a parameter")
    if rule.style in COLUMNS or parameter.dim() > 1:
        dim = -1 if rule.style in ROWS or parameter.dim() == 1 else -2
        sections = (parameter.shape[dim] // 2,) * 2 if rule.style.startswith("packed") else ()
        length = sections[0] if sections else parameter.shape[dim]
        cuts.counts[f"the {length} features of {path.rpartition('.')[2]}"] = length
        cuts.cut(path, parameter, dim, sections)


def _plan_rest(cuts: Cuts, rules: dict[str, Rule], modules: dict[str, Any], blocks: list[str]) -> None:
    """What is neither a linear layer nor an embedding."""
    summed = [path for path, rule in rules.items() if rule.style in ("all_reduce", "moe_tp_experts")]
    for path, rule in rules.items():
        is_in_block = any(is_within(path, outer) for outer in (*blocks, *summed))
        if rule.style == PARTIAL:
            if is_in_block or rule.source == "spec":
                cuts.partial += modules[path].parameters() if path in modules else [cuts.model.get_parameter(path)]
        elif rule.style == "mla_kv_a_proj":
            if is_in_block:
                attention = modules[path.rpartition(".")[0]]
                width = number_in(attention, "qk_rope_head_dim") or attention.config.qk_rope_head_dim
                cuts.others.append((modules[path], layers.SharedRotaryKey(cuts.axis, width), {}))
        elif path not in modules and rule.style != WHOLE and is_in_block:
            _plan_parameter(cuts, path, rule)
    for path in blocks:
        if number_in(modules[path], *HEAD_WIDTHS):  # not every plan names them
            cuts.partial += norms_of_heads(modules[path])
    for path in summed:
        if rules[path].style == "all_reduce":
            cuts.others.append((modules[path], layers.Summed(cuts.axis), {}))
        else:
            cuts.others.append((base_of(modules[path]), layers.Experts(cuts.axis), {}))
            plan_adapters_of_experts(cuts, path, modules[path])
    for path, module in modules.items():
        # An activation with parameters, such as PReLU, works on this rank's features.
        is_activation = isinstance(module, nn.PReLU) or type(module).__module__ == "transformers.activations"
        if is_activation and path not in rules and path.rpartition(".")[0] in blocks:
            cuts.partial += module.parameters()


def _cut_linear(cuts: Cuts, layer: Layer, edges: layers.Edges, passes: Passes | None) -> None:
    """Of LoRA's two matrices, the one on the side of the cut is cut too. The other gets a part of its gradient."""
    wrapper: Any = layer.module
    has_adapters = wrapper is not layer.base
    if is_4_bit(layer.base):
        cuts.cut_in_4_bits(layer)
    first, second = ([*wrapper.lora_A.values()], [*wrapper.lora_B.values()]) if has_adapters else ([], [])
    cut, whole = (second, first) if layer.cuts_outputs else (first, second)
    once: dict[str, layers.View] = {"bias": functools.partial(layers.on_first_rank, cuts.axis)}
    for matrix in (layer.base, *cut):
        views = once if matrix.bias is not None and not layer.cuts_outputs else {}
        if layer.rows:
            views = dict.fromkeys(matrix._parameters, functools.partial(layers.own_rows, layer.rows))
            cuts.partial += matrix.parameters()
        else:
            if not is_4_bit(matrix):
                dim = layer.dim if matrix is layer.base else int(not layer.cuts_outputs)
                cuts.cut(f"{layer.path}.weight", matrix.weight, dim, layer.sections)
            if matrix.bias is not None and layer.cuts_outputs:
                cuts.cut(f"{layer.path}.bias", matrix.bias, 0, layer.sections)
        layers.convert(matrix, edges, matrix is layer.base, views, passes if matrix is layer.base else None)
    for matrix in whole:
        cuts.partial.append(matrix.weight)
        layers.convert(matrix, edges, False, once if matrix.bias is not None else {})
    if has_adapters:
        cut_magnitudes(cuts, layer, edges)
        layers.convert(wrapper, edges, True)
    if is_transposed(layer.base) and layer.cuts_outputs:
        layer.base.nf //= cuts.axis.size


def _carry_out(cuts: Cuts, members_of: dict[str, list[Layer]], heads: list[str], passes: Passes) -> None:
    axis = cuts.axis
    blocks: dict[nn.Module, Block] = {}
    for path, members in members_of.items():
        module: Any = cuts.model.get_submodule(path)
        block = Block(axis, module, path, sum(not layer.cuts_outputs for layer in members))
        blocks |= {layer.module: block for layer in members}
        if any(layer.rows for layer in members):
            rows = next(layer for layer in members if not layer.cuts_outputs)
            module.num_key_value_groups = rows.length // number_in(module, *HEAD_WIDTHS) // axis.size
        if number_in(module, *HEADS, *HEAD_WIDTHS) and any(layer.rule.source != "plan" for layer in members):
            count_own_heads(module, axis.size, any(layer.sections for layer in members))
    for layer in cuts.layers:
        style = layer.rule.style
        if style.startswith("embedding"):
            views: dict[str, layers.View] = {}
            if layer.rows:
                views["weight"] = functools.partial(layers.own_rows, layer.rows)
            else:
                cuts.cut(f"{layer.path}.weight", layer.base.weight, layer.dim)
            layers.convert_embedding(layer.base, Parts(axis, layer.length, layer.dim), views, passes)
        elif style == "colwise_gather_output":
            defers = plain_path(layer.path) in map(plain_path, heads) and cuts.settings.parallel_head is not False
            _cut_linear(cuts, layer, layers.GatheredColumns(Parts(axis, layer.length), defers), passes)
        elif style == "rowwise_split_input":
            _cut_linear(cuts, layer, layers.ScatteredRows(axis), passes)
        else:
            _cut_linear(
                cuts, layer, (layers.Columns if layer.cuts_outputs else layers.Rows)(blocks[layer.module]), None
            )
    for module, edges, views in cuts.others:
        for its in dict.fromkeys([module, base_of(module)]):
            layers.convert(its, edges, True, views)
    # In the model's order, which all ranks share, since each cut is a collective.
    for parameter in list(cuts.model.parameters()):
        if parameter in cuts.parameters:
            name, split = cuts.parameters[parameter]
            split_parameter(parameter, split, name)
    for whole in cuts.partial:
        mark_partial(whole)


def split_model(model: nn.Module, mesh: Mesh, section: dict[str, Any], is_pipeline: bool = False) -> None:
    """Collective. A model that is split already stays as it is."""
    axis = mesh.tensor
    settings = Settings(section, axis.size)
    modules = {path: module for path, module in model.named_modules(remove_duplicate=False) if not is_wrapped(path)}
    cuts, heads = Cuts(model, axis, settings), _heads(settings, modules)
    rules, taken = _outside_experts(model, mesh, rules_for(model, settings))
    _follow_vocabulary_keys(cuts, rules, modules, heads, is_pipeline)
    has_rules = torch.tensor([float(any(rule.style not in (WHOLE, PARTIAL) for rule in rules.values()))])
    if is_pipeline:  # a stage may have nothing to split
        has_rules = mesh.pipeline.all_reduce_(has_rules.to(axis.world.device))
        _leave_tied_layers(model, rules)
    if not has_rules:
        raise ValueError(
            f"{SECTION}.autotp_size is {axis.size}, but {type(model).__name__} has no plan that says how to split it, "
            f"and no spec or preset matches a layer; name its layers in {SECTION}.partition_config.layer_specs, "
            "choose a preset_model, or set autotp_size to 1"
        )
    if done := [module for module in model.modules() if layers.is_split(module)]:
        _check_split_before(model, done[0], axis)
        return
    found = (
        Layer(inner, its, rule)
        for path, rule in rules.items()
        if path in modules and rule.style in COLUMNS | ROWS | STANDALONE
        for inner, its in _copies(path, modules[path]).items()
    )
    cuts.layers = list({layer.module: layer for layer in found}.values())
    blocks = pair_up(cuts, rules)
    for path, members in blocks.items():
        count_heads(cuts, path, members)
    _settle_standalone(cuts, rules)
    _plan_rest(cuts, rules, modules, list(blocks))
    for path, module in modules.items() if settings.uses_defaults else ():
        is_free = not any(is_within(its, path) for its in rules) if "has_gate" in vars(base_of(module)) else False
        if is_free and not any(is_within(path, block) for block in taken):
            plan_experts(cuts, path, module)
    _check_degree(cuts)
    _carry_out(cuts, blocks, heads, Passes(axis, [*model.children()] if is_pipeline else [model]))


def _leave_tied_layers(pipeline: Any, rules: dict[str, Rule]) -> None:
    """Another stage may use a tied layer's weight through a function of its own, which expects all of it."""
    for path, rule in rules.items():
        if rule.style in STANDALONE and hasattr(pipeline.specs[int(path.partition(".")[0])], "tied_weight_attr"):
            raise ValueError(f"{SECTION}: {path} is of a TiedLayerSpec, whose weight must stay whole; narrow the specs")


def _check_split_before(model: nn.Module, layer: Any, axis: Axis) -> None:
    if layer._edges.axis.ranks != axis.ranks:
        raise ValueError(
            f"{SECTION}.autotp_size is {axis.size}, but the model is split over {layer._edges.axis.size} ranks "
            "already; build it anew, and load a checkpoint"
        )
    for path, module in model.named_modules():
        if not layers.is_split(module) and isinstance(
            getattr(base_of(module), "_edges", None), layers.Columns | layers.Rows
        ):
            raise ValueError(f"{SECTION}: {path} got its adapters after it was split; add them before initialize")
