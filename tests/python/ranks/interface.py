"""The package's calls, on two ranks. Rank 0 prints the name of each check that passed."""

import argparse
import functools
import gc
import math
import os
import subprocess
import tempfile
from pathlib import Path

import models
import pytest
import torch
import zerocast
from safetensors.torch import load_file
from torch import nn
from twins import checks_in, common_folder, run
from zerocast import utils
from zerocast.allocator import return_freed_memory
from zerocast.units import find_layers
from zerocast.zero import GatheredParameters, ZeroParamStatus

ADAM = {"optimizer": {"type": "AdamW"}}
SHARDED = {"zero_optimization": {"stage": 3, "param_persistence_threshold": 0}}


def make(config, model=None, **arguments):
    torch.manual_seed(0)
    return zerocast.initialize(model=model or models.Tied(), config=config, **arguments)[0]


def learn(engine, step=0):
    engine.backward(engine(models.batch_for(step, engine.global_rank)))
    engine.step()


def check_counters_and_batch_calls():
    schedule = {
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": 1, "warmup_num_steps": 2, "warmup_type": "linear"},
        }
    }
    config = ADAM | schedule | {"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_optimization": True}
    engine, optimizer, loader, scheduler = zerocast.initialize(
        model=models.Tied(), config=config, training_data=range(12)
    )
    assert (engine.zero_optimization_stage(), engine.config["train_micro_batch_size_per_gpu"]) == (1, 2)
    assert sorted(torch.cat(zerocast.all_gather(torch.cat(list(loader)))).tolist()) == list(range(12))
    seen = []
    for step in range(4):
        boundary = engine.is_gradient_accumulation_boundary()
        learn(engine, step)
        seen.append((boundary, engine.was_step_applied(), engine.global_steps))
    assert seen == [(False, False, 0), (True, True, 1), (False, False, 1), (True, True, 2)]
    assert engine.get_lr() == scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.5]
    assert engine.global_samples == 16 and engine.get_global_grad_norm() > 0
    engine.set_train_batch_size(12)
    engine.set_train_micro_batch_size(1)
    assert (engine.gradient_accumulation_steps(), engine.train_batch_size()) == (3, 6)
    engine.set_gradient_accumulation_boundary(True)
    learn(engine)
    assert engine.global_steps == 3


def check_no_sync_and_zero_grad():
    config = ADAM | {
        "gradient_accumulation_steps": 2,
        "managed_gradient_accumulation": False,
        "zero_optimization": True,
    }
    engine, twin = make(config), make(config)
    twin.backward(twin(models.batch_for(9, 0)))
    twin.zero_grad()
    twin.backward(twin(models.batch_for(1, 0)))
    with engine.no_sync():
        engine.backward(engine(models.batch_for(1, 0)))
        assert engine._state.describe().reductions == 0
        with pytest.raises(RuntimeError, match="inside no_sync"):
            engine.step()
    learn(engine)
    learn(twin)
    assert engine.get_global_grad_norm() == pytest.approx(twin.get_global_grad_norm())


def check_whole_and_local_values():
    engine = make(
        SHARDED | {"optimizer": {"type": "Adam"}, "fp16": {"enabled": True, "loss_scale": 8}, "gradient_clipping": 0}
    )
    weight, rank = engine.module.layers[0].up.weight, engine.global_rank
    assert (weight.shape, weight.ds_status, weight.ds_shape) == ((40, 24), ZeroParamStatus.NOT_AVAILABLE, (40, 24))
    assert len({value.ds_id for value in engine.parameters()}) == len(list(engine.parameters()))
    with GatheredParameters(weight, modifier_rank=1):
        weight.data.fill_(rank)
    with GatheredParameters([weight]):
        assert weight.dtype == torch.float16 and weight.ds_status == ZeroParamStatus.AVAILABLE
    assert utils.safe_get_full_fp32_param(weight).eq(1).all()
    utils.safe_set_local_fp32_param(weight, torch.full([480], rank / 8))
    assert (
        utils.safe_get_full_fp32_param(weight).sum() == 60
        and utils.safe_get_local_fp32_param(weight).eq(rank / 8).all()
    )
    engine.backward(engine(models.batch_for(0, rank)))
    assert utils.safe_get_full_grad(weight).abs().sum() > 0
    utils.safe_set_full_grad(weight, torch.full([40, 24], 5.0))
    engine.step()
    assert torch.allclose(utils.safe_get_full_optimizer_state(weight, "exp_avg"), torch.tensor(0.5))


