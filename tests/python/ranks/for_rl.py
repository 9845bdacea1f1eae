"""Generation, `iter_weights` and the `ds_` attributes. Rank 0 prints the name of each check that passes."""

import copy
import pickle
import weakref

import models
import pytest
import torch
import zerocast
from compiled import llama, llama_loss
from torch import nn
from twins import Twins, adamw, checks_in, common_folder, config_for, run
from whole_tensors import counted
from zerocast.zero import GatheredParameters, ZeroParamStatus, unwrap_model_for_generation

UNITS = 5  # of `llama`: the embedding, three layers, and the norm with the head
NO_PREFETCH = {"prefetch_bucket_size": 0}  # or the counts would include gathers for the pass that comes next
LAYER_BYTES = 4 * (4 * 32 * 32 + 3 * 32 * 48 + 2 * 32)


def tokens(device="cpu"):
    return models.batch_for(0, zerocast.get_rank()).to(device)


def generate(model, count):
    prompt = tokens(model.device)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, min_new_tokens=count)


def trained_llama(zero=NO_PREFETCH):
    return Twins(3, model=llama, loss=llama_loss, zero=zero).train(1)


def gathers_to_generate(twins, count):
    zerocast.barrier()
    before = twins.gathers()
    assert torch.equal(generate(twins.model, count), generate(twins.plain, count))
    zerocast.barrier()
    return twins.gathers() - before


def whole(model):
    return [name for name, its in model.named_parameters() if models.is_whole(its)]


def check_generation_gathers_each_unit_once():
    twins = trained_llama()
    for _ in range(2):
        assert gathers_to_generate(twins, 2) == UNITS
        assert gathers_to_generate(twins, 9 + 4 * zerocast.get_rank()) == UNITS
        assert not whole(twins.model)
        twins.train(1)
    before = twins.gathers()
    with GatheredParameters(twins.model.parameters()):
        assert gathers_to_generate(twins, 9) == 0
    assert twins.gathers() - before == UNITS
    twins.finish()
    assert "generate" not in vars(twins.model)


