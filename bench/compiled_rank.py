"""One rank that steps `deep` in turn alone and under engines, eager and compiled by Inductor. It logs each round."""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

import torch
import zerocast
from gpt2 import SHAPES, Gpt2
from torch import Tensor
from torch_rank import Step, alone

SHAPE = SHAPES["deep"]


def without_engine(compiles: bool, flags: argparse.Namespace) -> Step:
    """It compiles the modules that an engine would."""
    model = Gpt2(SHAPE)
    for module in (model.wte, model.wpe, *model.h, model.ln_f, model.lm_head) if compiles else ():
        vars(module)["forward"] = torch.compile(module.forward, recompile_limit=64)  # type: ignore[call-overload]
    return alone(model, flags)


def with_engine(stage: int, compiles: bool, flags: argparse.Namespace) -> Step:
    model = Gpt2(SHAPE)
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    config = {"gradient_clipping": 1.0, "bf16": {"enabled": flags.bf16}, "zero_optimization": zero}
    engine, *_ = zerocast.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    if compiles:
        engine.compile()

    def step(text: Tensor) -> Tensor:
        loss: Tensor = engine(text)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    for name in ("--data", "--log-json"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--bf16", action="store_true")
    flags = parser.parse_args()
    variants: dict[str, Step] = {}
    for way, compiles in {"eager": False, "compiled": True}.items():
        variants[f"Alone, {way}"] = without_engine(compiles, flags)
        variants |= {f"Stage {stage}, {way}": with_engine(stage, compiles, flags) for stage in (2, 3)}
    windows = torch.tensor(list(flags.data.read_bytes())).unfold(0, SHAPE.sequence + 1, 1)

    def step_ms(step: Step) -> float:
        text = windows[torch.randint(len(windows), (SHAPE.micro_batch,))]
        zerocast.barrier()
        start = time.perf_counter()
        step(text).item()
        return 1000 * (time.perf_counter() - start)

    rounds = [{name: step_ms(step) for name, step in variants.items()} for _ in range(flags.steps)]
    if zerocast.get_rank() == 0:
        flags.log_json.write_text("".join(json.dumps(times) + "\n" for times in rounds))


if __name__ == "__main__":
    main()
