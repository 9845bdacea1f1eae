"""A small Llama under Transformers' Trainer, against a plain PyTorch loop on the global batch.

Each case accumulates, recomputes, evaluates, saves, and then resumes from the middle.
"""

import argparse
import copy
from pathlib import Path

import this_gpu  # isort: skip

import disturbances
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

MATCH, STEPS, HALF, ACCUMULATION, MICRO_BATCH = 1e-4, 4, 2, 2, 2
BATCH = this_gpu.RANKS * ACCUMULATION * MICRO_BATCH
LAYERS, WIDTH, VOCABULARY, LENGTH = (3, 256, 512, 64) if this_gpu.IS_REAL else (2, 32, 64, 8)
# Adam and clipping both hide a wrongly scaled gradient, so SGD goes without. With a smaller eps, Adam would turn the
# rounding of a gradient near zero into a whole step.
RATE, CLIP, EPS = {"sgd": 0.1, "adamw": 1e-3}, {"sgd": 1e6, "adamw": 1.0}, 1e-5
# The fused kernels of attention sum their gradients in no fixed order.
ATTENTION = {"attn_implementation": "eager"}
START = f"start-{this_gpu.RANK}"

TOKENS = torch.randint(VOCABULARY, ((STEPS + 1) * BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
# No first token is predicted, and versions of Trainer differ in whether they count it.
LABELS = TOKENS.index_fill(1, torch.tensor([0]), -100)
SAMPLES = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(TOKENS, LABELS, strict=True)]


def new_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    return LlamaForCausalLM(LlamaConfig(**sizes, **ATTENTION, tie_word_embeddings=True, initializer_range=0.05))


def train_plainly(start, kind):
    model = copy.deepcopy(start).to(this_gpu.DEVICE)
    if kind == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), RATE[kind])
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATE[kind], eps=EPS, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)

    def loss_of(batch):
        tokens, labels = (rows.split(BATCH)[batch].to(this_gpu.DEVICE) for rows in (TOKENS, LABELS))
        return model(input_ids=tokens, labels=labels).loss

    losses, norms = [], []
    for step in range(STEPS):
        (loss := loss_of(step)).backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP[kind]).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    change = change_from(start, model.state_dict())
    return {"losses": losses, "norms": norms, "evaluation": loss_of(STEPS).item(), "change": change, "resumed": change}


def change_from(start, weights):
    return torch.cat([(weights[name].cpu() - old.detach()).flatten() for name, old in start.named_parameters()])


def new_trainer(case, stage, trace=None):
    kind, *extras = case.split("+")
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True, "reduce_bucket_size": "auto"}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    if "offload" in extras:
        extras.remove("offload")
        zero |= {section: {"device": "cpu"} for section in ["offload_optimizer", "offload_param"][: stage - 1]}
    config = dict.fromkeys(
        ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
    )
    config |= {"zero_optimization": zero, "zerocast": {"trace": {"file": trace, "steps": HALF}} if trace else {}}
    arguments = TrainingArguments(
        case,
        deepspeed=config,
        max_steps=STEPS,
        save_steps=HALF,
        per_device_train_batch_size=MICRO_BATCH,
        per_device_eval_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=ACCUMULATION,
        train_sampling_strategy="sequential",
        optim="sgd" if kind == "sgd" else "adamw_torch",
        learning_rate=RATE[kind],
        max_grad_norm=CLIP[kind],
        adam_epsilon=EPS,
        gradient_checkpointing=True,
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
    )
    model = LlamaForCausalLM.from_pretrained(START, **ATTENTION)
    trainer = Trainer(model, arguments, train_dataset=SAMPLES[:-BATCH], eval_dataset=SAMPLES[-BATCH:])
    for name in extras:
        disturbances.BY_NAME[name](trainer)
    return trainer


def finish(trainer, folder, start):
    """Returns the change in the weights, as they were saved."""
    trainer.save_model(folder)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()
    return change_from(start, load_file(folder / "model.safetensors"))


def train_with_zerocast(start, case, stage, trace):
    trainer = new_trainer(case, stage, trace)
    trainer.train()
    engine, steps = trainer.model_wrapped, [event for event in trainer.state.log_history if "loss" in event]
    this_gpu.insist_on_gpu(engine)
    if stage == 3 and this_gpu.RANKS > 1:
        assert engine.figures()["gathers"]["count"] >= STEPS * ACCUMULATION * LAYERS * 2, "layers were not gathered"
    assert "offload" not in case or engine.memory()["on_host"], "nothing was offloaded"
    found = {"losses": [step["loss"] for step in steps], "norms": [step["grad_norm"] for step in steps]}
    found["evaluation"] = trainer.evaluate()["eval_loss"]
    found["change"] = finish(trainer, Path(case, "whole"), start)
    trainer = new_trainer(case, stage)
    trainer.train(resume_from_checkpoint=f"{case}/checkpoint-{HALF}")
    return found | {"resumed": finish(trainer, Path(case, "resumed"), start)}


def relative_error(found, expected):
    found, expected = (torch.as_tensor(values, dtype=torch.float64) for values in (found, expected))
    return ((found - expected).norm() / expected.norm()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, required=True)
    parser.add_argument("--trace", help="a file for the runtime's trace of the first case")
    parser.add_argument("cases", nargs="+", help="sgd or adamw, and then any of +offload and +DISTURBANCE")
    flags = parser.parse_args()
    this_gpu.keep_barriers_on_this_gpu()
    (start := new_model()).save_pretrained(START)
    plain = {kind: train_plainly(start, kind) for kind in RATE}
    wrong = []
    for number, case in enumerate(flags.cases):
        found = train_with_zerocast(start, case, flags.stage, None if number else flags.trace)
        errors = {name: relative_error(found[name], expected) for name, expected in plain[case.split("+")[0]].items()}
        this_gpu.tell(**{case: errors})
        wrong += [f"{name} of {case} by {error:.1e}" for name, error in errors.items() if not error <= MATCH]
    assert not wrong, f"these differ from plain PyTorch's: {', '.join(wrong)}"


if __name__ == "__main__":
    main()
