"""One rank of TRL's GRPO at stage 3, with whichever `deepspeed` the launcher gives it. Then it syncs the weights."""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets  # type: ignore[import-untyped]
import torch
from accelerate import DistributedType, PartialState
from trainer_rank import MODEL, Clock
from transformers import AutoModelForCausalLM, AutoTokenizer, training_args
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

PROMPT_TOKENS, ANSWER_TOKENS, ANSWERS, SYNCS = 16, 16, 2, 3
BUCKET_BYTES = 128 << 20  # the embedding just fits in fp32


class NoUpdate(torch.optim.SGD):
    def step(self, closure: Any = None) -> Any:
        """The run without an engine has only the model's own arithmetic."""


def all_weights(engine: Any) -> Iterator[Any]:
    if hasattr(engine, "iter_weights"):
        yield from engine.iter_weights(BUCKET_BYTES)
        return
    import deepspeed

    for name, parameter in engine.module.named_parameters():  # as TRL and OpenRLHF do
        with deepspeed.zero.GatheredParameters([parameter]):
            yield [(name, parameter.data)]


def sync_ms(engine: Any) -> float:
    torch.distributed.barrier()
    start = time.perf_counter()
    for _ in all_weights(engine):
        pass
    return 1000 * (time.perf_counter() - start)


def resident_bytes(name: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def peak_buckets(engine: Any) -> float:
    """By how many buckets a sync makes the process grow."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the high-water mark starts anew
    before = resident_bytes("VmRSS")
    sync_ms(engine)
    return (resident_bytes("VmHWM") - before) / BUCKET_BYTES


def trainer_for(flags: argparse.Namespace, out: str, clock: Clock) -> Any:
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": flags.bf16},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 5_000_000},
    }
    arguments = GRPOConfig(
        out,
        deepspeed=None if flags.alone else config,
        max_steps=flags.steps,
        per_device_train_batch_size=ANSWERS,
        num_generations=ANSWERS,
        max_completion_length=ANSWER_TOKENS,
        generation_kwargs={"min_new_tokens": ANSWER_TOKENS},
        max_grad_norm=0 if flags.alone else 1,
        bf16=flags.bf16 and not flags.alone,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16" if flags.bf16 else "float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(" ".join(flags.data.read_text().split()), return_tensors="pt")["input_ids"][0]
    prompts = tokenizer.batch_decode(tokens.unfold(0, PROMPT_TOKENS, PROMPT_TOKENS))
    trainer = GRPOTrainer(
        model,
        lambda completions, **_: [float(len(its)) for its in completions],
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        callbacks=[clock],
        optimizers=(NoUpdate(model.parameters()) if flags.alone else None, None),
    )
    if flags.alone:
        trainer._get_grad_norm = lambda *_, **__: 0.0
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    for name in ("--data", "--log-json"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--bf16", "--alone"):
        parser.add_argument(name, action="store_true")
    flags, rank, clock = parser.parse_args(), os.environ["RANK"], Clock()
    training_args.is_torch_bf16_gpu_available = lambda: True  # or it refuses bf16 on CPU ranks
    if flags.alone:  # each rank is a job of its own
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            os.environ.pop(name, None)
    else:  # or, with the real DeepSpeed, Accelerate would take each CPU rank for that
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    with tempfile.TemporaryDirectory() as out:
        (trainer := trainer_for(flags, out, clock)).train()
    figures: dict[str, object] = {
        "step_ms": [1000 * (end - start) for start, end in zip(clock.marks, clock.marks[1:], strict=False)]
    }
    if not flags.alone:
        figures["sync_ms"] = [sync_ms(trainer.model_wrapped) for _ in range(SYNCS)]
        figures["peak_buckets"] = peak_buckets(trainer.model_wrapped)
    if rank == "0":
        flags.log_json.write_text(json.dumps(figures) + "\n")


if __name__ == "__main__":
    main()