def check_generation_with_too_little_memory():
    twins = trained_llama()
    with pytest.MonkeyPatch.context() as patch:
        accelerator, counts = type(zerocast.world.current().accelerator), []
        assert zerocast.world.current().accelerator.free_memory(2) > 1 << 20
        for layers in (0, 1.5):
            patch.setattr(accelerator, "free_memory", lambda *_, layers=layers: 2 * layers * LAYER_BYTES)
            counts.append(gathers_to_generate(twins, 8))
        assert counts[0] >= 8 * UNITS > counts[1] > UNITS
        patch.setattr(accelerator, "free_memory", lambda *_: zerocast.get_rank() << 30)  # ranks may differ
        gathers_to_generate(twins, 3 + zerocast.get_rank())
    with unwrap_model_for_generation(twins.engine, max_bytes=0) as engine:
        assert engine is twins.engine and gathers_to_generate(twins, 8) >= 8 * UNITS
    with unwrap_model_for_generation(twins.engine, max_bytes=3 * LAYER_BYTES // 2):
        assert {name.split(".")[2] for name in whole(twins.model) if ".layers." in name} == {"0"}
    twins.finish()


def check_generation_leaves_all_as_it_was():
    twins = trained_llama(zero={})
    with pytest.raises(ValueError, match="nonsense"):
        twins.model.generate(tokens(), nonsense=1)
    assert not whole(twins.model)
    for twin in (copy.deepcopy(twins.model), pickle.loads(pickle.dumps(twins.model))):
        before = twins.gathers()
        assert torch.equal(generate(twin, 3), generate(twins.plain, 3)) and twins.gathers() == before
    with unwrap_model_for_generation(twins.model):
        twins.both(lambda model: model.lm_head.weight.mul_(2))
        twins.train(1)
        assert gathers_to_generate(twins, 3) == 0
    twins.finish()


def start(model, stage=3, **more):
    optimizer = adamw([its for its in model.parameters() if its.requires_grad])
    return zerocast.initialize(model=model, optimizer=optimizer, config=config_for(stage, **more))[0]


def streamed(engine, *arguments, **options):
    pairs = [pair for bucket in engine.iter_weights(*arguments, **options) for pair in bucket]
    assert len(dict(pairs)) == len(pairs)
    assert all(type(its) is torch.Tensor and its.device == engine.device and not its.requires_grad for _, its in pairs)
    return dict(pairs)


def assert_same(found, expected, within=0):
    torch.testing.assert_close(found, expected, rtol=within, atol=within, check_device=False)


def check_weights_come_in_buckets(stage):
    torch.manual_seed(0)
    engine = start(model := llama(), stage, bf16={"enabled": True})
    engine.backward(llama_loss(engine, tokens(engine.device)))
    engine.step()
    model.lm_head.weight.data[0] = 1
    expected, alive, sizes = {name: its.clone() for name, its in model.state_dict().items()}, [], []
    buckets, limit = engine.iter_weights(3 * LAYER_BYTES // 4), LAYER_BYTES // 2
    with counted() as calls:
        for bucket in buckets:
            assert not any(reference() is not None for reference in alive)
            alive = [weakref.ref(its) for _, its in bucket]
            sizes.append(sum(its.nbytes for _, its in bucket))
            assert_same(dict(bucket), {name: expected.pop(name) for name, _ in bucket})
    assert not expected and max(sizes) <= limit and calls == {"tensors_read": len(sizes)} and len(sizes) == 4
    assert stage < 3 or not whole(model)
    # Buckets may take turns in the same memory, but not while any view of one is left.
    views = [(name, its[:1]) for bucket in engine.iter_weights(limit) for name, its in bucket[-1:]]
    assert_same(dict(views), {name: model.get_parameter(name).detach()[:1].clone() for name, _ in views})
    assert len(list(engine.iter_weights(1))) == len(model.state_dict())
    assert len(streamed(engine, to_rank=1)) == len(model.state_dict()) * (zerocast.get_rank() == 1)
    engine.destroy()


class Actor(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner, self.value = model, nn.Linear(32, 1, bias=False)


def check_weights_lose_their_wrappers_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    torch.manual_seed(0)
    model = llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    model.register_buffer("counts", torch.arange(3))
    expected = {name: its.clone() for name, its in model.state_dict().items() if name != "lm_head.weight"}
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    value = (actor := Actor(torch.compile(model, backend="eager"))).value.weight.detach().clone()
    engine = start(actor)
    assert_same(streamed(engine), expected | {"value.weight": value})
    assert_same(streamed(engine, module=model), expected)
    engine.destroy()


def with_lora(tied=False, **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = llama()
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    options = {"target_modules": ["q_proj", "down_proj"], "r": 2, "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options))


def check_lora_is_merged_if_asked():
    for options in ({}, {"use_dora": True}, {"use_rslora": True, "target_modules": ["embed_tokens", "up_proj"]}):
        model = with_lora(modules_to_save=["lm_head"], **options)
        model.lm_head.modules_to_save["default"].weight.data += 1
        plain, engine = copy.deepcopy(model), start(model, zero=NO_PREFETCH)
        apart = streamed(engine)
        with counted() as calls:
            merged = streamed(engine, 2 * LAYER_BYTES, merge_lora=True)
        assert calls["tensors_read"] <= 5 and not whole(model)
        assert_same(merged, copy.deepcopy(plain).merge_and_unload().state_dict(), within=1e-6)
        assert_same(streamed(engine), apart)
        adapter = {name for name in apart if ".lora_" in name}
        base = plain.unload().state_dict() | {"lm_head.weight": merged["lm_head.weight"]}
        assert_same({name: apart[name] for name in apart.keys() - adapter}, base)
        assert options or "model.layers.0.self_attn.q_proj.lora_A.weight" in adapter
        before = engine.figures()["gathers"]["count"]
        model.generate(inputs=tokens(engine.device), max_new_tokens=6, min_new_tokens=6)
        assert engine.figures()["gathers"]["count"] - before == len(engine._planner.paths)
        engine.destroy()


def check_a_merged_head_parts_from_its_embedding():
    model = with_lora(tied=True, target_modules=["lm_head"])
    table, delta = model.lm_head.weight.detach().clone(), model.lm_head.get_delta_weight("default").detach()
    found = streamed(engine := start(model), merge_lora=True)
    assert_same([found["model.embed_tokens.weight"], found["lm_head.weight"]], [table, table + delta], within=1e-6)
    engine.destroy()


def check_experts_come_as_they_were_published():
    from safetensors.torch import load_file
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = MixtralForCausalLM(MixtralConfig(vocab_size=9, num_hidden_layers=2, num_local_experts=3, **sizes))
    with common_folder() as folder:
        model.save_pretrained(folder)
        zerocast.barrier()
        expected = {name: its.clone() for name, its in load_file(folder / "model.safetensors").items()}
    assert expected.keys() != model.state_dict().keys()
    assert_same(streamed(engine := start(model), 1000, as_published=True), expected)
    engine.destroy()


def check_bad_calls_of_iter_weights():
    twins = Twins(3)
    for options in ({"bucket_bytes": 0}, {"to_rank": 2}, {"as_published": True}):
        with pytest.raises(ValueError, match=next(iter(options))):
            twins.engine.iter_weights(**options)
    next(buckets := twins.engine.iter_weights(1))
    twins.train(1)
    with pytest.raises(RuntimeError, match="has stepped"):
        next(buckets)
    twins.engine.offload_states()
    with pytest.raises(RuntimeError, match="reload_states"):
        twins.engine.iter_weights()
    twins.engine.reload_states()
    twins.finish()


def check_ds_attributes():
    twins, seen = Twins(3, zero={"param_persistence_threshold": 50}), []
    layer = twins.model.layers[1]
    weight, bias = layer.up.weight, layer.up.bias
    layer.up.register_forward_hook(lambda *_: seen.append((weight.ds_status, weight.ds_active_sub_modules)))
    twins.train(1)
    assert seen == [(ZeroParamStatus.AVAILABLE, {id(layer)})]
    assert (weight.ds_status, weight.ds_active_sub_modules) == (ZeroParamStatus.NOT_AVAILABLE, set())
    assert (weight.ds_shape, weight.ds_numel, weight.partition_numel()) == ((40, 24), 960, 480)
    assert (weight.ds_persist, bias.ds_persist, bias.ds_status) == (False, True, ZeroParamStatus.AVAILABLE)
    with pytest.raises(AttributeError, match="partition_numel"):
        _ = weight.ds_tensor
    twins.finish()
    with zerocast.zero.Init():
        assert nn.Linear(3, 3).weight.partition_numel() == 5
    twins = Twins(2)
    for name in ("ds_id", "ds_status", "ds_persist", "ds_active_sub_modules", "partition_numel", "ds_tensor"):
        assert not hasattr(twins.model.table.weight, name)
    twins.finish()


CHECKS = checks_in(globals())

if __name__ == "__main__":
    zerocast.init_distributed()
    run(CHECKS)
