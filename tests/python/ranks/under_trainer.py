"""A script for Transformers and Accelerate that knows nothing of Zerocast. It runs each job of a JSON file; one
without a config is plain PyTorch."""

import json
import os
import signal
import sys
from pathlib import Path

import imports
import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from models import is_whole
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

STEPS, HALF, RATE, EPS = 6, 3, 3e-3, 1e-5
MICRO_BATCH = 4 // int(os.environ.get("WORLD_SIZE", 1))
TOKENS = torch.randint(64, (48, 12), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in TOKENS]


def warm_up(optimizer):
    """The rates of a config's WarmupLR that was asked for no warm-up."""
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 2))


def make_trainer(job, out):
    arguments = TrainingArguments(
        out,
        deepspeed=job["config"],
        max_steps=STEPS,
        save_steps=HALF,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=2,
        learning_rate=0.5 if job.get("sgd") else RATE,
        adam_epsilon=EPS,
        weight_decay=0 if job.get("warms_up") else 0.1,
        optim="sgd" if job.get("sgd") else "adamw_torch",
        gradient_checkpointing=True,
        logging_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        use_cpu=job["config"] is None,
    )
    model = AutoModelForCausalLM.from_pretrained(job["model"])
    loaded = sum(map(is_whole, model.parameters()))
    if job.get("lora"):
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2))
    trainer = Trainer(model, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:16])
    if job.get("warms_up") and not job["config"]:
        trainer.lr_scheduler = warm_up(trainer.create_optimizer())
    return trainer, loaded


class Preempt(TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        if args.process_index == 1:
            signal.raise_signal(signal.SIGTERM)


def with_trainer(job):
    out = Path(job["out"])
    trainer, loaded = make_trainer(job, out)
    facts = {"loaded": loaded, "first_eval": trainer.evaluate()["eval_loss"] if job.get("evaluates_first") else 0}
    trainer.train()
    facts["steps"] = [(event["loss"], event["grad_norm"]) for event in trainer.state.log_history if "loss" in event]
    facts["eval"] = trainer.evaluate()["eval_loss"]
    trainer.save_model(out / "whole")
    if job.get("lora"):
        trainer.model.merge_and_unload().save_pretrained(out / "merged", trainer.is_world_process_zero())
    if job["config"]:
        engine = trainer.model_wrapped
        facts |= {"engine": type(engine).__module__, "memory": engine.memory(), "figures": engine.figures()}
        trainer.accelerator.free_memory()
        trainer, _ = make_trainer(job, out)
        checkpoint = out / f"checkpoint-{HALF}"
        if folder := job.get("preempted_to"):
            trainer.add_callback(Preempt)
            with pytest.raises(SystemExit, match="75"):
                trainer.train(resume_from_checkpoint=str(checkpoint))
            trainer.accelerator.free_memory()
            (trainer, _), checkpoint = make_trainer(job, out), Path(folder) / f"checkpoint-{HALF + 1}"
        trainer.train(resume_from_checkpoint=str(checkpoint))
        trainer.save_model(out / "resumed")
    trainer.accelerator.free_memory()
    return facts


def loop(job, first, name):
    AcceleratorState._reset_state(reset_partial_state=True)
    out, config = Path(job["out"]), job["config"] and json.loads(Path(job["config"]).read_text())
    if config and "optimizer" in config:  # Accelerate fills in no others
        config["optimizer"]["params"].update(betas=[0.9, 0.999], eps=EPS)
    plugin = config and DeepSpeedPlugin(config)
    accelerator = Accelerator(cpu=not config, gradient_accumulation_steps=2, deepspeed_plugin=plugin)
    model = AutoModelForCausalLM.from_pretrained(job["model"]).train()
    if config and "optimizer" in config:
        optimizer = DummyOptim(model.parameters(), RATE, 0.1)
        scheduler = DummyScheduler(optimizer)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=EPS, weight_decay=0.1)
        scheduler = warm_up(optimizer) if job.get("warms_up") else torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(SAMPLES, MICRO_BATCH)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    if first:
        accelerator.load_state(out / "state")
    for number, batch in enumerate(accelerator.skip_first_batches(loader, first), first + 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if number == 2 * HALF:
            accelerator.save_state(out / "state")
    weights = accelerator.get_state_dict(model)
    accelerator.unwrap_model(model).save_pretrained(out / name, accelerator.is_main_process, weights)
    accelerator.free_memory()


def with_accelerate(job):
    loop(job, 0, "whole")
    if job["config"]:
        loop(job, 2 * HALF, "resumed")
    return {}


if __name__ == "__main__":
    imports.freeze()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        facts = (with_accelerate if job.get("accelerate") else with_trainer)(job)
        if os.environ.get("RANK", "0") == "0":
            (Path(job["out"]) / "facts.json").write_text(json.dumps(facts))
