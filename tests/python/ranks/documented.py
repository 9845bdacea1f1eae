"""The calls of DeepSpeed's API reference, through the stand-in. See twins.py for the arguments."""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

import models
import pytest
import torch
import zerocast
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import SequentialSampler, TensorDataset
from twins import Twins, adamw, assert_near, checks_in, common_folder, config_for, run, sgd, vector

zerocast.replace_deepspeed()
import deepspeed  # noqa: E402
from deepspeed import utils  # noqa: E402
from deepspeed.profiling import flops_profiler  # noqa: E402
from deepspeed.runtime import lr_schedules  # noqa: E402
from deepspeed.utils import zero_to_fp32  # noqa: E402

BF16 = {"bf16": {"enabled": True}, "data_types": {"buffer_dtype": "bf16"}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}


def batch(step=0, rank=None):
    return models.batch_for(step, zerocast.get_rank() if rank is None else rank)


def make(stage, model=None, optimizer=sgd, **config):
    torch.manual_seed(0)
    model = model or models.Tied()
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config_for(stage, **config))[0]


def masters(engine):
    return vector(map(utils.safe_get_full_fp32_param, engine.module.parameters()))


def gradients(engine):
    return vector(map(utils.safe_get_full_grad, engine.module.parameters()))


def learn(engine, steps=1):
    for step in range(steps):
        engine.backward(engine(batch(step)))
        engine.step()
    return engine


def check_a_plain_backward_pass_trains_several_engines(stage):
    first = Twins(stage, lambda: models.Checkpointed(reentrant=True))
    second = Twins(3 - stage, accumulation=2)
    ranks = zerocast.get_world_size()
    for step in range(4):
        (first.engine.scale(first.engine(batch(step))) * second.engine(batch(step))).backward()
        for rank in range(ranks):
            ours, other = first.plain(batch(step, rank)), second.plain(batch(step, rank))
            ((ours * other.detach() + ours.detach() * other / 2) / ranks).backward()
        first.step()
        second.step()
    first.finish()
    second.finish()


def check_a_plain_backward_pass_takes_tensors_and_leaves_inputs_their_gradients(stage):
    twins = Twins(stage, lambda: nn.Sequential(models.Layer(), models.Layer()), accumulation=2)
    twins.both(lambda model: model[0].requires_grad_(False))
    for step in range(4):
        generator = torch.Generator().manual_seed(step)
        inputs, seeds = torch.randn(2, zerocast.get_world_size(), 3, models.WIDTH, generator=generator)
        mine = inputs[rank := zerocast.get_rank()].clone().requires_grad_()
        twins.model(mine).backward(seeds[rank])
        twins.plain(inputs.requires_grad_()).backward(seeds / len(seeds) / 2)
        assert_near(mine.grad, inputs.grad[rank] * len(seeds) * 2)
        twins.step()
        twins.both(lambda model: model.requires_grad_(True))
    twins.check()
    twins.engine.destroy()


def check_a_plain_backward_pass_finds_weights_that_checkpoints_hide():
    def make_model():
        model = models.Checkpointed(reentrant=True).requires_grad_(False)
        model.table.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())
        return model

    for hidden in (0, 1):  # behind a module, and behind a closure
        engines = []
        for _ in range(2):
            torch.manual_seed(0)
            (model := make_model()).layers[hidden].requires_grad_(True)
            engines.append(make(3, model, **FP16))
        engines[0].backward(engines[0](batch()))
        engines[1].scale(engines[1](batch())).backward()
        found = [utils.safe_get_full_grad(engine.module.layers[hidden].up.weight) for engine in engines]
        assert_near(*found, within=5e-3)
        for engine in engines:
            engine.destroy()


def check_every_way_to_checkpoint_computes_again_and_gives_the_plain_gradient():
    calls, ways = [], zerocast.checkpointing

    def function(x, power=2):
        calls.append(power)
        return x.sin() ** power, "no tensor"

    x, outputs = torch.arange(3.0, requires_grad=True), []
    (squared,) = ways.CheckpointFunction.apply(function, outputs, x)
    cubed, fourth = ways.checkpoint(function, x, power=3)[0], ways.non_reentrant_checkpoint(function, x, 4)[0]
    (squared + cubed + fourth).sum().backward()
    assert outputs[0] is squared and outputs[1] == "no tensor"
    assert sorted(calls) == [2, 2, 3, 3, 4, 4]
    torch.testing.assert_close(x.grad, sum(n * x.sin() ** (n - 1) for n in (2, 3, 4)) * x.cos())