def check_init_shards_while_building():
    class Big(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20)))
            self.most_whole = 0
            for layer in self.layers:
                nn.init.normal_(layer.weight, std=0.1)
                layer.bias.data.fill_(0.25)
                whole = sum(map(models.is_whole, self.parameters()))
                self.most_whole = max(self.most_whole, whole)

    torch.manual_seed(0)
    expected = Big()
    torch.manual_seed(zerocast.get_rank())
    with zerocast.zero.Init():
        model = Big()
    assert model.most_whole <= 4 and not any(map(models.is_whole, model.parameters()))
    make(SHARDED, model)
    assert all(map(torch.equal, map(utils.safe_get_full_fp32_param, model.parameters()), expected.parameters()))


def check_generate_on_one_rank():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=50, initializer_range=0.5)).eval()
    options = {"inputs": torch.tensor([[1, 2, 3]]), "max_new_tokens": 9, "pad_token_id": 0}
    expected = model.generate(**options)
    engine = make(SHARDED | ADAM, model)
    if engine.global_rank == 1:
        with torch.inference_mode():
            assert torch.equal(engine.generate(**options), expected)
    engine.backward(engine(expected, labels=expected).loss)
    engine.step()
    assert engine.was_step_applied()


def check_backward_holds_few_units():
    for model in (models.Tied(), models.Checkpointed(True), models.Checkpointed(False)):
        engine, whole = make(SHARDED | ADAM, model), []
        model.layers[0].up.weight.register_hook(
            lambda _, m=model, w=whole: w.append([models.is_whole(layer.up.weight) for layer in m.layers])
        )
        learn(engine)
        assert whole[0][:3] == [True, False, False]


def check_frozen_weights_and_buffers():
    assert make(ADAM, models.lora()).memory()["optimizer"] < 0.5 * make(ADAM).memory()["optimizer"]
    fairscale = {"fsdp": {"compute_dtype": "bfloat16", "buffer_dtype": "float16"}, "oss": {"optimizer": "AdamW"}}
    model = models.Tied()
    model.register_buffer("seen", torch.zeros(3))
    engine = make(fairscale, model)
    model.seen.fill_(engine.global_rank + 1)
    learn(engine)
    assert model.seen.dtype == torch.float16 and model.seen.eq(1).all() and model.head.weight.dtype == torch.bfloat16
    as_fairscale = fairscale | {"fsdp": {"compute_dtype": "bfloat16"}}
    for config, kept in ((ADAM | {"bf16": {"enabled": True}}, torch.float32), (as_fairscale, torch.bfloat16)):
        model = nn.Sequential(nn.BatchNorm1d(3))
        model.register_buffer("frequencies", torch.rand(3))
        make(config, model)(torch.rand(2, 3).bfloat16())
        assert model.frequencies.dtype == kept


def check_deepspeeds_optimizer_classes_are_fused():
    results = []
    for kind in (torch.optim.AdamW, zerocast.ops.adam.FusedAdam, zerocast.ops.adam.DeepSpeedCPUAdam):
        engine = make({}, optimizer=functools.partial(kind, weight_decay=0.1))
        learn(engine)
        results.append(weights_of(engine))
        assert engine.config["optimizer"]["type"].startswith("Adam") and engine.optimizer.overflow is False
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


class Borrower(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) @ self.lender[0].weight


def check_leaves_and_external_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), Borrower(4, 4))
    model[2].lender, inputs = [model[0]], torch.ones(4)
    zerocast.zero.register_external_parameter(model[2], model[0].weight)
    assert list(find_layers(model, ())[""]) == ["0.weight"]
    expected = zerocast.all_gather(model(inputs))[0]
    assert torch.equal(make(SHARDED, model)(inputs), expected)

    model = models.Tied(models.Mixture)
    apart = find_layers(model, ["Linear"])
    assert len(utils.set_z3_leaf_modules(model, [models.Mixture])) == len(model.layers)
    assert len(find_layers(model, ["Linear"])) <= len(model.layers) + 1 < len(apart)
    with pytest.raises(ValueError, match="no module of"):
        utils.set_z3_leaf_modules(model, ["Lair"])


