"""The names that training frameworks use beyond DeepSpeed's documented ones."""

from __future__ import annotations

import functools
from typing import Any

from torch.optim import Optimizer

from . import names, state_files
from .trl_hooks import expose_hooks


@functools.wraps(names.initialize)
def initialize(*args: Any, **kwargs: Any) -> Any:
    engine, *others = names.initialize(*args, **kwargs)
    expose_hooks(engine)
    return engine, *others


_version = names.MODULES["deepspeed"]["__version__"]
_FURTHER: dict[str, dict[str, Any]] = {
    "deepspeed": {"initialize": initialize, "version": _version},
    "deepspeed.git_version_info": {"version": _version},
    # Lightning Fabric asks whether something is what `initialize` returned, which here is a plain optimizer.
    "deepspeed.runtime.base_optimizer": {"DeepSpeedOptimizer": Optimizer},
    "deepspeed.utils.zero_to_fp32": {
        "get_model_state_file": state_files.get_model_state_file,
        "get_optim_files": state_files.get_optim_files,
    },
}
MODULES = {name: names.MODULES.get(name, {}) | _FURTHER.get(name, {}) for name in names.MODULES | _FURTHER}
