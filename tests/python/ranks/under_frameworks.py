"""Runs cases such as `trl:dpo:3` on whatever `import deepspeed` gives, and writes each one's figures to a JSON file.

Usage: under_frameworks.py INPUTS OUT CASE...
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path

import deepspeed
import torch

IS_REAL = not hasattr(deepspeed, "__zerocast__")


def forget_accelerates_state():
    """It allows one config in a process."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    AcceleratorState._reset_state(True)
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]
    if IS_REAL:  # without CUDA it would take each rank for a job of its own
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)


def main(inputs, out, *cases):
    for case in cases:
        framework, method, stage = case.split(":")
        (folder := Path(out) / case.replace(":", "-")).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        gc.collect()
        forget_accelerates_state()
        torch.manual_seed(0)
        figures = getattr(importlib.import_module(f"with_{framework}"), method)(Path(inputs), int(stage))
        if os.environ["RANK"] == "0":
            (folder / "figures.json").write_text(json.dumps({"is_real": IS_REAL, "figures": figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