def check_a_scaled_loss_gives_the_gradients_of_engine_backward(stage):
    engine, other = make(stage, **FP16), make(stage, fp16={"enabled": True, "initial_scale_power": 6})
    engine.backward(engine(batch()))
    expected = gradients(engine)

    def check(*engines):
        for its in engines:
            assert_near(gradients(its), expected, within=5e-3)
            its.zero_grad()

    check(engine)
    with pytest.raises(RuntimeError, match=re.escape("call engine.scale(loss).backward()")):
        engine(batch()).backward()
    scaled = engine.scale(loss := engine(batch()))
    assert scaled == loss * 2**8 == loss * engine.optimizer.cur_scale
    scaled.backward()
    check(engine)
    (engine.scale(engine(batch())) + other.scale(other(batch()))).backward()
    check(engine, other)
    engine.scale(engine(batch()) + other(batch())).backward()
    check(engine, other)
    cut = (output := engine(batch())).detach().requires_grad_()
    engine.scale(cut).backward()
    output.backward(cut.grad)
    check(engine)
    engine.destroy()
    other.destroy()


def check_autocast_follows_pytorchs(stage):
    class Casting(models.Tied):
        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(tokens)

    engine = make(stage, torch_autocast={"enabled": True, "dtype": "bfloat16"})
    start, by_hand, without = masters(engine), make(stage, (torch.manual_seed(0), Casting())[1]), make(stage)
    assert torch.equal(masters(learn(engine, 2)), masters(learn(by_hand, 2)))
    assert not torch.equal(masters(engine), masters(learn(without, 2)))
    halves = make(stage, torch_autocast={"enabled": True, "dtype": "float16"}, fp16={"initial_scale_power": 8})
    assert (halves.optimizer.cur_scale, halves.module.head.weight.dtype) == (256, torch.float32)
    assert_near(masters(learn(halves, 2)), masters(without), start, within=1e-2)
    halves.backward(halves(batch()) * 1e6)
    halves.step()
    assert halves.skipped_steps == 1
    for its in (engine, by_hand, without, halves):
        its.destroy()


class Dropping(models.Layer):
    """It draws from the tracker's stream, and from the device's."""

    def inner(self, x):
        with deepspeed.checkpointing.get_cuda_rng_tracker().fork():
            x = nn.functional.dropout(super().forward(x))
        return nn.functional.dropout(x)

    def forward(self, x):
        return deepspeed.checkpointing.checkpoint(self.inner, x) if self.recomputes else self.inner(x)


def check_recomputation_draws_the_same_numbers_from_the_tracker(stage):
    tracker, results = deepspeed.checkpointing.get_cuda_rng_tracker(), []
    for Dropping.recomputes, recompute in ((False, {}), (True, {}), (False, {"every_n_layers": 2})):
        engine = make(stage, (torch.manual_seed(0), models.Tied(Dropping))[1], zerocast={"recompute": recompute})
        deepspeed.checkpointing.model_parallel_cuda_manual_seed(3)
        results.append([masters(learn(engine, 2)), *tracker.get_states().values()])
        engine.destroy()
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    with pytest.raises(ValueError, match="no random state named 'other'"), tracker.fork("other"):
        pass
    with pytest.raises(ValueError, match="the seed 2721 already"):
        tracker.add("other", 2721)
    tracker.reset()


