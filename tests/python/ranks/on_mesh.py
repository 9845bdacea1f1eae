"""Tiny models of Transformers under Trainer on a mesh, each against one plain process on the same global batches.

    zerocast run --ranks 4 --replace-deepspeed -- python on_mesh.py FOLDER "mixtral tensor=2 expert=2 stage=3 lora" ...

A case is a model, degrees, a stage, and any of OPTIONS. With `saves` it leaves a checkpoint in FOLDER, from which a
case with `resumes` goes on, also in another job. Rank 0 prints a line of JSON for each, with its relative errors.
The name of a check in mesh_uses.py is a case too, which saves starting another job.
"""

import copy
import functools
import json
import sys
from pathlib import Path

import imports
import mesh_uses
import torch
import transformers
import zerocast
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from twins import config_for, vector

STEPS, SAVED_STEP, BATCH, LENGTH, VOCABULARY, CLIP, ADAM_EPS = 3, 2, 8, 8, 64, 0.5, 1e-4
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4, "initializer_range": 0.1}
MODELS = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
OPTIONS = {"lora", "recompute", "offload", "adam", "evaluates_first", "saves", "resumes", "reproducible"}
TOKENS = torch.randint(VOCABULARY, (STEPS * BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row, "position_ids": torch.arange(LENGTH)} for row in TOKENS]


class Case:
    def __init__(self, text):
        self.model, *words = text.split()
        numbers = {key: int(value) for key, _, value in (word.partition("=") for word in words) if value}
        self.tensor, self.sequence, self.expert = (numbers.pop(axis, 1) for axis in ("tensor", "sequence", "expert"))
        self.stage, self.options = numbers.pop("stage", 0), {word for word in words if "=" not in word}
        assert not numbers, text
        assert self.options <= OPTIONS, text

    def config(self):
        zero = {"stage3_gather_16bit_weights_on_model_save": self.stage == 3}
        if "offload" in self.options:
            zero |= {key: {"device": "cpu"} for key in ["offload_optimizer", "offload_param"][: 1 + (self.stage == 3)]}
        keys = (
            "train_batch_size",
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        config = config_for(self.stage, zero=zero, zero_force_ds_cpu_optimizer=False, **dict.fromkeys(keys, "auto"))
        config |= {"tensor_parallel": {"autotp_size": self.tensor}} if self.tensor > 1 else {}
        config |= {"expert_parallel": {"enabled": True, "autoep_size": self.expert}} if self.expert > 1 else {}
        return config | {"zerocast": {"reproducible": "reproducible" in self.options}}


def tiny(name, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | MODELS[name] | changes))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    adapters = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False
    )
    return get_peft_model(model, adapters)


def rate_of(adam):
    return 3e-3 if adam else 0.2


def weights_of(model):
    return vector(parameter.cpu() for parameter in model.parameters())


@functools.cache
def plain_run(source, lora, adam):
    """The first and last weights, and each step's loss and norm."""
    model = AutoModelForCausalLM.from_pretrained(source).train()
    model = with_lora(model) if lora else model
    first, steps, parameters = weights_of(model), [], list(model.parameters())
    kind = functools.partial(torch.optim.AdamW, eps=ADAM_EPS, weight_decay=0) if adam else torch.optim.SGD
    optimizer = kind(parameters, rate_of(adam))
    for batch in TOKENS.split(BATCH):
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(parameters, CLIP).item()))
        assert steps[-1][1] > CLIP, "clipping must act"
        optimizer.step()
        optimizer.zero_grad()
    return first, weights_of(model), torch.tensor(steps)


def sequence_parallelism(size):
    from accelerate.utils import DeepSpeedSequenceParallelConfig, ParallelismConfig

    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation="sdpa")
    others = zerocast.get_world_size() // size
    return ParallelismConfig(sp_backend="deepspeed", sp_size=size, dp_replicate_size=others, sp_handler=handler)


