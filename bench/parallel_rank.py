"""One rank of a Llama or Mixtral that is split along one axis. The same lines run on DeepSpeed and on the stand-in."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
TOKENS = 128  # in a rank's micro-batch
SIZES = {"hidden_size": 512, "head_dim": 64, "num_hidden_layers": 8}
SPLIT_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 1536, "vocab_size": 8192}
EXPERTS, EXPERT_WIDTH = 8, 512
SECTIONS: dict[str, dict[str, Any]] = {
    "tensor": {
        "tensor_parallel": {"autotp_size": RANKS, "vocab_parallel_lm_head": True, "vocab_parallel_embedding": True}
    },
    "sequence": {"sequence_parallel_size": RANKS},
    "expert": {"expert_parallel": {"enabled": True, "autoep_size": RANKS, "preset_model": "mixtral"}},
}
Step = Callable[[dict[str, Tensor]], Tensor]


def build(flags: argparse.Namespace) -> Any:
    """Alone, it has what one rank has of the split model."""
    shares = RANKS if flags.alone else 1
    sizes = SIZES | {name: size // (shares if flags.axis == "tensor" else 1) for name, size in SPLIT_SIZES.items()}
    if flags.axis == "expert":
        config = MixtralConfig(**sizes | {"intermediate_size": EXPERT_WIDTH}, num_local_experts=EXPERTS // shares)
    else:
        config = LlamaConfig(**sizes)
    config.use_cache = False
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if flags.bf16 else torch.float32).train()


def alone(model: Any) -> Step:
    """Gradients are dropped as they come, and the allocator keeps their memory."""
    importlib.import_module("zerocast.allocator").keep_freed_memory()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))

    def step(batch: dict[str, Tensor]) -> Tensor:
        (loss := model(**batch).loss).backward()
        return loss

    return step


def fused_adamw(parameters: Any) -> torch.optim.Optimizer:
    groups = list(parameters)
    if not all(getattr(its, "allreduce", True) for its in groups):  # DeepSpeed wants its experts in groups of their own
        groups = importlib.import_module("deepspeed.moe.utils").configure_moe_param_groups(groups)
    return torch.optim.AdamW(groups, lr=1e-4, weight_decay=0, fused=True)


def split(model: Any, flags: argparse.Namespace) -> Step:
    import deepspeed

    deepspeed.init_distributed()
    mpu = None
    if flags.axis == "sequence":
        from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

        mpu = UlyssesSPAttentionHF.register_with_transformers(
            model, "sdpa", RANKS, micro_batch_size=1, seq_length=TOKENS * RANKS, seq_length_is_variable=False
        )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": flags.bf16},
        "zero_optimization": {"stage": flags.stage, "reduce_bucket_size": 5e6, "allgather_bucket_size": 5e6},
    }
    engine, *_ = deepspeed.initialize(
        model=model,
        model_parameters=model.parameters(),
        optimizer=fused_adamw,
        config=config | SECTIONS[flags.axis],
        mpu=mpu,
    )

    def step(batch: dict[str, Tensor]) -> Tensor:
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        return loss

    return step


def batch_of(text: Tensor, axis: str, number: int) -> dict[str, Tensor]:
    """Tensor ranks share a sample, sequence ranks have its parts, and expert ranks have one each."""
    first = TOKENS * RANK * (axis != "tensor")
    tokens = text.roll(-number * TOKENS * RANKS - first)[None, : TOKENS + 1]
    positions = torch.arange(TOKENS)[None] + first * (axis == "sequence")
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    return {"input_ids": inputs, "position_ids": positions, "labels": inputs, "shift_labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--axis", choices=SECTIONS, required=True)
    parser.add_argument("--alone", action="store_true", help="forward and backward, with no engine")
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--log-json", type=Path, required=True)
    flags = parser.parse_args()

    step = alone(build(flags)) if flags.alone else split(build(flags), flags)
    text, events = torch.tensor(list(flags.data.read_bytes())), []
    for number in range(1, flags.steps + 1):
        batch, start = batch_of(text, flags.axis, number), time.perf_counter()
        loss = step(batch).item()
        events.append({"event": "step", "step": number, "loss": loss, "step_ms": 1000 * (time.perf_counter() - start)})
    if RANK == 0:
        flags.log_json.write_text("".join(json.dumps(event) + "\n" for event in events))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
