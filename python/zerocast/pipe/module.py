"""A model as a list of layers, of which a rank builds only its own stage's."""

from __future__ import annotations

import copy
import functools
import re
import warnings
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .. import world
from .._library import Handle, call
from ..config import resolve
from ..costs import Cost, measure_layers


class LayerSpec:
    """A recipe for a layer."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """Layers with one `key` share the parameters that `tied_weight_attr` names, and start from the first one's."""

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)


def kind_of(layer: Any) -> str:
    return getattr(layer.typename if isinstance(layer, LayerSpec) else layer, "__name__", type(layer).__name__)


def _forward_of(layer: Any, built: Any) -> Callable[[Any], Any]:
    return functools.partial(layer.forward_fn, built) if getattr(layer, "forward_fn", None) else built


def _count_parameters(layer: Any, with_frozen: bool) -> int:
    if isinstance(layer, LayerSpec):
        try:
            with torch.device("meta"):
                layer = layer.build()
        except (RuntimeError, NotImplementedError):  # it reads values as it is built
            with torch.random.fork_rng([]):
                layer = layer.build()
    parameters = layer.parameters() if isinstance(layer, nn.Module) else ()
    return sum(parameter.numel() for parameter in parameters if with_frozen or parameter.requires_grad)


class PipelineModule(nn.Module):
    """Collective. A model as a list of `layers`, which a pipeline spreads over its stages.

    See docs/pipelines.md#in-pytorch.

    - `num_stages` is the number of stages. Without it the config decides the split, and `initialize` builds the layers.
    - `loss_fn` gets the last layer's output and the labels.
    - `partition_method` is one of the values of `pipeline.partition`, or a list with the number of layers in each part.
    - `chunks` is the number of parts that each stage has under the interleaved schedule.
    - `example` is a micro-batch of the first layer's input, on which the layers are measured.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: Any = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], object] | None = None,
        base_seed: int = 1234,
        partition_method: str | Sequence[int] | None = None,
        activation_checkpoint_interval: int = 0,
        *,
        dynamic_shape: bool = True,
        chunks: int = 1,
        example: Any = None,
    ) -> None:
        super().__init__()
        if topology is not None:
            raise ValueError(
                "pass num_stages in place of topology, and give initialize the mpu or the config's degrees"
            )
        world.init_distributed()
        self.specs, self.loss_fn, self.partition_method = list(layers), loss_fn, partition_method
        self.seed_layers, self.seed_fn, self.base_seed = seed_layers, seed_fn or torch.manual_seed, base_seed
        self.activation_checkpoint_interval, self.chunks = activation_checkpoint_interval, chunks
        self.forwards: dict[int, Callable[[Any], Any]] = {}  # of this stage's layers
        self.num_stages = self.stage_id = 0
        self.costs = (
            [Cost() for _ in self.specs] if example is None else measure_layers(map(self._try_out, self.specs), example)
        )
        if num_stages is not None:
            self._build(num_stages, partition_method or "parameters")

    @staticmethod
    def _try_out(layer: Any) -> tuple[Any, Callable[[Any], Any]]:
        built = layer.build() if isinstance(layer, LayerSpec) else copy.deepcopy(layer)
        return built, _forward_of(layer, built)

    def _weigh(self, method: str) -> list[float]:
        seconds = [cost.seconds for cost in self.costs]
        if method.lower().startswith("type:"):
            matches = [float(bool(re.search(method[5:], kind_of(layer), re.IGNORECASE))) for layer in self.specs]
            if not any(matches):
                raise ValueError(f"the partition {method!r} matches the type of no layer")
            return matches
        match method.lower():
            case "uniform":
                return [1] * len(self.specs)
            case "time" | "profile" | "best" if any(seconds):
                return seconds
            case "time" | "profile":
                raise ValueError("a partition by time needs an example: PipelineModule(..., example=inputs)")
            case "parameters" | "best":
                return [_count_parameters(layer, method.lower() == "best") for layer in self.specs]
        raise ValueError(
            f"the partition is {method!r}; it must be uniform, parameters, type:REGEX, time, best or a list"
        )

    def _build(self, stages: int, method: str | Sequence[int]) -> None:
        ranks, count, parts = world.get_world_size(), len(self.specs), stages * self.chunks
        if stages < 1 or ranks % stages or self.chunks < 1:
            raise ValueError(f"{stages} stages of {self.chunks} chunks must be positive, and divide the {ranks} ranks")
        if isinstance(method, str):
            costs, lengths = array("d", self._weigh(method)), array("i", [0] * parts)
            call.balance(costs.tobytes(), count, parts, lengths.buffer_info()[0])
            method = list(lengths)
        if len(method) != parts or sum(method) != count or min(method) < 1:
            raise ValueError(f"the partition {list(method)} does not cut {count} layers into {parts} parts")
        self.num_stages, self.stage_id, self.lengths = stages, world.get_rank() * stages // ranks, list(method)
        self.stage_of = [part % stages for part, length in enumerate(method) for _ in range(length)]
        for number, layer in enumerate(self.specs):
            if self.stage_of[number] == self.stage_id:
                if self.seed_layers:
                    self.seed_fn(self.base_seed + number)
                built = layer.build() if isinstance(layer, LayerSpec) else layer
                if isinstance(built, nn.Module):
                    self.add_module(str(number), built)
                self.forwards[number] = _forward_of(layer, built)

    def agree_with(self, config: Handle) -> None:
        """Builds the layers if that is still to do, and writes the split into the config."""

        def put(key: str, value: object, how: Any = call.config_set) -> None:
            how(config, f"pipeline.{key}".encode(), str(value).encode())

        if self.num_stages:
            put("stages", self.num_stages, call.config_suggest)
        if self.chunks > 1:
            put("schedule", "interleaved", call.config_suggest)
            put("chunks", self.chunks)
        section = resolve(config, world.current().first_size)["pipeline"]
        chunks = section["chunks"] if section["schedule"] == "interleaved" and section["stages"] > 1 else 1
        if not self.num_stages:
            self.chunks = chunks
            listed = section["partition"].lower() in ("best", "manual") and section.get("balance")
            self._build(section["stages"], self.partition_method or [*map(int, listed or ())] or section["partition"])
        elif (self.num_stages, self.chunks) != (section["stages"], chunks):
            raise ValueError(
                f"the PipelineModule has num_stages={self.num_stages} and chunks={self.chunks}, but the config needs "
                f"{section['stages']} and {chunks}; change them, or leave them out"
            )
        elif section["partition"] != "best" or section.get("balance"):
            warnings.warn("the config's partition is ignored, since the PipelineModule has num_stages", stacklevel=3)
        put("partition", "manual")
        put("balance", self.lengths)
        if self.activation_checkpoint_interval:
            put("activation_checkpoint_interval", self.activation_checkpoint_interval)

    def forward(self, *_: Any) -> Any:
        raise RuntimeError("a pipeline runs in train_batch and eval_batch")
