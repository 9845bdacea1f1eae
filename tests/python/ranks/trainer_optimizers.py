"""Optimizers that step whole tensors under Trainer itself, also on a mesh. It runs under --replace-deepspeed."""

import copy

import torch
import zerocast
from on_mesh import BATCH, SAMPLES, STEPS, TOKENS, Case, tiny, weights_of
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from twins import assert_near, common_folder, run


def trainer_for(text, optim, folder):
    case = Case(text)
    arguments = TrainingArguments(
        folder,
        deepspeed=copy.deepcopy(case.config()),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH * case.tensor // zerocast.get_world_size() // 2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        optim=optim,
        learning_rate=3e-3,
        adam_epsilon=1e-4,
        lr_scheduler_type="constant",
        max_grad_norm=0.5,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=STEPS - 1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    model = AutoModelForCausalLM.from_pretrained(folder / "source")
    trainer = Trainer(model, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES[:BATCH])
    trainer.remove_callback(PrinterCallback)
    return trainer


def plain_weights(model, arguments):
    kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments)
    optimizer = kind(model.parameters(), **options | {"weight_decay": 0})
    for batch in TOKENS.split(BATCH):
        getattr(optimizer, "train", bool)()
        model(input_ids=batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        getattr(optimizer, "eval", bool)()
    return weights_of(model)


def check(optim, first, second):
    """The second case resumes from the first's checkpoint."""
    name = first.split()[0]
    with common_folder() as folder:
        tiny(name).save_pretrained(folder / "source")
        zerocast.barrier()
        for text, resumes in ((first, None), (second, str(folder / f"checkpoint-{STEPS - 1}"))):
            trainer = trainer_for(text, optim, folder)
            trainer.train(resumes)
            trainer.save_model(folder / "result")
            trainer.accelerator.free_memory()
            unset_hf_deepspeed_config()
            zerocast.barrier()
            found = weights_of(AutoModelForCausalLM.from_pretrained(folder / "result"))
            assert_near(found, plain_weights(tiny(name), trainer.args), weights_of(tiny(name)))


CHECKS = {
    "adafactor_on_a_mesh": (check, ["adafactor", "llama tensor=2 stage=1", "llama stage=3"]),
    "schedule_free_with_experts": (check, ["schedule_free_adamw", "mixtral stage=3", "mixtral expert=2 stage=2"]),
    "paged": (check, ["paged_adamw_32bit", "llama stage=2", "llama stage=3 offload"]),
}

if __name__ == "__main__":
    zerocast.init_distributed()
    run(CHECKS)
