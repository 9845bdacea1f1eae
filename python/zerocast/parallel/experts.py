"""Expert parallelism: finds a model's experts, and leaves each rank of an expert group its share of them.

Only the module that holds a layer's stacked experts changes. Routers, shared experts and router losses are kept.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..mesh import Mesh
from ..splits import Split, global_shape, mark_partial, split_parameter
from . import experts_lora
from .experts_dispatch import Dispatch, dispatch_of
from .experts_generation import generate_together
from .experts_options import Options, check_routing, read_options
from .plans import plain_path, styles_of

DISPATCHED, STACKED, REPLICATED = "ep_dispatch_experts", "grouped_gemm", "replicated_with_grad_allreduce"
FORM = "a module whose weights are stacked by expert, and whose forward takes tokens, their experts, and weights"
_model_numbers = itertools.count()


@dataclass
class Block:
    """A layer's experts."""

    path: str
    outer: nn.Module  # with PEFT's wrappers, if there are any
    modules: list[nn.Module]  # within those; `modules_to_save` adds copies
    stacked: dict[str, nn.Parameter]  # by their paths

    @property
    def count(self) -> int:
        return global_shape(next(iter(self.stacked.values())))[0]


def _unwrapped(outer: nn.Module, path: str) -> dict[str, nn.Module]:
    same = {name: its for name, its in outer.named_modules(prefix=path) if plain_path(name) == plain_path(path)}
    return {name: its for name, its in same.items() if not any(other.startswith(f"{name}.") for other in same)}


def _planned_blocks(model: nn.Module, styles: dict[str, str]) -> Iterator[Block]:
    for path in (path for path, style in styles.items() if style == DISPATCHED):
        outer = model.get_submodule(path)
        stacked = {name: its for name, its in outer.named_parameters(path) if styles.get(name) == STACKED}
        if not stacked:
            raise ValueError(f"the model's ep_plan calls no parameter of {path} {STACKED!r}; it must be {FORM}")
        yield Block(path, outer, list(_unwrapped(outer, path).values()), stacked)


def _takes_routing(module: nn.Module) -> bool:
    try:
        inspect.signature(module.forward).bind("tokens", "experts", "weights")
    except TypeError:
        return False
    return True


def _matching_blocks(model: nn.Module, options: Options) -> Iterator[Block]:
    """By `moe_layer_pattern`, which may leave out the start of a path, where wrappers of the model add their names."""
    for layer_path, layer in model.named_modules():
        parts, outer = plain_path(layer_path).split("."), layer._modules.get(options.experts_name)
        ends = (".".join(parts[first:]) for first in range(len(parts)))
        if outer is None or not options.layers or not any(map(options.layers.fullmatch, ends)):
            continue
        path = f"{layer_path}.{options.experts_name}".lstrip(".")
        modules = _unwrapped(outer, path)
        stacked = {
            name: parameter
            for inner, module in modules.items()
            for name, parameter in module.named_parameters(inner, recurse=False)
            if parameter.dim() > 1
        }
        if not stacked or not all(map(_takes_routing, modules.values())):
            raise ValueError(f"expert_parallel cannot split {path}, a {type(outer).__name__}; it must be {FORM}")
        yield Block(path, outer, list(modules.values()), stacked)


def _explain_absence(model: nn.Module, options: Options, degree: int) -> str:
    name = type(next((its for its in model.modules() if hasattr(type(its), "ep_plan")), model)).__name__
    start = f"expert_parallel.autoep_size is {degree}, but"
    if options.layers:
        return (
            f"{start} no module of {name} matches moe_layer_pattern {options.layers.pattern!r} and has a child "
            f"called {options.experts_name!r}"
        )
    if likely := next((path for path, _ in model.named_modules() if path.endswith("experts")), None):
        return (
            f"{start} {name} has no base_model_ep_plan that names its experts. If {likely} is {FORM}, set "
            "moe_layer_pattern to a regular expression for the modules around such; otherwise only 1 works"
        )
    return f"{start} {name} has no experts, so only 1 works"


