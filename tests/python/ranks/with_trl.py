"""TRL's trainers, as its manual shows them."""

import datasets
import deepspeed
import torch
import trl
from framework_inputs import EPS, RATE, STEPS, logged, saved_weights
from peft import LoraConfig
from trl.models.utils import add_hooks, remove_hooks


def arguments(inputs, stage):
    return {
        "output_dir": "out",
        "deepspeed": str(inputs / f"zero{stage}.json"),
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": RATE,
        "adam_epsilon": EPS,
        "optim": "adamw_torch",
        "bf16": False,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def pairs(inputs):
    return datasets.Dataset.from_json(str(inputs / "pairs.jsonl"), cache_dir="data")


def train(trainer, *keys):
    trainer.train()
    trainer.save_model("saved")
    return logged(trainer.state.log_history, *keys) | saved_weights("saved")


def sft(inputs, stage):
    data = pairs(inputs).rename_column("chosen", "completion").remove_columns("rejected")
    return train(trl.SFTTrainer(str(inputs / "model"), trl.SFTConfig(**arguments(inputs, stage)), train_dataset=data))


def dpo(inputs, stage, **settings):
    config = trl.DPOConfig(**arguments(inputs, stage), **settings)
    return train(trl.DPOTrainer(str(inputs / "model"), args=config, train_dataset=pairs(inputs)), "rewards/chosen")


def dpo_precomputed(inputs, stage):
    return dpo(inputs, stage, precompute_ref_log_probs=True)


def dpo_synced(inputs, stage):
    """The reference follows the model."""
    return dpo(inputs, stage, sync_ref_model=True, ref_model_sync_steps=2)


def reward(inputs, stage):
    config = trl.RewardConfig(**arguments(inputs, stage))
    return train(trl.RewardTrainer(str(inputs / "scorer"), config, train_dataset=pairs(inputs)), "margin")


def early_letters(completions, **_):
    return [float(sum(word < "n" for word in text.split())) for text in completions]


def grpo_trainer(inputs, stage, peft_config=None, **settings):
    config = trl.GRPOConfig(
        **arguments(inputs, stage), num_generations=2, max_completion_length=4, beta=0.1, **settings
    )
    prompts = pairs(inputs).select_columns("prompt")
    return trl.GRPOTrainer(
        str(inputs / "model"), early_letters, config, prompts, prompts.select(range(8)), peft_config=peft_config
    )


def grpo(inputs, stage):
    return train(grpo_trainer(inputs, stage), "reward", "kl")


def grpo_lora(inputs, stage):
    return train(grpo_trainer(inputs, stage, LoraConfig(r=4, init_lora_weights="gaussian")), "reward", "kl")


def grpo_evaluation(inputs, stage):
    """It generates on an engine that has no optimizer."""
    metrics = grpo_trainer(inputs, stage).evaluate()
    return {key: [metrics[key]] for key in ("eval_loss", "eval_reward", "eval_entropy")}


def hooks(_, stage):
    """Whether a module's hooks hold its weight during forward: at first, without them, and with them again."""
    model, held = torch.nn.Sequential(torch.nn.Linear(4, 4)), []
    weight, forward = model[0].weight, model[0].forward
    model[0].forward = lambda x: (held.append(len(weight.ds_active_sub_modules) > 0), forward(x))[1]
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100}
    engine, *_ = deepspeed.initialize(model=model, config={"train_batch_size": 2, "zero_optimization": zero})
    with torch.no_grad():
        engine(torch.ones(4))
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            remove_hooks(engine)
            model(torch.ones(4))
            add_hooks(engine)
        engine(torch.ones(4))
    assert held == [True, False, True]
    return {"held": held}
