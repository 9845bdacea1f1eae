"""Edits of weights, and the types that tensors keep."""

import copy
import io
import tempfile

import models
import pytest
import torch
import torch.distributed as dist
import zerocast
from torch import nn
from twins import Twins, adamw, checks_in, common_folder, config_for, run, vector
from zerocast import _library, planning
from zerocast.utils import safe_get_full_fp32_param
from zerocast.zero import GatheredParameters

SIXTEEN_BITS = {"bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": {"enabled": True, "loss_scale": 8}}}


def up(model):
    return model.layers[1].up.weight


def assign(model):
    up(model).data = up(model).data * 0.5


def exchange(model):
    first, second = up(model), model.layers[2].up.weight
    first.data, second.data = second.data, first.data


def by_collective(model):
    if type(up(model)) is nn.Parameter:
        up(model).mul_(zerocast.get_world_size())
    else:
        dist.all_reduce(up(model).data)


EDITS = [
    lambda model: up(model).mul_(0.5),
    lambda model: up(model).data.add_(0.01),
    lambda model: up(model).detach()[3:5].zero_(),
    lambda model: up(model).t()[2].fill_(0.25),
    lambda model: up(model).data.view(-1).__setitem__(slice(7), 0.125),
    lambda model: torch.mul(model.layers[0].up.weight, 2, out=up(model)),
    lambda model: torch._foreach_mul_(list(model.parameters()), 0.75),
    lambda model: nn.init.eye_(up(model)),
    assign,
    exchange,
    by_collective,
    lambda model: model.load_state_dict({name: value * 0.5 for name, value in model.state_dict().items()}),
    lambda model: nn.utils.vector_to_parameters(vector(model.parameters()).to(up(model).dtype) / 2, model.parameters()),
]


def check_every_kind_of_edit_lasts(stage):
    twins = Twins(stage, optimizer=adamw).train(1)
    for edit in [*EDITS, lambda model: model.half().float()]:
        twins.both(lambda model: model.load_state_dict(twins.start))
        twins.both(edit)
        twins.train(1).check()
    twins.finish()


def check_edits_reach_the_masters_and_the_checkpoint_in_16_bits(stage):
    for precision in SIXTEEN_BITS.values():
        engine, other = (Twins(stage, optimizer=adamw, **precision).engine for _ in range(2))
        engine.backward(engine(models.batch_for(0, engine.global_rank)))
        engine.step()
        for edit in EDITS:
            masters = [safe_get_full_fp32_param(value) for value in engine.parameters()]
            before = copy.deepcopy(engine.module)
            with torch.no_grad():
                edit(engine.module)
                edit(after := copy.deepcopy(before))
            assert torch.equal(engine(models.batch_for(0, 0)), after(models.batch_for(0, 0)))
            expected = [
                torch.where(old.view(torch.int16) == new.view(torch.int16), master, new.float())
                for old, new, master in zip(before.parameters(), after.parameters(), masters, strict=True)
            ]
            if edit in (EDITS[2], assign):
                with common_folder() as folder:
                    engine.save_checkpoint(folder)
                    other.load_checkpoint(folder)
                assert torch.equal(vector(map(safe_get_full_fp32_param, other.parameters())), vector(expected))
            assert torch.equal(vector(map(safe_get_full_fp32_param, engine.parameters())), vector(expected))
        engine.destroy()
        other.destroy()


def check_one_rank_may_swap_weights_and_restore_them(stage):
    engine = Twins(stage, optimizer=adamw, **SIXTEEN_BITS["bf16"]).engine
    engine.backward(engine(models.batch_for(0, engine.global_rank)))
    engine.step()
    masters = vector(map(safe_get_full_fp32_param, engine.parameters()))
    assert not torch.equal(masters, masters.bfloat16().float())
    if engine.global_rank == 0:
        backups = [value.data for value in engine.parameters()]
        for value in engine.parameters():
            value.data = torch.zeros_like(value)
        assert engine(models.batch_for(0, 0)).item() == pytest.approx(torch.tensor(models.TOKENS).log())
        for value, backup in zip(engine.parameters(), backups, strict=True):
            value.data = backup
    dist.barrier()
    assert torch.equal(vector(map(safe_get_full_fp32_param, engine.parameters())), masters)
    engine.destroy()


def check_a_backup_outlasts_a_step_on_other_data(stage):
    twins = Twins(stage).train(1)
    backups = twins.both(lambda model: up(model).data)
    twins.both(assign)
    twins.train(1)
    for model, backup in zip((twins.model, twins.plain), backups, strict=True):
        up(model).data = backup
    twins.finish()


def check_views_follow_updates_and_carry_edits(stage):
    twins = Twins(stage)
    views, states = twins.both(lambda model: up(model).data.t()), twins.both(lambda model: model.state_dict())
    twins.train()
    torch.testing.assert_close(*views)
    torch.testing.assert_close(*states)
    with torch.no_grad():
        for view, state in zip(views, states, strict=True):
            view.mul_(0.5)
            state["layers.0.down.bias"].add_(1)
    twins.finish()


