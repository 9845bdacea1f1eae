"""One rank of `./dev bench long-context`: long_context_rank.py CONTEXT SEQUENCE_RANKS TILE. It prints the peak in MiB.

The model has the proportions of Llama-3.2-1B, at an eighth of its width and a quarter of its depth.
"""

from __future__ import annotations

import resource
import sys

import torch
import zerocast
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 2
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 16032}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4}


def main(context: int, sequence: int, tile: int) -> None:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, tie_word_embeddings=True, use_cache=False))
    model.activation_checkpointing_enable()
    if tile:
        zerocast.tile(model, tile)
    config = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}, "sequence_parallel_size": sequence}
    engine = zerocast.initialize(model=model, config=config)[0]
    torch.manual_seed(engine.mesh.data.index)
    for _ in range(STEPS):
        tokens = torch.randint(SIZES["vocab_size"], (1, context))
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    peak = max(zerocast.all_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    if zerocast.get_rank() == 0:
        print(peak / 1024)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