def _check_degree(blocks: list[Block], mesh: Mesh) -> None:
    degree, ranks = mesh.expert.size, mesh.data.size * mesh.sequence.size * mesh.tensor.size
    if odd := next((block for block in blocks if block.count % degree), None):
        most = math.gcd(ranks, *(block.count for block in blocks))
        works = [size for size in range(1, most + 1) if most % size == 0]
        nearest = [its for its in works if its < degree][-1:] + [its for its in works if its > degree][:1]
        raise ValueError(
            f"expert_parallel.autoep_size is {degree}, which does not divide the {odd.count} experts of {odd.path}; "
            f"on {ranks} ranks, use {' or '.join(map(str, nearest))}"
        )


def _shared_by_experts(block: Block, styles: dict[str, str]) -> list[Tensor]:
    """The block's parameters that every rank keeps whole, such as a norm of all experts' outputs."""
    if len({global_shape(parameter)[0] for parameter in block.stacked.values()}) > 1:
        shapes = ", ".join(f"{name} {list(global_shape(its))}" for name, its in block.stacked.items())
        raise ValueError(f"the weights of {block.path} must have a row for each expert, but they are {shapes}")
    split = set(block.stacked.values())
    for wrapper in experts_lora.adapters_in(block.outer, split):
        split.update(experts_lora.weights_of(wrapper))
    replicated = tuple(f"{plain_path(path)}." for path, style in styles.items() if style == REPLICATED)
    named = (*block.outer.named_parameters(block.path), *block.outer.named_buffers(block.path))
    others = {name: tensor for name, tensor in named if tensor not in split}
    for name, tensor in others.items():
        if tensor.shape[:1] == (block.count,) and not f"{plain_path(name)}.".startswith(replicated):
            raise ValueError(
                f"{name} seems to have a row for each of the {block.count} experts, but is not split with them. In "
                f"the model's ep_plan, call it {STACKED!r} if it is such a parameter, or else {REPLICATED!r}"
            )
    return [tensor for tensor in others.values() if isinstance(tensor, nn.Parameter)]


def _split_block(block: Block, mesh: Mesh, options: Options, model_number: int) -> None:
    count, adapters = block.count, experts_lora.adapters_in(block.outer, set(block.stacked.values()))
    for name, parameter in block.stacked.items():
        split_parameter(parameter, Split(mesh.expert, 0), name)
    for wrapper in adapters:
        experts_lora.split_adapters(wrapper, count, mesh.expert, block.path)
    for module in block.modules:
        dispatch = dispatch_of(module) or Dispatch(module, block.path, count, model_number)
        dispatch.serve(mesh, options, has_adapters=bool(adapters))
        if "num_experts" in vars(module):  # its own forward reads this
            vars(module)["num_experts"] = count // mesh.expert.size


def split_model(model: nn.Module, mesh: Mesh, section: dict[str, Any]) -> None:
    """Collective. `section` is the config's `expert_parallel`. A model that is refused stays as it was."""
    model_number, options, styles = next(_model_numbers), read_options(section), styles_of(model, "ep")
    blocks = list(_matching_blocks(model, options) if options.layers else _planned_blocks(model, styles))
    # One stage of a pipeline may have only dense layers.
    if not mesh.expert.world.largest([bool(blocks)])[0]:
        raise ValueError(_explain_absence(model, options, mesh.expert.size))
    _check_degree(blocks, mesh)
    check_routing(section, (getattr(module, "config", None) for block in blocks for module in block.modules))
    shared = [parameter for block in blocks for parameter in _shared_by_experts(block, styles)]
    for block in blocks:
        _split_block(block, mesh, options, model_number)
    for parameter in shared:
        mark_partial(parameter)  # the ranks of a tensor group see different rows here
    generate_together(model)


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """By path, the modules whose experts are split, each with PEFT's wrappers."""
    paths = {plain_path(path) for path, module in model.named_modules() if dispatch_of(module)}
    blocks: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if plain_path(path) in paths:
            paths.remove(plain_path(path))
            blocks[path] = module
    return blocks