def check_ranks_edit_in_turns(stage):
    twins = Twins(stage).train(1)
    for turn in range(zerocast.get_world_size()):
        if turn == zerocast.get_rank():
            up(twins.model).data.mul_(0.5)
        dist.barrier()
    up(twins.plain).data.mul_(0.5)
    twins.finish()


def check_ranks_that_edit_differently_are_told(stage):
    twins = Twins(stage).train(1)
    if zerocast.get_rank() == 1:
        up(twins.model).data[0, 0] = 7
    with pytest.raises(RuntimeError, match=r"ranks 0 and 1 have edited layers.1.up.weight differently.*modifier_rank"):
        safe_get_full_fp32_param(up(twins.model))
    with GatheredParameters(up(twins.model), modifier_rank=1):
        pass
    up(twins.plain).data[0, 0] = 7
    twins.finish()


def check_edits_in_gathered_parameters(stage):
    twins = Twins(stage).train(1)
    with GatheredParameters(up(twins.model)):
        twins.both(lambda model: up(model).mul_(2))
    with GatheredParameters(twins.model.parameters(), modifier_rank=1):
        twins.model.table.weight.data.mul_(0.5 * zerocast.get_rank())
    twins.plain.table.weight.data.mul_(0.5)
    with GatheredParameters(twins.model.parameters()):
        twins.train(1)
        torch.testing.assert_close(up(twins.model), up(twins.plain))
    twins.finish()


class Taught(models.Tied):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layers[0]).requires_grad_(False)

    def body(self, x, tokens):
        return super().body(self.teacher(x), tokens)

    def learn(self):
        with torch.no_grad():
            self.teacher.up.weight.lerp_(self.layers[1].up.weight, 0.25)


def check_an_edit_in_forward_lasts(stage):
    twins = Twins(stage, Taught)
    twins.model.teacher.register_forward_pre_hook(lambda *_: twins.model.learn())
    for _ in range(3):
        twins.plain.learn()
        twins.train(1)
    twins.check()
    twins.engine.destroy()


def check_edits_while_building_last(stage):
    def build():
        model = models.Tied()
        for number, layer in enumerate(model.layers):
            with GatheredParameters(layer.up.weight, modifier_rank=0):
                if zerocast.get_rank() == 0 or not hasattr(layer.up.weight, "ds_id"):
                    layer.up.weight.data[number:] *= 2
            with GatheredParameters(layer.down.weight), torch.no_grad():
                layer.down.weight[:4].fill_(0.25)
        return model

    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(0)
    with zerocast.zero.Init():
        model = build()
    for each in (model, plain):
        each.table.weight.data.mul_(3)
    engine = zerocast.initialize(model=model, optimizer=adamw, config=config_for(stage))[0]
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    engine.destroy()


def check_a_step_without_edits_reads_no_weights(stage):
    twins, calls = Twins(stage), []
    held = twins.model.state_dict()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tensors_read", "tensors_write", "tensor_read", "tensor_write", "broadcast", "device_broadcast"):
            patch.setattr(_library.call, name, lambda *_, name=name: calls.append(name))
        patch.setattr(zerocast.edits, "agree", lambda *_: calls.append("agree"))
        for _ in range(3):
            assert up(twins.model).data.norm() + held["head.weight"].norm() > 0
            twins.train(1)
    assert not calls
    twins.finish()


def check_a_loop_over_sharded_weights_holds_few():
    twins, most = Twins(3), 0
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(planning, "MOST_EDITED_BYTES", 4000)
        for value in (*twins.model.parameters(), *twins.plain.parameters()):
            value.clamp_(-0.1, 0.1)
            most = max(most, sum(its._zerocast_placement.edited * its.nbytes for its in twins.model.parameters()))
    assert 0 < most <= 4000
    twins.finish()


def check_an_edit_of_quantized_weights_is_exact_or_refused():
    twins = Twins(3, zero={"zero_quantized_weights": True})
    with pytest.raises(RuntimeError, match=r"layers.1.up.weight was edited.*GatheredParameters"), torch.no_grad():
        up(twins.model).mul_(2)
    with GatheredParameters(up(twins.model)):
        twins.both(lambda model: up(model).mul_(2))
    assert torch.equal(safe_get_full_fp32_param(up(twins.model)), up(twins.plain))
    twins.engine.destroy()


def check_two_parameters_on_one_memory_are_refused(stage):
    twins = Twins(stage)
    twins.model.layers[2].up.weight.data = up(twins.model).data
    with pytest.raises(ValueError, match=r"layers.1.up.weight and layers.2.up.weight are two parameters"):
        twins.train(1)
    twins.model.layers[2].up.weight.data = up(twins.model).data.clone()
    twins.engine.destroy()