def check_the_configs_flops_profiler_counts_one_step_and_changes_nothing(stage):
    path, sizes = (
        Path((folder := tempfile.TemporaryDirectory()).name, "new", "flops.txt"),
        {"gradient_accumulation_steps": 2},
    )
    section = {"enabled": True, "profile_step": 1, "top_modules": 2, "output_file": str(path)}
    recompute = {"recompute": {"every_n_layers": 2}}
    series = {"enabled": True, "output_path": folder.name, "job_name": f"rank {zerocast.get_rank()}"}
    engine, plain = (
        make(stage, flops_profiler=section, zerocast=recompute, **sizes),
        make(stage, csv_monitor=series, **sizes),
    )
    learn(engine, 3)
    with torch.no_grad():
        engine(batch())
    assert not path.exists()
    learn(engine, 3)
    assert torch.equal(masters(engine), masters(learn(learn(plain, 3), 3)))
    assert path.exists() == Path(folder.name, series["job_name"]).exists() == (zerocast.get_rank() == 0)
    if path.exists():
        tokens = batch(2)[:, 1:].numel() + batch(0)[:, 1:].numel()
        macs = tokens * models.WIDTH * (4 * 2 * 40 + models.TOKENS)
        assert re.search(rf"Forward MACs +{flops_profiler.macs_to_string(macs)}\n", text := path.read_text())
        assert re.search(r"\n +up \(Linear\) +1 K \(\S+%\)", text) and "Step rate" in text
    assert not any(module._forward_hooks for module in engine.module.modules() if isinstance(module, nn.LayerNorm))
    with common_folder() as saved:
        engine.save_checkpoint(saved)
        plain.load_checkpoint(saved)
    engine.destroy()
    plain.destroy()
    folder.cleanup()


def check_samples_are_those_of_the_micro_batches_that_ran():
    sizes, each = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}, 2 * zerocast.get_world_size()
    engine = make(2, managed_gradient_accumulation=False, **sizes)
    for count in (1, 6):
        with engine.coalesce_grad_reduction():
            for _ in range(count - zerocast.get_rank()):
                engine.backward(engine(batch()))
        engine.allreduce_gradients()
        engine.step()
    assert engine.global_samples == 7 * each
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        engine.destroy()
        (engine := make(2, **sizes)).load_checkpoint(folder)
    assert learn(engine, 4).global_samples == 11 * each
    learn(engine).set_gradient_accumulation_boundary(True)
    assert learn(engine).global_samples == 13 * each
    engine.destroy()


def check_a_schedulers_class_does_what_the_config_does():
    warmup = {"warmup_num_steps": 3, "total_num_steps": 6}
    for name, params in {
        "WarmupLR": {"warmup_num_steps": 3, "warmup_min_lr": 1e-3},
        "WarmupDecayLR": warmup,
        "WarmupCosineLR": warmup,
        "OneCycle": {"cycle_min_lr": 1e-3, "cycle_max_lr": 1e-2, "cycle_first_step_size": 2},
        "LRRangeTest": {"lr_range_test_step_size": 2},
    }.items():
        engines = [make(1, optimizer=adamw, scheduler={"type": name, "params": params}) for _ in range(2)]
        taken, engines[1].lr_scheduler = engines[1].lr_scheduler, None  # as Lightning does
        model = (torch.manual_seed(0), models.Tied())[1]
        scheduler = getattr(lr_schedules, name)(optimizer := adamw(model.parameters()), **params)
        engines += deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config_for(1))[
            :1
        ]
        start = masters(engines[0])
        for _ in range(6):
            for engine in engines:
                learn(engine)
            taken.step()
            assert engines[0].get_lr() == engines[1].get_lr() == pytest.approx(scheduler.get_last_lr())
        assert engines[0].lr_scheduler.state_dict() == taken.state_dict() == scheduler.state_dict()
        assert_near(masters(engines[2]), masters(engines[0]), start)
        for engine in engines:
            engine.destroy()


def check_lamb_alone_is_the_runtimes():
    Twins(3, optimizer=lambda params: deepspeed.ops.lamb.FusedLamb(params, 1e-2, eps=1e-4, weight_decay=0.1)).finish()


