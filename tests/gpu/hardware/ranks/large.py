"""large.py 7B|14B: times a step of Qwen2.5's shape, with random weights and small state, on one rank."""

import sys

import this_gpu  # isort: skip

import torch
import zerocast
from speed import memory, timed
from transformers import AutoModelForCausalLM, Qwen2Config

KEYS = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
# Each has its shape, and the sequences in a micro-batch. The larger one recomputes and offloads.
MODELS = {"7B": ((28, 3584, 18944, 28, 4), 3), "14B": ((48, 5120, 13824, 40, 8), 12)}
VOCABULARY, LENGTH, SEQUENCES = (152064, 1024, 72) if this_gpu.IS_REAL else (64, 8, 12)


def main(name):
    shape, micro_batch = MODELS[name]
    sizes = dict(zip(KEYS, shape if this_gpu.IS_REAL else (2, 32, 64, 4, 2), strict=True))
    torch.manual_seed(0)
    with this_gpu.DEVICE:
        model = AutoModelForCausalLM.from_config(Qwen2Config(**sizes, vocab_size=VOCABULARY), dtype=torch.bfloat16)
    this_gpu.tell(parameters=sum(parameter.numel() for parameter in model.parameters()), tokens=SEQUENCES * LENGTH)
    config = {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True},
        "zero_optimization": {"stage": 2},
        "zerocast": {"eight_bit_moments": True},
    }
    if name == "14B":
        model.gradient_checkpointing_enable()
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    (engine, *_), start_s = timed(lambda: zerocast.initialize(model=model, config=config))
    this_gpu.insist_on_gpu(engine)
    this_gpu.tell(start_s=round(start_s, 1))
    tokens = torch.randint(VOCABULARY, (micro_batch, LENGTH), device=this_gpu.DEVICE)

    def step(sequences):
        engine.set_train_batch_size(sequences)
        for _ in range(sequences // micro_batch):
            loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
            engine.backward(loss)
            engine.step()
        return float(loss.detach())

    first, seconds = timed(lambda: step(micro_batch))
    this_gpu.tell(first_step_s=round(seconds, 1), **memory())
    # An update runs under the next forward, so the timed step holds one whole: that of the step before.
    last, seconds = timed(lambda: step(SEQUENCES))
    this_gpu.tell(losses=[first, last], tokens_s=round(SEQUENCES * LENGTH / seconds), **memory())


if __name__ == "__main__":
    main(*sys.argv[1:])
