"""Trainer on GPUs against plain PyTorch on the CPU: seeded_trainer.py FIRST_SEED COUNT [every].

A seed draws the model, the data and the order of the simulated GPU's work. The seeds take the configs in turn, or
with `every` each takes all. Rank 0 prints the errors as JSON.
"""

import copy
import json
import os
import sys

import imports
import simulated_gpu
import torch
import zerocast
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments
from twins import common_folder, vector
from zerocast.utils import safe_get_full_fp32_param

STEPS, ACCUMULATION, RANKS = 3, 2, int(os.environ["WORLD_SIZE"])
HOST, SHARDED = {"device": "cpu"}, {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def configs(folder):
    disk = {"device": "nvme", "nvme_path": str(folder)}
    return {f"stage {stage}": {"stage": stage} for stage in range(4)} | {
        "stage 2, optimizer on the host": {"stage": 2, "offload_optimizer": HOST},
        "stage 3, all on the host": {"stage": 3, "offload_optimizer": HOST, "offload_param": HOST},
        "stage 3, all on disk": {"stage": 3, "offload_optimizer": disk, "offload_param": disk},
    }


def plain(model, tokens, uses_sgd, rate):
    options = {"lr": rate, "weight_decay": 0} | ({} if uses_sgd else {"eps": 1e-5})
    optimizer = (torch.optim.SGD if uses_sgd else torch.optim.AdamW)(model.parameters(), **options)
    for _ in range(STEPS):
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return vector(model.parameters())


def error_of(seed, zero, folder):
    """The data is one global batch, so that the order of its samples does not count."""
    torch.manual_seed(seed)
    simulated_gpu.seed(seed)
    tied, uses_sgd, recomputes = (torch.rand(3) < 0.5).tolist()
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(**SIZES, vocab_size=32, initializer_range=0.2, tie_word_embeddings=tied)
    )
    tokens, rate = torch.randint(32, (RANKS * ACCUMULATION, 8)), 0.5 if uses_sgd else 3e-3
    start, expected = vector(model.parameters()), plain(copy.deepcopy(model), tokens, uses_sgd, rate)
    config = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    config["zero_force_ds_cpu_optimizer"] = False  # or Accelerate would put Adam in the place of SGD
    arguments = TrainingArguments(
        folder,
        deepspeed=config | {"zero_optimization": zero | SHARDED},
        max_steps=STEPS,
        save_strategy="no",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=rate,
        lr_scheduler_type="constant",
        adam_epsilon=1e-5,
        optim="sgd" if uses_sgd else "adamw_torch",
        log_level="error",
        disable_tqdm=True,
    )
    if recomputes:
        model.gradient_checkpointing_enable()
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
    trainer.train()
    info = trainer.model_wrapped._state.describe()
    assert info.backend == b"cuda/nccl"
    assert info.gathers >= 4 * STEPS * ACCUMULATION if zero["stage"] == 3 else not info.gathers
    found = vector(map(safe_get_full_fp32_param, model.parameters())).cpu()
    trainer.accelerator.free_memory()
    forget_the_config()
    return float((found - expected).norm() / (expected - start).norm())


def forget_the_config():
    """Transformers would build the next model in shards."""
    from accelerate.state import AcceleratorState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()
    AcceleratorState._reset_state(reset_partial_state=True)


if __name__ == "__main__":
    imports.freeze()
    first, count, errors = int(sys.argv[1]), int(sys.argv[2]), {}
    zerocast.init_distributed()
    with common_folder() as folder:
        choices = list(configs(folder).items())
        for seed in range(first, first + count):
            for name, zero in choices if "every" in sys.argv else [choices[seed % len(choices)]]:
                errors.setdefault(name, []).append(error_of(seed, zero, folder))
    if zerocast.get_rank() == 0:
        print(json.dumps(errors))
