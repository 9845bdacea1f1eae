"""The memory that a rank needs for a long context, with and without sequence ranks and tiles.

    python bench/long_context.py [--context 2048]

Each row is a job of 4 CPU ranks at stage 3 that recomputes its layers. The model has the proportions of Llama-3.2-1B,
at an eighth of its width and a quarter of its depth.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys

from measure import COMMAND, environment, verdict

RANKS, FACTOR, TILE, STEPS = 4, 3.5, 256, 2
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 16032}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4}


def rank(context: int, sequence: int, tiles: int) -> None:
    import torch
    import zerocast
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, tie_word_embeddings=True, use_cache=False))
    model.activation_checkpointing_enable()
    if tiles:
        zerocast.tile(model, tiles)
    config = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}, "sequence_parallel_size": sequence}
    engine = zerocast.initialize(model=model, config=config)[0]
    torch.manual_seed(engine.mesh.data.index)
    for _ in range(STEPS):
        tokens = torch.randint(SIZES["vocab_size"], (1, context))
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
    peak = max(zerocast.all_gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    if zerocast.get_rank() == 0:
        print(json.dumps(peak / 1024))


def peak_mib(title: str, context: int, sequence: int, tiles: int) -> float:
    """The largest resident set of any rank. Freed tensors go back to the system, as a GPU's allocator reuses them."""
    script = [sys.executable, __file__, "--rank", str(context), str(sequence), str(tiles)]
    variables = environment() | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    printed = subprocess.check_output([COMMAND, "run", f"--ranks={RANKS}", "--", *script], env=variables, text=True)
    peak = float(printed.splitlines()[-1])
    print(f"{title:28} {context:7} tokens {peak:7.0f} MiB", flush=True)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=2048, help="tokens in a sample without sequence ranks")
    parser.add_argument("--rank", type=int, nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.rank:
        rank(*flags.rank)
        return
    peak_mib("next to no context", 16, 1, 0)
    plain = peak_mib("ZeRO-3 alone", flags.context, 1, 0)
    tiled = peak_mib("with tiles", flags.context, 1, TILE)
    split = peak_mib(f"with tiles, {RANKS} sequence ranks", int(FACTOR * flags.context), RANKS, TILE)
    print(verdict(split <= plain, f"{FACTOR} times the context in the memory of ZeRO-3 alone"))
    print(verdict(split <= tiled, f"{FACTOR} times the context in the memory of ZeRO-3 with tiles"))


if __name__ == "__main__":
    main()
