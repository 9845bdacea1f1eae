"""What a checkpoint of DeepSpeed's holds, by parameter instead of by rank."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import pickles
from .pickles import Refused, dense

OPTIMIZER_FILE = re.compile(r"(bf16_|fp16_)?zero_pp_rank_\d+_mp_rank_00_optim_states\.pt")
OTHER_PARALLELISM = re.compile(r"mp_rank_(?!00_)\d+_|^layer_\d+|expert_\d+|expp_rank_")
STAGES = {"optimizer_states": 1, "gradients": 2, "weights": 3}
DEEPSPEEDS_OWN = {
    "module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments",
    "shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names", "skipped_steps",
    "global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version",
    "checkpoint_parallel_dimensions", "universal_checkpoint_info",
}  # fmt: skip
# By the sorted names of what an optimizer keeps for each weight.
FAMILIES = {
    (): "SGD",
    ("momentum_buffer",): "SGD",
    ("exp_avg", "exp_avg_sq"): "Adam",
    ("exp_avg",): "Lion",
    ("sum",): "Adagrad",
    ("exp_avg_sq",): "Adagrad",
}

Pieces = list[Tensor]  # a flat tensor, in views of the files


@dataclass
class Parameter:
    shape: torch.Size
    weights: Pieces
    frozen: bool = True
    states: list[Pieces] = field(default_factory=list)
    counters: dict[str, Any] = field(default_factory=dict)


def find_checkpoint(folder: Path, tag: str | None) -> Path:
    if tag is None and (folder / "latest").is_file():
        tag = (folder / "latest").read_text(errors="replace").strip()
    if tag is not None and (not tag or "/" in tag or tag.startswith(".")):
        raise Refused(f"{tag[:200]!r} is no tag")
    if not (found := folder / (tag or "")).is_dir():
        raise Refused(f"there is no folder {found}")
    return found


def _cut(flats: list[Tensor], first: int, count: int) -> Pieces:
    """From the flats laid end to end."""
    pieces = []
    for flat in flats:
        if count and first < flat.numel():
            pieces.append(dense(flat).view(-1)[first : first + count])
            count -= len(pieces[-1])
        first = max(0, first - flat.numel())
    if count:
        raise Refused("a rank's shard is too short; state that was offloaded to NVMe cannot be imported")
    return pieces


def _deal(flats: list[Tensor], first: int, count: int) -> Pieces:
    """Stage 3 gives each rank an equal part of each parameter, padded at the end."""
    part = -(-count // len(flats))
    return [
        piece
        for rank, flat in enumerate(flats)
        for piece in _cut([flat], first, max(0, min(part, count - rank * part)))
    ]


@contextlib.contextmanager
def refusing_nonsense(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise Refused(f"{folder} is not a ZeRO checkpoint as DeepSpeed writes them: {error!r}") from error


class Source:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.parameters: dict[str, Parameter] = {}
        with refusing_nonsense(folder):
            self._open_files()
            self._read_optimizer()
            self._read_trained()
            self._read_the_rest()

    def _open_files(self) -> None:
        names = sorted(path.name for path in self.folder.iterdir())
        if other := next(filter(OTHER_PARALLELISM.search, names), None):
            raise Refused(f"{self.folder / other} is of a tensor, pipeline or expert split, which cannot be imported")
        if not (match := next(filter(None, map(OPTIMIZER_FILE.fullmatch, names)), None)):
            raise Refused(f"{self.folder} has no zero_pp_rank_0_mp_rank_00_optim_states.pt, so it is not of ZeRO 1-3")

        def of_rank(rank: int, kind: str, prefix: str = "") -> dict[str, Any]:
            return pickles.load(self.folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt")

        self.shards = [of_rank(0, "optim", match[1] or "")["optimizer_state_dict"]]
        stage, counts = self.shards[0]["zero_stage"], self.shards[0]["partition_count"]
        self.stage, ranks = STAGES.get(stage, stage), max(counts) if isinstance(counts, list) else counts
        self.shards += [of_rank(rank, "optim", match[1] or "")["optimizer_state_dict"] for rank in range(1, ranks)]
        if self.stage == 3:
            self.models = [of_rank(rank, "model") for rank in range(ranks)]
        else:
            self.models = [pickles.load(self.folder / "mp_rank_00_model_states.pt")]
        self.facts = self.models[0]
        self.client_state = {key: value for key, value in self.facts.items() if key not in DEEPSPEEDS_OWN}

    def _read_optimizer(self) -> None:
        inner = [shard["optimizer_state_dict" if self.stage == 3 else "base_optimizer_state"] for shard in self.shards]
        is_elastic = isinstance(inner[0], list)
        self.groups: list[dict[str, Any]] = [] if is_elastic else inner[0]["param_groups"]
        self.states = [dict(enumerate(one)) if is_elastic else one["state"] for one in inner]
        first = self.states[0].get(0, {})
        self.state_names = sorted(name for name, value in first.items() if torch.is_tensor(value) and value.dim())
        self.updates = self.facts["global_steps"] - self.facts["skipped_steps"]
        self.family = FAMILIES.get(tuple(self.state_names), "custom") if first or self.updates else "none"
        if self.family == "Adam" and "max_coeff" in (self.groups or [{}])[0]:
            self.family = "Lamb"

    def _read_trained(self) -> None:
        key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
        take, paddings = _deal if self.stage == 3 else _cut, self.shards[0].get("param_alignment_paddings")
        for number, shapes in enumerate(self.facts["param_shapes"]):
            flats = [[shard[key][number] for shard in self.shards]]
            flats += [[states[number][name] for states in self.states] for name in self.state_names]
            counters = {"step": self.updates} | self.states[0].get(number, {}) | dict.fromkeys(self.state_names)
            first = 0
            for index, (name, shape) in enumerate(shapes.items()):
                count = torch.Size(shape).numel()
                weights, *states = (take(flat, first, count) for flat in flats)
                self.parameters[name] = Parameter(torch.Size(shape), weights, False, states, counters)
                first += -(-count // len(self.shards)) if self.stage == 3 else count
                first += paddings[number][index] if paddings else 0

    def _read_the_rest(self) -> None:
        for name, shape in (self.facts.get("frozen_param_shapes") or {}).items() if self.stage == 3 else ():
            fragments = [model["frozen_param_fragments"][name] for model in self.models]
            self.parameters[name] = Parameter(shape, _cut(fragments, 0, shape.numel()))
        shared = dict(self.facts.get("shared_params") or {})
        self.buffers: dict[str, Tensor] = {}
        self.extras: dict[str, Any] = {}
        for name, value in (self.facts["module"] or {}).items():
            if name.endswith("_extra_state"):
                self.extras[name] = value
            elif name in self.facts["buffer_names"] or not value.is_floating_point():
                self.buffers[name] = dense(value)
            elif self.stage < 3 and name not in self.parameters and name not in shared:
                self.parameters[name] = Parameter(value.shape, _cut([value], 0, value.numel()))
        self.aliases = {alias: name for alias, name in shared.items() if name in self.parameters}

    def scaler(self) -> dict[str, Any] | None:
        if not self.shards[0].get("dynamic_loss_scale"):
            return None
        scaler = self.shards[0]["loss_scaler"]
        return {
            "scale": float(scaler.cur_scale),
            "credit": int(scaler.cur_hysteresis),
            "clean_steps": int(scaler.cur_iter - scaler.last_overflow_iter - 1),
            "hopeless_skips": 0,
        }