def check_a_sharded_model_outlives_its_engine():
    engine = make(SHARDED | ADAM)
    learn(engine)
    expected = weights_of(engine)
    engine.destroy()
    assert not models.is_whole(engine.module.layers[0].up.weight)
    with pytest.raises(RuntimeError, match="has been destroyed"):
        learn(engine)
    assert torch.equal(weights_of(make(SHARDED | ADAM, engine.module)), expected)


def check_collectives():
    rank = zerocast.get_rank()
    zerocast.barrier()
    assert zerocast.sync_tensor(torch.tensor([rank + 1.0]), "mean") == 1.5
    assert zerocast.sync_tensor(torch.tensor(rank + 1), "sum") == 3
    assert zerocast.all_gather({"rank": [rank] * rank}) == [{"rank": []}, {"rank": [1]}]


def check_refusals_lose_nothing():
    model = models.Tied()
    for optimizer in (torch.optim.LBFGS, torch.optim.SparseAdam):
        with pytest.raises(ValueError, match=f"{optimizer.__name__} cannot be sharded"):
            make({}, model, optimizer=optimizer(model.parameters()))
    with pytest.raises(zerocast.ZerocastError, match="stage is 5; it must be"):
        make({"zero_optimization": {"stage": 5}}, model)
    with pytest.raises(zerocast.ZerocastError, match="memory_limit"):
        make({"zerocast": {"memory_limit": 1}}, model)
    with pytest.raises(zerocast.ZerocastError, match="models differ"):
        make({}, nn.Linear(2, 2 + zerocast.get_rank()))
    with pytest.raises(ValueError, match="no such module"):
        make({}, model, unit_classes=["Lair"])
    flags = zerocast.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed_config", "zero2"])
    engine, *_ = zerocast.initialize(flags, model, torch.optim.SGD)
    weights = model.state_dict()
    expected = weights["head.weight"].clone()
    engine.destroy()
    assert torch.equal(model.head.weight, expected) and expected.numel()
    assert not hasattr(torch.UntypedStorage, "_swap_data_ptr_") or torch.equal(weights["head.weight"], expected)


def weights_of(engine):
    return torch.cat([utils.safe_get_full_fp32_param(value).flatten() for value in engine.module.parameters()])


def check_offload_changes_nothing():
    disk = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
    offloaded = SHARDED["zero_optimization"] | {"offload_optimizer": disk, "offload_param": disk | {"max_in_cpu": 0}}
    results = []
    for config in (SHARDED | ADAM, {"zero_optimization": offloaded} | ADAM, {"zero_optimization": {"stage": 2}} | ADAM):
        torch.manual_seed(0)
        with zerocast.zero.Init(config_dict_or_path=config):
            model = models.Tied()
        on_disk = "offload_param" in config["zero_optimization"]
        assert bool(model.table.weight._zerocast_placement.home.file) == on_disk
        engine = make(config, model)
        assert bool(engine.memory()["on_disk"]) == on_disk
        for step, kind in enumerate([*zerocast.OffloadStateTypeEnum, None]):
            learn(engine, step)
            if not results:
                continue
            engine.optimizer.offload_states(kind and [kind], non_blocking=step % 2 == 0)
            engine.optimizer.empty_partition_cache()
            with pytest.raises(RuntimeError, match="call reload_states"):
                learn(engine) if kind in (None, "lp_params") else engine.step()
            engine.reload_states(non_blocking=step % 2 == 0)
        results.append(weights_of(engine))
        engine.destroy()
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


class Normed(models.Tied):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)

    def body(self, x, tokens):
        return super().body(self.norm(x), tokens)