def make_trainer(case, source, out):
    data = zerocast.get_world_size() // case.tensor // case.sequence
    # The loader's adapter serves the batches of a sequence group in turn, so a window must have room for them all.
    micro_batch = 1 if "reproducible" in case.options else max(1, BATCH // data // max(2, case.sequence))
    arguments = TrainingArguments(
        out,
        deepspeed=copy.deepcopy(case.config()),
        parallelism_config=sequence_parallelism(case.sequence) if case.sequence > 1 else None,
        max_steps=STEPS,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // data // micro_batch,
        train_sampling_strategy="sequential",
        optim="adamw_torch" if "adam" in case.options else "sgd",
        learning_rate=rate_of("adam" in case.options),
        adam_epsilon=ADAM_EPS,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        gradient_checkpointing="recompute" in case.options,
        save_strategy="steps" if "saves" in case.options else "no",
        save_steps=SAVED_STEP,
        logging_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    model = AutoModelForCausalLM.from_pretrained(source)
    if case.stage == 3:
        assert all(
            its.ds_status == zerocast.zero.ZeroParamStatus.NOT_AVAILABLE for its in list(model.parameters())[:-8]
        )
    model = with_lora(model) if "lora" in case.options else model
    # That adapter also changes which replica gets which batch, and `reproducible` promises its bits for one order.
    order = torch.arange(len(SAMPLES)).view(-1, case.sequence, data, micro_batch).transpose(1, 2).flatten()
    trainer = Trainer(
        model, arguments, train_dataset=[SAMPLES[number] for number in order], eval_dataset=SAMPLES[:BATCH]
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def errors_of(case, source, saved, steps):
    """The folder that Trainer has saved is loaded as any user would load it."""
    first, last, expected = plain_run(source, "lora" in case.options, "adam" in case.options)
    model = AutoModelForCausalLM.from_pretrained(source if "lora" in case.options else saved)
    if "lora" in case.options:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, saved, torch_device="cpu")
    losses, norms = (torch.tensor(steps) / expected - 1).abs().amax(0).tolist()
    return {
        "weights": float((weights_of(model) - last).norm() / (last - first).norm()),
        "losses": losses,
        "norms": norms,
    }


def run_case(text, folder):
    case, is_first = Case(text), zerocast.get_rank() == 0
    source, saved = folder / case.model, folder / text.replace(" ", "-") / f"on-{zerocast.get_world_size()}"
    if is_first and not source.exists():
        tiny(case.model).save_pretrained(source)
    zerocast.barrier()
    runs = folder / f"{case.model}-run"
    trainer = make_trainer(case, source, runs if "saves" in case.options else saved)
    if "evaluates_first" in case.options:
        trainer.evaluate()
    trainer.train(str(runs / f"checkpoint-{SAVED_STEP}") if "resumes" in case.options else None)
    trainer.save_model(saved)
    engine = trainer.model_wrapped
    mesh, figures = engine.mesh, engine.figures()
    gathers = figures["gathers"]["count"]
    assert (round(figures["tokens_s"] * figures["step_s"]), figures["left_s"]) == (BATCH * LENGTH, 0)
    assert (mesh.tensor.size, mesh.sequence.size, mesh.expert.size) == (case.tensor, case.sequence, case.expert)
    assert gathers == 0 or case.stage == 3
    held = sum(parameter.numel() for parameter in engine.module.parameters())
    steps = [(event["loss"], event["grad_norm"]) for event in trainer.state.log_history if "loss" in event]
    trainer.accelerator.free_memory()
    unset_hf_deepspeed_config()
    if is_first:
        share = held / len(plain_run(source, "lora" in case.options, "adam" in case.options)[0])
        facts = {"case": text, "errors": errors_of(case, source, saved, steps), "share": share, "saved": str(saved)}
        print(json.dumps(facts), flush=True)


def run_check(name, _):
    check, arguments = mesh_uses.CHECKS[name]
    check(*arguments)
    if zerocast.get_rank() == 0:
        print(json.dumps({"case": name}), flush=True)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    zerocast.init_distributed()
    imports.freeze()
    for text in sys.argv[2:]:
        (run_check if text in mesh_uses.CHECKS else run_case)(text, Path(sys.argv[1]))
