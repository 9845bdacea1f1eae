"""Fine-tunes with Transformers' Trainer and next to no settings, once for each job of a JSON file. A job without a
stage is one plain process. The launcher decides which library `deepspeed` is."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, training_args

RANKS = int(os.environ.get("WORLD_SIZE", 1))


def config_for(job):
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": job["stage"], "stage3_gather_16bit_weights_on_model_save": True}
    types = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return dict.fromkeys(automatic, "auto") | types | {"zero_optimization": zero}


def fine_tune(job):
    out = Path(job["out"])
    arguments = TrainingArguments(
        out,
        deepspeed=config_for(job) if "stage" in job else None,
        use_cpu="stage" not in job,
        per_device_train_batch_size=2 // RANKS,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **job["arguments"],
    )
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype="float32")
    if job.get("lora"):
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    samples = [{"input_ids": row, "labels": row} for row in torch.load(job["samples"])]
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    if job.get("lora"):
        model.merge_and_unload().save_pretrained(out, is_main_process=arguments.process_index == 0)
    else:
        trainer.save_model()
    if arguments.process_index == 0:
        losses = [event["loss"] for event in trainer.state.log_history if "loss" in event]
        engine = type(trainer.model_wrapped).__module__.partition(".")[0]
        (out / "facts.json").write_text(json.dumps({"losses": losses, "engine": engine}))
    trainer.accelerator.free_memory()


def let_deepspeed_run_on_cpus():
    from deepspeed.accelerator import get_accelerator

    # Or Accelerate would take each CPU rank for a job of its own.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    # It refuses fp16 on a CPU without instructions for it, where PyTorch merely takes longer.
    type(get_accelerator()).is_fp16_supported = lambda _: True
    type(get_accelerator()).supported_dtypes = lambda _: [torch.float32, torch.bfloat16, torch.float16]


if __name__ == "__main__":
    training_args.is_torch_bf16_gpu_available = lambda: True  # or it refuses bf16 on CPU ranks
    if "--on-deepspeed" in sys.argv:
        let_deepspeed_run_on_cpus()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        fine_tune(job)