def check_a_checkpoint_resumes_exactly():
    def build(kind, config, seed):
        torch.manual_seed(seed)
        model = Normed()
        optimizer = kind(zerocast.decay_groups(model, 0.1), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4])
        return zerocast.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]

    client = {"rank": zerocast.get_rank(), 3: (b"x", {1.5, math.inf}), "flags": argparse.Namespace(path=Path("a"))}
    background = {"zero_optimization": {"stage": 1}, "zerocast": {"checkpoint": {"background": True}}}
    for kind in (torch.optim.AdamW, torch.optim.NAdam, functools.partial(torch.optim.Adam, amsgrad=True)):
        with common_folder() as folder:
            first, second = build(kind, background, 0), build(kind, SHARDED, 1)
            for step in range(6):
                if step == 3:
                    first.save_checkpoint(folder, client_state=client | {"random": torch.get_rng_state()})
                learn(first, step)
            first.wait_for_checkpoint()
            path, loaded = second.load_checkpoint(folder)
            assert torch.equal(loaded.pop("random"), torch.get_rng_state())
            assert (path, loaded, second.global_steps) == (f"{folder}/global_step3", client, 3)
            for step in range(3, 6):
                learn(second, step)
            assert torch.allclose(weights_of(first), weights_of(second), rtol=0, atol=1e-7)
            assert torch.allclose(first.module.norm.running_var, second.module.norm.running_var)
            assert (second.get_lr(), second.module.norm.num_batches_tracked) == (first.get_lr(), 6)
            first.destroy()
            second.destroy()


def check_two_writers_of_one_file_of_whole_weights_do_not_mix():
    engine, save, parts = make(ADAM), torch.save, []
    with common_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "save", lambda weights, file: parts.append(file.name) or save(weights, file))
        assert engine.save_16bit_model(folder) and engine.save_16bit_model(folder)
        assert len(set(parts)) == (0 if engine.global_rank else 2)
        assert os.listdir(folder) == ["pytorch_model.bin"]


def check_whole_weights_load_in_plain_pytorch():
    gathers = SHARDED["zero_optimization"] | {"gather_16bit_weights_on_model_save": True}
    engine = make(SHARDED | ADAM | {"zero_optimization": gathers}, Normed())
    learn(engine)
    with common_folder() as folder:
        with pytest.warns(UserWarning, match="nothing was loaded"):
            assert engine.load_checkpoint(folder) == (None, None)
        with pytest.raises((TypeError, ValueError), match="only a pickle" if engine.global_rank else "another rank"):
            engine.save_checkpoint(folder, client_state={"code": print} if engine.global_rank else {})
        with pytest.warns(UserWarning, match="nothing was saved"):
            assert not make(SHARDED | ADAM).save_16bit_model(folder)
        assert (
            engine.save_checkpoint(folder, 7)
            and engine.save_16bit_model(folder)
            and engine.save_16bit_model(folder, "a.safetensors")
        )
        exported = folder / f"{engine.global_rank}.safetensors"
        subprocess.run(
            [Path(__file__).parents[3] / "build" / "zerocast", "checkpoint", "export", folder, exported], check=True
        )
        for weights in (
            torch.load(folder / "pytorch_model.bin"),
            load_file(folder / "a.safetensors"),
            load_file(exported),
        ):
            (plain := Normed()).load_state_dict(weights, strict=True)
            assert torch.equal(nn.utils.parameters_to_vector(plain.parameters()), weights_of(engine))
        other = make(ADAM, Normed())
        other.load_checkpoint(folder, load_module_only=True)
        assert torch.equal(weights_of(other), weights_of(engine)) and other.global_steps == 0
        assert not utils.safe_get_full_optimizer_state(other.module.table.weight, "exp_avg").any()


def proportional_mib():
    zerocast.barrier()
    return int(Path("/proc/self/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024


def check_offloaded_memory_is_given_back():
    engine = make(ADAM | {"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, nn.Linear(4096, 2048))
    held = sum(engine.memory()[kind] for kind in ("parameters", "gradients", "optimizer", "buffers")) / 2**20
    expected, before = engine.module.weight.clone(), proportional_mib()
    engine.offload_states()
    assert before - proportional_mib() > 0.95 * held > 50
    assert engine.memory()["on_disk"] and not models.is_whole(engine.module.weight)
    module = engine.module
    engine.destroy()
    assert torch.equal(module.weight, expected)


def check_fifty_engines_leak_nothing():
    marks = []
    for _ in range(2):
        for _ in range(50):
            engine = make(SHARDED | ADAM)
            learn(engine)
            engine.destroy()
        gc.collect()
        return_freed_memory()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        marks.append((len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages))
    assert marks[1][:2] == marks[0][:2] and marks[1][2] - marks[0][2] < 256, marks


CHECKS = checks_in(globals())

if __name__ == "__main__":
    run(CHECKS)
