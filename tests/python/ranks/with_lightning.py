"""Lightning's Trainer and Fabric. On CPU ranks, only their checks for CUDA are taken out."""

import argparse
import types

import deepspeed
import lightning
import torch
from lightning.fabric.strategies import deepspeed as fabric_strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies import deepspeed as strategies
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn
from torch.utils.data import DataLoader

ACCELERATOR = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
SETTINGS = {"reduce_bucket_size": 10000, "allgather_bucket_size": 10000, "logging_batch_size_per_gpu": 4}

if ACCELERATOR == "cpu":
    strategies.DeepSpeedStrategy.setup_environment = DDPStrategy.setup_environment
    fabric_strategies.CUDAAccelerator = lightning.fabric.accelerators.CPUAccelerator
    for module in (strategies, fabric_strategies):
        module._validate_device_index_selection = lambda devices: None
        module.argparse = types.SimpleNamespace(Namespace=lambda **_: argparse.Namespace())  # a CPU has no index


def layers(width):
    """With the same values wherever they are built."""
    net = nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))
    draws = torch.Generator().manual_seed(0)
    with deepspeed.zero.GatheredParameters(list(net.parameters()), modifier_rank=0), torch.no_grad():
        for parameter in net.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=draws, device="cpu") / 20)
    return net


def loss_of(net, batch):
    return (net(batch) - batch[:, :4]).square().mean()


class Net(lightning.LightningModule):
    def __init__(self, width=320):  # the middle layer is too large to stay whole at stage 3
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses = None, []

    def configure_model(self):
        self.net = self.net or layers(self.hparams.width)

    def training_step(self, batch):
        self.losses.append((loss := loss_of(self.net, batch)).item())
        return loss

    def validation_step(self, batch):
        self.log("validation", loss_of(self.net, batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 3e-3, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def trainer(stage, **settings):
    return lightning.Trainer(
        accelerator=ACCELERATOR,
        devices=2,
        strategy=strategies.DeepSpeedStrategy(stage=stage, **SETTINGS, **settings),
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[ModelCheckpoint("saved", "{epoch}", save_top_k=-1, enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
    )


def fit(_, stage):
    """Also validates, resumes, and makes one file of a checkpoint."""
    data, first, model, resumed = DataLoader(SAMPLES, 4), trainer(stage), Net(), Net()
    first.fit(model, data, data)
    validations = first.validate(model, data)
    if hasattr(deepspeed, "__zerocast__") or stage < 3:  # DeepSpeed's stage 3 cannot load without an optimizer
        (loaded,) = trainer(stage).validate(Net(), data, ckpt_path="saved/epoch=1.ckpt")
        assert loaded == validations[0], (loaded, validations)
    trainer(stage).fit(resumed, data, data, ckpt_path="saved/epoch=0.ckpt")
    convert_zero_checkpoint_to_fp32_state_dict("saved/epoch=1.ckpt", file := f"whole-{first.global_rank}.pt")
    whole = torch.load(file, weights_only=False)
    return {
        "loss": model.losses,
        "resumed": resumed.losses,
        "validation": [result["validation"] for result in validations],
        "weights": [x for _, value in sorted(whole["state_dict"].items()) for x in value.flatten()[::997].tolist()],
        "stored": [whole["global_step"], whole["hyper_parameters"]["width"]],
    }


def fit_configured(inputs, stage):
    """The config names the optimizer and the scheduler."""
    config = {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000},
        "zero_allow_untested_optimizer": True,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "eps": 1e-4, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3, "warmup_max_lr": 5e-3}},
    }
    config["scheduler"]["params"]["warmup_num_steps"] = 5
    data, model, resumed = DataLoader(SAMPLES, 4), Net(), Net()
    trainer(stage, config=dict(config)).fit(model, data, data)
    trainer(stage, config=dict(config)).fit(resumed, data, data, ckpt_path="saved/epoch=0.ckpt")
    return {"loss": model.losses, "resumed": resumed.losses}


def fabric(_, stage):
    losses = []
    for resumes in (False, True):
        strategy = fabric_strategies.DeepSpeedStrategy(stage=stage, **SETTINGS)
        (fabric := lightning.Fabric(accelerator=ACCELERATOR, devices=2, strategy=strategy)).launch()
        with fabric.init_module():
            net = layers(320)
        net, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters(), 3e-3, eps=1e-4))
        state = {"model": net, "optimizer": optimizer, "step": 0}
        if resumes:
            fabric.load("saved", state)
        for batch in SAMPLES.view(4, 2, 4, 16)[state["step"] :, fabric.global_rank]:
            fabric.backward(loss := loss_of(net, fabric.to_device(batch)))
            optimizer.step()
            losses.append(loss.item())
            state["step"] += 1
            if state["step"] == 2:
                fabric.save("saved", state)
    return {"loss": losses[:4], "resumed": losses[4:]}
