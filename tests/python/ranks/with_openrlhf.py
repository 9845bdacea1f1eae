"""OpenRLHF's commands, and the calls of its PPO actors, which themselves need vLLM. It trains only in 16 bits."""

import runpy
import sys
from unittest import mock

import torch
import transformers.modeling_utils  # noqa: F401  (it must not find the flash_attn below)
from framework_inputs import EPS, STEPS, pretending_installed, saved_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed import device_mesh

with pretending_installed("flash_attn", "flash_attn.bert_padding", "flash_attn.utils.distributed"):
    import openrlhf.models  # noqa: F401

if not torch.cuda.is_available():  # it names CUDA wherever it means the rank's device
    torch.cuda.set_device = lambda _: None
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: "cpu"
    make_mesh = device_mesh.init_device_mesh
    device_mesh.init_device_mesh = lambda _, *args, **kwargs: make_mesh("cpu", *args, **kwargs)


def run(command, inputs, stage, key, *flags):
    settings = {
        "model.model_name_or_path": inputs / "model",
        "data.dataset": inputs / "pairs.jsonl",
        "data.max_len": 32,
        "ds.zero_stage": stage,
        "ds.attn_implementation": "eager",
        "train.micro_batch_size": 2,
        "train.batch_size": 32 // STEPS,
        "train.max_epochs": 1,
        "adam.lr": 3e-3,
        "adam.eps": EPS,
        "ckpt.output_dir": "out",
        "ckpt.path": "saved",
        "ckpt.save_steps": 3,
        "logger.tensorboard_dir": "logs",
        "logger.wandb.run_name": "run",
    }
    with mock.patch.object(sys, "argv", [command, *(f"--{key}={value}" for key, value in settings.items()), *flags]):
        runpy.run_module(f"openrlhf.cli.{command}", run_name="__main__")
    if torch.distributed.get_rank():
        return {}
    return {"loss": [event.value for event in EventAccumulator("logs/run").Reload().Scalars(f"train/{key}")]}


def sft(inputs, stage):
    """The second run resumes before the last step."""
    flags = ["--data.input_key=prompt", "--data.output_key=chosen"]
    first = run("train_sft", inputs, stage, "loss_mean", *flags) | saved_weights("out")
    second = run("train_sft", inputs, stage, "loss_mean", *flags, "--ckpt.load_enable")
    return first | {"resumed": second.get("loss", [])[STEPS:]}


def dpo(inputs, stage):
    return run("train_dpo", inputs, stage, "loss_mean", "--data.prompt_key=prompt") | saved_weights("out")


def reward(inputs, stage):
    return run(
        "train_rm", inputs, stage, "loss_mean", "--data.prompt_key=prompt", f"--eval.dataset={inputs / 'pairs.jsonl'}"
    )


def phases(inputs, stage):
    """After every step it does what an actor does between PPO's phases."""
    import deepspeed
    from openrlhf.utils.deepspeed import DeepspeedStrategy
    from openrlhf.utils.deepspeed.deepspeed_utils import offload_deepspeed_states, reload_deepspeed_states

    step, sent = DeepspeedStrategy.optimizer_step, []

    def step_and_pause(strategy, optimizer, actor, *args):
        step(strategy, optimizer, actor, *args)
        if (engine := actor.model).was_step_applied():
            offload_deepspeed_states(engine)
            for parameter in engine.module.parameters():
                with deepspeed.zero.GatheredParameters([parameter], enabled=stage == 3):
                    assert parameter.data.shape == (parameter.ds_shape if stage == 3 else parameter.shape)
                    sent.append(parameter.data.float().norm().item())
            reload_deepspeed_states(engine)

    with mock.patch.object(DeepspeedStrategy, "optimizer_step", step_and_pause):
        figures = run("train_sft", inputs, stage, "loss_mean", "--data.input_key=prompt", "--data.output_key=chosen")
    return figures | {"sent": sent}