def check_swapping_a_parameter_away_is_refused(stage):
    twins = Twins(stage)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with pytest.raises(RuntimeError, match=r"(?s)table.weight.*Cannot swap"):
            twins.model.load_state_dict(twins.start)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    twins.finish()


def check_a_parameter_may_be_made_from_another(stage):
    def build():
        torch.manual_seed(0)
        model = models.Tied()
        nn.utils.parametrizations.weight_norm(model.layers[0].up)
        return model

    with zerocast.zero.Init():
        model = build()
    engine = zerocast.initialize(model=model, optimizer=adamw, config=config_for(stage))[0]
    nn.utils.parametrizations.weight_norm(model.layers[1].up)
    batch, before = models.batch_for(0, 0), up(model).clone()
    torch.testing.assert_close(loss := engine(batch), build()(batch))
    engine.backward(loss)
    engine.step()
    assert (up(model) != before).all()
    engine.destroy()


def check_copies_of_the_model_are_its_own(stage):
    twins = Twins(stage, zerocast={"recompute": {"layers": [1]}}).train(1)
    torch.save(twins.model, file := io.BytesIO())
    assert stage == 3 or b"zerocast.p" not in file.getvalue()
    copies = [copy.deepcopy(twins.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = twins.plain(models.batch_for(0, 0))
    twins.train(1)
    for each in copies:
        assert type(up(each)) is nn.Parameter and each.head.weight is each.table.weight
        torch.testing.assert_close(loss := each(models.batch_for(0, 0)), expected)
        loss.backward()
        each.zero_grad()
        assert up(each).grad is None
    twins.finish()


def check_frozen_tensors_keep_every_bit(stage):
    bits = torch.arange(1 << 16).to(torch.int16)
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):

        def build(values, dtype=dtype):
            model = models.Tied()
            model.layers[0].codes = nn.Parameter(values.clone().view(dtype), requires_grad=False)
            return model

        engines = [Twins(stage, lambda v=v: build(v), **SIXTEEN_BITS[name]).engine for v in (bits, bits * 0)]
        engines[0].optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        engines[1].optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        with common_folder() as folder:
            engines[0].save_checkpoint(folder)
            engines[1].load_checkpoint(folder)
        for engine in engines:
            assert torch.equal(engine.layers[0].codes.view(torch.int16), bits)
            engine.destroy()
            assert torch.equal(engine.layers[0].codes.view(torch.int16), bits)


class WideNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


class Mixed(models.Tied):
    _keep_in_fp32_modules, _keep_in_fp32_modules_strict = ["1.norm"], ["layers.*2.norm"]

    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.norm = WideNorm(models.WIDTH)
            nn.init.normal_(layer.norm.weight, 1, 0.1)


def check_modules_stay_in_fp32(stage):
    disk = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
    offloads = [{"offload_optimizer": disk, "offload_param": disk | {"max_in_cpu": 0}}] * (stage == 3)
    for (name, precision), zero in [
        *((pair, {}) for pair in SIXTEEN_BITS.items()),
        *zip(SIXTEEN_BITS.items(), offloads, strict=False),
    ]:
        twins = Twins(stage, Mixed, zero=zero, **precision)
        wide = [number for number, layer in enumerate(twins.model.layers) if layer.norm.weight.dtype == torch.float32]
        assert wide == ([2] if name == "bf16" else [1, 2]) and up(twins.model).dtype != torch.float32
        assert torch.equal(twins.model.layers[2].norm.weight, twins.plain.layers[2].norm.weight)
        twins.train(3).check(within=0.1)
        ours, plain = twins.both(lambda model, t=twins: model.layers[2].norm.weight - t.start["layers.2.norm.weight"])
        assert (ours - plain).norm() < 0.05 * plain.norm()
        twins.engine.destroy()


def check_without_a_16_bit_config_types_are_kept(stage):
    class Narrow(models.Layer):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(models.WIDTH, models.WIDTH).bfloat16().requires_grad_(False)
            self.phase = nn.Parameter(torch.randn(1, dtype=torch.complex128), requires_grad=False)

        def forward(self, x):
            return super().forward(x) + self.base(x.detach().bfloat16().round()) * self.phase.abs().float()

    twins = Twins(stage, lambda: models.Tied(Narrow)).train()
    assert [value.dtype for value in twins.model.parameters()] == [value.dtype for value in twins.plain.parameters()]
    torch.testing.assert_close(twins.model.state_dict(), twins.plain.state_dict())
    twins.engine.destroy()


def check_buffers_are_each_ranks_own_unless_asked(stage):
    for asked in (False, True):
        model = models.Buffered()
        model.offsets.fill_(zerocast.get_rank())
        config = config_for(stage, zerocast={"broadcast_buffers": asked})
        engine = zerocast.initialize(model=model, optimizer=adamw, config=config)[0]
        assert model.offsets.eq(0 if asked else zerocast.get_rank()).all()
        engine.destroy()


CHECKS = checks_in(globals())

if __name__ == "__main__":
    run(CHECKS)
