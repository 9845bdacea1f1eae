"""The shape of RLHF: a policy, a frozen reference, and a sampler that gets the policy's weights after each step.

The sampler stands for an inference server such as vLLM, and borrows the memory that only training needs.
The reward is a toy: the share of letters that are capitals.

zerocast run --ranks 2 -- python examples/rlhf.py
"""

import argparse

import torch
import zerocast
from transformers import AutoModelForCausalLM, AutoTokenizer

POLICY = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
REFERENCE = {"zero_optimization": {"stage": 3}}
ONLY_FOR_TRAINING = ["optim_states", "hp_params", "lp_grads", "contiguous_grad_buffer"]
PROMPT, ANSWER_TOKENS, KL_WEIGHT = "The sign said:", 8, 0.01

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=2e-5)
flags = parser.parse_args()


def log_likelihoods(engine: zerocast.Engine, sequences: torch.Tensor) -> torch.Tensor:
    logits = engine(sequences).logits[:, -ANSWER_TOKENS - 1 : -1].float()
    return logits.log_softmax(-1).gather(-1, sequences[:, -ANSWER_TOKENS:, None]).sum((1, 2))


tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model).train()
policy, *_ = zerocast.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), flags.lr), config=POLICY)
reference, *_ = zerocast.initialize(model=AutoModelForCausalLM.from_pretrained(flags.model), config=REFERENCE)
sampler = AutoModelForCausalLM.from_pretrained(flags.model).to(policy.device)
prompts = tokenizer([PROMPT] * policy.train_micro_batch_size_per_gpu(), add_special_tokens=False, return_tensors="pt")
sampling = {"do_sample": True, "min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
torch.manual_seed(policy.global_rank)

for step in range(1, flags.steps + 1):
    policy.offload_states(include=ONLY_FOR_TRAINING)
    for bucket in policy.iter_weights():
        sampler.load_state_dict(dict(bucket), strict=False)  # vLLM's model.load_weights(bucket)
    with torch.no_grad():
        sequences = sampler.generate(**prompts.to(policy.device), **sampling)
        before = log_likelihoods(reference, sequences)
    answers = tokenizer.batch_decode(sequences[:, -ANSWER_TOKENS:])
    rewards = before.new_tensor([sum(map(str.isupper, answer)) / max(1, len(answer)) for answer in answers])

    reference.offload_states()
    policy.reload_states()
    now = log_likelihoods(policy, sequences)
    drift = now.detach() - before
    returns = rewards - KL_WEIGHT * drift
    policy.backward(-((returns - zerocast.sync_tensor(returns.mean())) * now).mean())
    policy.step()
    reference.reload_states()

    reward, divergence = zerocast.sync_tensor(torch.stack([rewards.mean(), drift.mean()])).tolist()
    if policy.global_rank == 0:
        print(f"step {step}  reward {reward:.3f}  KL {divergence:.3f}  {answers[0]!r}", flush=True)