def check_leaves_are_units():
    def units(engine):
        return [path for path in engine._planner.paths if path.startswith("layers.0")]

    for entry in ({"classes": ["models.Mixture"]}, {"names": "layers.0"}, {"name_suffixes": [".0"], "names": []}):
        config = config_for(3, zero={"leaf_module": entry})
        engine = deepspeed.initialize(model=models.Tied(models.Mixture), config=config, unit_classes=["Linear"])[0]
        assert units(engine) == ["layers.0"] and utils.z3_leaf_module(engine.module.layers[0])
        engine.destroy()
    with pytest.warns(UserWarning, match=r"leaf_module.names has \['lair'\]"):
        make(3, zero={"leaf_module": {"names": ["lair"]}}).destroy()
    twins = Twins(3).train(1)
    assert utils.set_z3_leaf_modules_by_suffix(twins.model, ["0.up", "x"], raise_if_not_found=False)[1] == ["x"]
    assert utils.unset_z3_leaf_modules(twins.model, [nn.Linear]) and not utils.get_z3_leaf_modules(twins.model)
    assert utils.set_z3_leaf_modules_by_name(twins.model, [""]) == ([twins.model], [])
    assert twins.train(1).engine._planner.paths == [""]
    with pytest.raises(ValueError, match=r"no module of the names \['lair'\]"):
        utils.set_z3_leaf_modules_by_name(twins.model, ["lair"])
    twins.finish()


def check_a_tiled_layer_is_the_plain_one():
    torch.manual_seed(0)
    plain, inputs = nn.Linear(7, 5), torch.randn(3, 7)
    tiled = deepspeed.zero.TiledLinear(7, 5, in_splits=3, out_splits=2, init_linear=plain)
    deepspeed.zero.Init(module=tiled)
    assert not any(map(models.is_whole, tiled.parameters()))
    assert all(map(deepspeed.runtime.zero.utils.is_zero_param, tiled.parameters()))
    engine, optimizer = make(3, tiled), sgd(plain.parameters())
    assert len(engine._planner.paths) == 6
    engine.backward(engine(inputs).square().mean())
    utils.safe_update_full_grad_vectorized(tiled.parameters(), lambda grad, _: 3 * grad)
    (3 * plain(inputs).square().mean()).backward()
    engine.step()
    optimizer.step()
    assert_near(engine(inputs), plain(inputs))
    engine.destroy()


def check_a_function_of_the_scripts_loads_the_module(stage):
    def all_but_the_table(src, dst):
        dst.load_state_dict({name: value for name, value in src.items() if name.startswith("layers")}, strict=False)

    engine = learn(make(stage, models.Buffered(), adamw, **BF16), 2)
    with common_folder() as folder:
        engine.save_checkpoint(folder, client_state={"epoch": 3})
        layer, table = engine.module.layers[1].up.weight, engine.module.table.weight
        saved = utils.safe_get_full_fp32_param(layer), utils.safe_get_full_optimizer_state(layer, "exp_avg")
        later = learn(engine).module.table.weight.detach().clone()
        engine.module.offsets.fill_(2)
        assert engine.load_checkpoint(folder, custom_load_fn=all_but_the_table)[1] == {"epoch": 3}
        assert torch.equal(utils.safe_get_full_fp32_param(layer), saved[0])
        assert torch.equal(utils.safe_get_full_optimizer_state(layer, "exp_avg"), saved[1])
        assert torch.equal(table, later) and engine.global_steps == 2 and (engine.module.offsets == 2).all()
        engine.destroy()
        wider = models.Tied()
        wider.table = nn.Embedding(2 * models.TOKENS, models.WIDTH)
        engine = make(stage, wider)
        assert engine.load_checkpoint(folder, load_module_only=True, custom_load_fn=all_but_the_table)[1] == {
            "epoch": 3
        }
        assert torch.equal(wider.layers[1].up.weight, saved[0])
    engine.destroy()


def check_a_checkpoint_becomes_plain_files():
    engine = learn(make(3, models.Buffered(), **BF16))
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        model = zero_to_fp32.load_state_dict_from_zero_checkpoint(models.Buffered(), folder)
        assert torch.equal(vector(model.parameters()), masters(engine))
        expected, out = model.state_dict(), folder / f"out{zerocast.get_rank()}"
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, out)
        torch.testing.assert_close(torch.load(out / "pytorch_model.bin"), expected, rtol=0, atol=0)
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, out, "10KB", safe_serialization=True)
        places = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
        files = {file: load_file(out / file) for file in places.values()}
        assert len(files) > 3 and all(sum(its.nbytes for its in file.values()) <= 10000 for file in files.values())
        torch.testing.assert_close({name: files[file][name] for name, file in places.items()}, expected, rtol=0, atol=0)
        with pytest.raises(ValueError, match="max_shard_size is 'big'"):
            zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, out, "big")
        with pytest.raises(ValueError, match="none of the names"):
            zero_to_fp32.load_state_dict_from_zero_checkpoint(nn.Linear(2, 2), folder)
    engine.destroy()


