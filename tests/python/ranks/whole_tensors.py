"""Whole tensors travel many at a time, on the rank's device. Rank 0 prints the name of each check that passes."""

import collections
import contextlib
import json

import pytest
import torch
import zerocast
from safetensors.torch import load_file
from torch import nn
from twins import adamw, checks_in, common_folder, config_for, run
from zerocast import _library, batches, world
from zerocast.pipe import PipelineModule
from zerocast.utils import safe_get_full_fp32_param
from zerocast.zero import GatheredParameters

THROUGH_HOST = ("broadcast", "tensor_read", "tensor_write")
COLLECTIVES = (*THROUGH_HOST, "all_reduce", "device_broadcast", "device_all_gather", "tensors_read", "tensors_write")
BF16 = {"bf16": {"enabled": True}}


@contextlib.contextmanager
def counted():
    calls = collections.Counter()

    def counting(name, real):
        return lambda *arguments: (calls.update([name]), real(*arguments))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in COLLECTIVES:
            patch.setattr(_library.call, name, counting(name, getattr(_library.call, name)))
        yield calls


def net(layers, seed=0):
    """No size divides by the ranks, and some tensors are smaller than their number, or empty."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)) for _ in range(layers)))
    for layer in model:
        layer.gain, layer.nothing = nn.Parameter(torch.rand(())), nn.Parameter(torch.rand(0), requires_grad=False)
        layer.register_buffer("marks", torch.rand(3) > 0.5)
    return model


def start(model, stage, **more):
    config = config_for(stage, zero={"gather_16bit_weights_on_model_save": True} | more.pop("zero", {}), **more)
    return zerocast.initialize(model=model, optimizer=adamw, config=config)[0]


def train(engine):
    x = torch.ones(2, 7, dtype=torch.bfloat16, device=engine.device)
    engine.backward(engine(x).float().square().sum())
    engine.step()


def masters(model):
    return [safe_get_full_fp32_param(its).cpu() for its in model.parameters()]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def in_bf16(model):
    return {name: its.bfloat16() if its.is_floating_point() else its for name, its in model.state_dict().items()}


def check_initialize_takes_the_same_collectives_for_any_number_of_tensors(stage):
    counts = []
    for layers in (2, 12):
        model = net(layers, zerocast.get_rank())
        with counted() as calls:
            engine = start(model, stage, zerocast={"broadcast_buffers": True}, **BF16)
        counts.append(calls)
        assert_same({name: its.clone() for name, its in model.state_dict().items()}, in_bf16(net(layers)))
        engine.destroy()
    assert counts[0] == counts[1]
    del calls["all_reduce"]
    assert calls == {"device_broadcast": 2, "device_all_gather": 1, "tensors_write": 1}
    if zerocast.get_rank() == 0:
        print("collectives", json.dumps(counts[0], sort_keys=True, separators=",:"))


def check_small_batches_give_the_same_weights(stage):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "FEWEST_BYTES", 50)
        engine = start(model := net(3, zerocast.get_rank()), stage, **BF16)
        saved = engine._zero3_consolidated_16bit_state_dict()
        engine.destroy()
    assert_same({**saved} if saved else None, None if zerocast.get_rank() else in_bf16(net(3)))
    assert_same(model[1][1].weight.clone(), in_bf16(net(3))["1.1.weight"])


def check_a_modifier_ranks_block_is_one_write_and_rounds_no_other_master(stage):
    engine, last = start(model := net(6), stage, **BF16), zerocast.get_world_size() - 1
    train(engine)
    expected = masters(model)
    assert not torch.equal(expected[2], expected[2].bfloat16().float())
    for edits in (False, True):
        with counted() as calls, GatheredParameters(model.parameters(), modifier_rank=last):
            if edits:
                model[0][0].weight.data[0] = zerocast.get_rank() + 2
                expected[2][0] = last + 2
        del calls["all_reduce"]
        assert calls == {"tensors_write": 1}
        assert_same(masters(model), expected)
        assert_same([its.clone() for its in model.parameters()], [its.bfloat16() for its in expected])
    engine.destroy()


def check_a_block_gathers_each_unit_once_in_any_order():
    engine = start(model := net(4), 3, zero={"prefetch_bucket_size": 0})
    mixed = sorted(model.parameters(), key=lambda its: its.numel())
    before = engine.figures()["gathers"]["count"]
    with counted() as calls, GatheredParameters(mixed):
        assert_same([its.data for its in model.parameters()], [its.data for its in net(4).parameters()])
    zerocast.barrier()
    assert not calls
    assert engine.figures()["gathers"]["count"] - before == 4
    engine.destroy()


def check_one_rank_gets_exact_weights_a_unit_at_a_time():
    engine = start(model := net(3), 3, zero={"zero_quantized_weights": True}, **BF16)
    with counted() as calls:
        with GatheredParameters(model.parameters(), enabled=zerocast.get_rank() == 1):
            if zerocast.get_rank() == 1:
                assert_same(model.state_dict(), in_bf16(net(3)))
        zerocast.barrier()
    del calls["all_reduce"]
    assert calls == {"tensors_read": 3}
    engine.destroy()


def check_the_modifier_rank_must_have_gathered():
    engine = start(model := net(1), 3)
    given = model[0][zerocast.get_rank() > 0].weight
    with pytest.raises(ValueError, match=r"has not gathered 0\.1\.weight"), GatheredParameters(given, modifier_rank=0):
        pass
    assert_same(masters(model), [its.data for its in net(1).parameters()])
    engine.destroy()


def check_saving_and_loading_take_one_call_each(stage):
    engine, other = start(model := net(6), stage, **BF16), in_bf16(net(6, seed=5))
    with common_folder() as folder, counted() as calls:
        model.load_state_dict(other)
        saved = engine._zero3_consolidated_16bit_state_dict()
        engine.save_16bit_model(folder, "model.safetensors")
        del calls["all_reduce"]
        assert calls == {"device_broadcast": 1, "tensors_write": 1, "tensors_read": 2}
        assert_same(load_file(folder / "model.safetensors"), other)
    assert_same({**saved} if saved else None, None if zerocast.get_rank() else other)
    assert all(its.device.type == "cpu" for its in (saved or {}).values())
    engine.destroy()


def check_edits_that_differ_in_one_bit_are_refused(stage):
    engine, last = start(model := net(2), stage), zerocast.get_world_size() - 1
    model[1][0].bias.data[3] = -0.0 if zerocast.get_rank() == last else 0.0
    with pytest.raises(RuntimeError, match=rf"ranks 0 and {last} have edited 1\.0\.bias differently"):
        engine._zero3_consolidated_16bit_state_dict()
    model[1][0].bias.data[3] = 0.0
    engine.destroy()


def check_a_pipelines_stages_each_have_a_modifier():
    torch.manual_seed(0)
    model = PipelineModule([nn.Linear(7, 7) for _ in range(4)], num_stages=2, loss_fn=nn.MSELoss())
    engine, replicas = start(model, 1), zerocast.get_world_size() // 2
    with GatheredParameters(model.parameters(), modifier_rank=replicas - 1):
        for parameter in model.parameters():
            parameter.data.fill_(zerocast.get_rank())
    speaker = zerocast.get_rank() // replicas * replicas + replicas - 1
    assert {its.mean().item() for its in model.parameters()} == {speaker}
    engine.destroy()


def check_init_builds_on_the_ranks_device():
    device, outside = world.current().device, torch.empty(0).device
    with device:
        expected = net(3)
    with zerocast.zero.Init():
        model = net(3, zerocast.get_rank())
    assert {its.device for its in (*model.parameters(), *model.buffers())} == {device}
    assert torch.empty(0).device == outside
    # As from_pretrained loads a module.
    with counted() as calls, GatheredParameters(model[1].parameters(), modifier_rank=0):
        for each in (model, expected) if zerocast.get_rank() == 0 else (expected,):
            each[1].load_state_dict(net(1, seed=9)[0].state_dict())
    del calls["all_reduce"]
    assert calls == {"device_all_gather": 1, "device_broadcast": 2}
    engine = start(model, 3)
    assert_same(masters(model), [its.data for its in expected.parameters()])
    engine.destroy()


def check_init_leaves_the_callers_default_device():
    with torch.device("meta"), zerocast.zero.Init():
        assert nn.Linear(2, 2).weight.is_meta


CHECKS = checks_in(globals())

if __name__ == "__main__":
    zerocast.init_distributed()
    run(CHECKS)
