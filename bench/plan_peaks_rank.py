"""One rank of `./dev bench plan`. For each job in a folder, it prints the bytes at the peak of a training step."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import zerocast
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig


def allocated_at_peak(work: Callable[[], None]) -> int:
    """The profiler sees each allocation and release of PyTorch's, so the figure is the same in every run."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda its: its.start_ns())))


def build(folder: Path, job: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, use_cache=False))
    if job["qlora"]:
        model.save_pretrained(saved := folder / "weights")  # which only rank 0 writes
        zerocast.barrier()
        model = AutoModelForCausalLM.from_pretrained(saved, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    if job["recompute"]:
        model.gradient_checkpointing_enable()
    if job["tile"]:
        zerocast.tile(model, job["tile"])
    if rank := job["lora"] or job["qlora"]:
        is_transposed = model.config.model_type == "gpt2"
        options = peft.LoraConfig(r=rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
        model = peft.get_peft_model(model, options)
    return model.train()


def measure(folder: Path) -> dict[str, int]:
    job, config = (json.loads((folder / name).read_text()) for name in ("job.json", "ds_config.json"))
    engines = [engine := zerocast.initialize(model=build(folder, job), config=config)[0]]
    if job["reference"]:
        frozen = config | {"optimizer": {"type": "none"}}
        engines.append(zerocast.initialize(model=build(folder, job).eval(), config=frozen)[0])
    shape = (engine.train_micro_batch_size_per_gpu(), job["seq-len"])
    tokens = torch.randint(engine.module.config.vocab_size, shape)

    def train() -> None:
        for _ in range(2):  # the second step has whatever the first leaves behind
            for reference in engines[1:]:
                with torch.no_grad():
                    reference(input_ids=tokens, labels=tokens)
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()

    activations = max(zerocast.all_gather(allocated_at_peak(train)))
    held = sum(its.memory()[kind] for its in engines for kind in ("parameters", "gradients", "optimizer", "buffers"))
    for its in engines:
        its.destroy()
    return {"engine": held, "activations": activations}


def main() -> None:
    zerocast.init_distributed()
    for folder in sys.argv[1:]:
        found = measure(Path(folder))
        if zerocast.get_rank() == 0:
            (Path(folder) / "measured.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
