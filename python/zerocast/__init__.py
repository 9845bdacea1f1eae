"""ZeRO 0-3 for PyTorch. In a DeepSpeed script, `import zerocast as deepspeed`; see docs/pytorch.md."""

from . import checkpointing, comm, lr_schedules, ops, pipe, profiling, utils, zero
from ._library import RecoveryNeeded, ZerocastError, version
from .absent import refuser as _refuser
from .engine import Engine
from .errors import DeepSpeedConfigError
from .launch import spawn
from .offload import OffloadDeviceEnum, OffloadStateTypeEnum
from .optimizers import decay_groups
from .parallel.degrees import tp_model_init
from .parallel.loss_terms import global_tensor
from .parallel.tiles_model import tile
from .parallel.whole import GatherReplacedLayerParams
from .pipe import PipelineEngine, PipelineModule
from .standin import replace_deepspeed
from .startup import add_config_arguments, initialize
from .world import all_gather, barrier, get_rank, get_world_size, init_distributed, shutdown, sync_tensor

__version__ = version()
__getattr__ = _refuser(__name__)
DeepSpeedEngine = Engine

__all__ = [
    "DeepSpeedConfigError",
    "DeepSpeedEngine",
    "Engine",
    "GatherReplacedLayerParams",
    "OffloadDeviceEnum",
    "OffloadStateTypeEnum",
    "PipelineEngine",
    "PipelineModule",
    "RecoveryNeeded",
    "ZerocastError",
    "add_config_arguments",
    "all_gather",
    "barrier",
    "checkpointing",
    "comm",
    "decay_groups",
    "get_rank",
    "get_world_size",
    "global_tensor",
    "init_distributed",
    "initialize",
    "lr_schedules",
    "ops",
    "pipe",
    "profiling",
    "replace_deepspeed",
    "shutdown",
    "spawn",
    "sync_tensor",
    "tile",
    "tp_model_init",
    "utils",
    "zero",
]
