"""One rank of `./dev bench plan`. For each job in a folder, it prints the bytes at the peak of a training step."""

from __future__ import annotations

import gc
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels there

import peft
import torch
import zerocast
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from zerocast.pipe import PipelineModule

STEPS = 2  # the second has whatever the first leaves behind
KINDS = ("parameters", "gradients", "optimizer", "buffers")


class Layer(nn.Module):
    """One of Llama's, for a pipeline."""

    def __init__(self, layer: nn.Module, rotary: nn.Module) -> None:
        super().__init__()
        self.layer, self.rotary = layer, rotary

    def forward(self, hidden: Tensor) -> Any:
        return self.layer(hidden, position_embeddings=self.rotary(hidden, torch.arange(hidden.shape[1])[None]))


def as_pipeline(model: Any) -> PipelineModule:
    def loss(logits: Tensor, labels: Tensor) -> Any:
        return model.loss_function(logits, labels, model.config.vocab_size)

    body = model.model
    layers = [Layer(layer, body.rotary_emb) for layer in body.layers]
    return PipelineModule([body.embed_tokens, *layers, nn.Sequential(body.norm, model.lm_head)], loss_fn=loss)


def build(folder: Path, job: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, use_cache=False))
    if job["qlora"]:
        model.save_pretrained(saved := folder / "weights")  # which only rank 0 writes
        zerocast.barrier()
        model = AutoModelForCausalLM.from_pretrained(saved, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    if job["recompute"]:
        model.activation_checkpointing_enable()
    if job["tile"]:
        zerocast.tile(model, job["tile"])
    if rank := job["lora"] or job["qlora"]:
        is_transposed = model.config.model_type == "gpt2"
        options = peft.LoraConfig(r=rank, target_modules="all-linear", fan_in_fan_out=is_transposed)
        model = peft.get_peft_model(model, options)
    return model.train()


def train(folder: Path) -> dict[str, int]:
    """Returns the engines' own bytes, which are not PyTorch's."""
    job, config = (json.loads((folder / name).read_text()) for name in ("job.json", "ds_config.json"))
    model, is_pipeline = build(folder, job), "stages" in config.get("pipeline", {})
    tokens = torch.randint(model.config.vocab_size, (config["train_micro_batch_size_per_gpu"], job["seq-len"]))
    engine: Any = zerocast.initialize(model=as_pipeline(model) if is_pipeline else model, config=config)[0]
    frozen = config | {"optimizer": {"type": "none"}}
    references = [zerocast.initialize(model=build(folder, job).eval(), config=frozen)[0]] if job["reference"] else []
    with torch.autograd.profiler.record_function("steps"):
        for _ in range(STEPS):
            for reference in references:
                with torch.no_grad():
                    reference(input_ids=tokens, labels=tokens)
            if is_pipeline:
                engine.train_batch(itertools.repeat((tokens, tokens)))
            else:
                engine.backward(engine(input_ids=tokens, labels=tokens).loss)
                engine.step()
    held = {"engine": 0, "activations": engine.memory()["activations"]}
    for its in (engine, *references):
        held["engine"] += sum(its.memory()[kind] for kind in KINDS)
        its.destroy()
    return held


def measure(folder: Path) -> dict[str, int]:
    """The profiler sees each allocation and release of PyTorch's, from before the model is built."""
    gc.collect()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        held = train(folder)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    steps = next(event for event in events if event.name() == "steps")
    changes = [event for event in events if event.name() == "[memory]"]
    totals = zip(changes, itertools.accumulate(event.nbytes() for event in changes), strict=True)
    held["activations"] += max(
        total for event, total in totals if steps.start_ns() <= event.start_ns() <= steps.end_ns()
    )
    fullest: dict[str, int] = max(zerocast.all_gather(held), key=lambda its: sum(its.values()))
    return fullest


def main() -> None:
    zerocast.init_distributed()
    for folder in sys.argv[1:]:
        found = measure(Path(folder))
        if zerocast.get_rank() == 0:
            (Path(folder) / "measured.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