def check_loaders_share_out_the_data():
    data, config = TensorDataset(torch.arange(8)), config_for(0, train_micro_batch_size_per_gpu=2)
    engine, _, loader, _ = deepspeed.initialize(model=nn.Linear(2, 2), training_data=data, config=config)

    def drawn(loader):
        return [int(sample) for (samples,) in loader for sample in samples]

    loader.data_sampler.set_epoch(5)
    order = drawn(loader)
    assert drawn(loader) != order and sorted(sum(zerocast.all_gather(order), [])) == [*range(8)]  # noqa: RUF017
    loader.data_sampler.set_epoch(5)
    assert drawn(loader) == order
    assert drawn(engine.deepspeed_io(data, route="eval")) == [*range(zerocast.get_rank(), 8, 2)]
    assert drawn(engine.deepspeed_io(data, 3, data_sampler=SequentialSampler(data))) == [*range(8)]
    engine.destroy()


def printed_by(function, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        function(*args, **kwargs)
    return text.getvalue()


def check_the_accelerator_and_the_reports_on_memory():
    accelerator = deepspeed.get_accelerator()
    before, ones = accelerator.memory_allocated(), torch.ones(16 << 20, device=accelerator.current_device())
    assert 0.9 * ones.nbytes < accelerator.memory_allocated() - before < 2 * ones.nbytes
    assert accelerator.memory_allocated() <= accelerator.max_memory_allocated() < accelerator.total_memory()
    accelerator.manual_seed_all(5)
    state, expected = accelerator.get_rng_state(), torch.rand(2)
    accelerator.set_rng_state(state)
    with torch.profiler.profile() as profile, accelerator.stream(accelerator.Stream()):
        accelerator.range_push("ours")
        assert torch.equal(torch.rand(2), expected) and accelerator.initial_seed() == 5
        accelerator.range_pop()
    assert "ours" in {event.name for event in profile.events()} and accelerator.on_accelerator(
        accelerator.HalfTensor(1)
    )
    see = deepspeed.runtime.utils.see_memory_usage
    assert not printed_by(see, "here")
    assert printed_by(see, "here", force=True).startswith("here\nMA 0.") == (zerocast.get_rank() == 0)
    table = printed_by(deepspeed.runtime.zero.stage3.estimate_zero3_model_states_mem_needs_all_cold, 7e9, 2e8, 8)
    hosts, devices = zip(*(map(float, row) for row in re.findall(r"(\S+)GB \| +(\S+)GB", table)), strict=True)
    assert devices[0] > 14 * 7e9 / 8 / 2**30 > devices[1] > devices[2] and 0 == hosts[0] < hosts[1] < hosts[2]
    engine, devices_of = learn(make(3, optimizer=adamw)), deepspeed.runtime.zero.offload_states.get_state_devices
    assert devices_of(engine, "optim_states") == {engine.device}
    engine.destroy()


def check_errors_have_deepspeeds_types_and_name_the_scripts_calls():
    with pytest.raises(deepspeed.runtime.config.DeepSpeedConfigError, match=r"leaf_module.names is .*a list of names"):
        make(3, zero={"leaf_module": {"names": [1]}})
    with pytest.raises(deepspeed.DeepSpeedConfigError, match="must be bf16 or fp16"):
        make(3, torch_autocast={"enabled": True, "dtype": "fp32"})
    engine = make(0)
    with pytest.raises(deepspeed.runtime.zero.utils.ZeRORuntimeException, match="/zc_step/none"):
        engine.load_checkpoint("/zc_step/none", "tag")
    with pytest.raises(zerocast.ZerocastError, match=r"^engine\.set_gradient_accumulation_boundary takes"):
        engine.set_gradient_accumulation_boundary(7)
    engine.set_gradient_accumulation_boundary(None)
    with pytest.raises(ValueError, match=r"takes a scalar, not \[2\]"):
        engine.backward(engine(batch()).expand(2))
    engine.destroy()


CHECKS = checks_in(globals())
if __name__ == "__main__":
    run(CHECKS)
