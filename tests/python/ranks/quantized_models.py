"""QLoRA at stage 3 and on a mesh, from Transformers' loader on. It runs under --replace-deepspeed."""

import contextlib
import copy
import subprocess
from pathlib import Path
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
import zerocast
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from twins import assert_near, common_folder, config_for, run, sgd, vector
from zerocast import quantized
from zerocast.placement import placement_of
from zerocast.splits import split_of

COMMAND = Path(__file__).resolve().parents[3] / "build" / "zerocast"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
CONFIG = config_for(3, train_micro_batch_size_per_gpu=2)


@contextlib.contextmanager
def saved_llama(kind="llama", **more):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    with common_folder() as folder:
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, vocab_size=50, initializer_range=0.1, **sizes | more)
        model = AutoModelForCausalLM.from_config(config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(folder)
        zerocast.barrier()
        yield folder


@contextlib.contextmanager
def stage_3_in_transformers():
    _held = HfDeepSpeedConfig(CONFIG)
    yield
    unset_hf_deepspeed_config()


def load(folder, options):
    how = {"quantization_config": BitsAndBytesConfig(**options)} if options else {}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **how)


def whole_parameters(model):
    return [name for name, its in model.named_parameters() if getattr(placement_of(its), "values", its) is not None]


def adapted(model, recomputes, **lora):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=recomputes)
    config = peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | lora)
    return peft.get_peft_model(model, config).train()


def loss_of(model, step, rank):
    tokens = torch.randint(50, (2, 8), generator=torch.Generator().manual_seed(10 * step + rank))
    return model(input_ids=tokens, labels=tokens).loss


def trained(model):
    return [its for its in model.parameters() if its.requires_grad]


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].dtype == values.dtype, name
        assert torch.equal(found[name].clone().view(-1).view(torch.uint8), values.view(-1).view(torch.uint8)), name


def train_beside(model, plain, recomputes=False):
    model, plain, ranks = adapted(model, recomputes), adapted(plain, recomputes), zerocast.get_world_size()
    for layer in plain.modules():
        layer.support_avx512bf16_for_cpu = False  # with which bitsandbytes evaluates in bf16
    start, plain_optimizer = vector(trained(plain)), sgd(trained(plain))
    engine = zerocast.initialize(model=model, optimizer=sgd(trained(model)), config=CONFIG)[0]
    for step in range(3):
        loss = loss_of(engine, step, zerocast.get_rank())
        assert not [name for name in whole_parameters(model) if ".layers.0." in name or ".layers.1." in name]
        engine.backward(loss)
        engine.step()
        for rank in range(ranks):
            (loss_of(plain, step, rank) / ranks).backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    assert engine.figures()["gathers"]["count"] <= 3 * 2 * 5  # each unit for forward and for backward
    assert_near(vector(trained(model)), vector(trained(plain)), start)
    frozen = {name: its for name, its in plain.state_dict().items() if "lora" not in name}
    with common_folder() as folder:
        engine.save_checkpoint(folder)
        engine.load_checkpoint(folder)
        if zerocast.get_rank() == 0:
            subprocess.run([COMMAND, "checkpoint", "export", folder, folder / "out"], check=True, capture_output=True)
            assert len(peft.load_peft_weights(folder / "out")) == len(trained(plain))
    model.to(engine.device)
    assert_same_bits({name: its for name, its in model.state_dict().items() if "lora" not in name}, frozen)
    with torch.no_grad():
        for ours in (model, copy.deepcopy(model)):
            torch.testing.assert_close(loss_of(ours.eval(), 9, 0), loss_of(plain.eval(), 9, 0))
    engine.destroy()
    with torch.no_grad():
        torch.testing.assert_close(
            *(loss_of(its.merge_and_unload(), 9, 0) for its in (model, plain)), rtol=1e-3, atol=0
        )


def check(options, recomputes=False, is_saved_quantized=False, around=stage_3_in_transformers, **more):
    with saved_llama(**more) as folder:
        plain = load(folder, options)
        if is_saved_quantized:
            plain.save_pretrained(folder := folder / "quantized")
            zerocast.barrier()
            options = None
        with around():
            model = load(folder, options)
        assert around is contextlib.nullcontext or not whole_parameters(model)
        train_beside(model, plain, recomputes)


def check_under_trainer(config=CONFIG, **sizes):
    """It stops after one step, and resumes."""
    ranks, tokens = zerocast.get_world_size(), torch.randint(50, (8,), generator=torch.Generator().manual_seed(0))
    config = config | {"train_batch_size": "auto", "gradient_accumulation_steps": "auto"}
    config["zero_optimization"] = config["zero_optimization"] | {"stage3_gather_16bit_weights_on_model_save": True}
    with saved_llama(**sizes) as folder:
        plain = adapted(load(folder, NESTED), recomputes=False)
        start, optimizer = vector(trained(plain)), torch.optim.SGD(trained(plain), 0.1)
        for steps in (1, 2):
            options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
            options |= {"per_device_train_batch_size": 2, "dataloader_pin_memory": False, "disable_tqdm": True}
            arguments = TrainingArguments(folder / "run", deepspeed=copy.deepcopy(config), max_steps=steps, **options)
            model = load(folder, NESTED)
            assert config["zero_optimization"]["stage"] < 3 or not whole_parameters(model)
            samples = [{"input_ids": tokens, "labels": tokens}] * 4 * ranks
            trainer = Trainer(adapted(model, recomputes=False), arguments, train_dataset=samples)
            trainer.train(resume_from_checkpoint=steps > 1)
            trainer.save_model(folder / "adapter")
            trainer.accelerator.free_memory()
            unset_hf_deepspeed_config()
            plain(input_ids=tokens[None], labels=tokens[None]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        zerocast.barrier()
        saved = peft.PeftModel.from_pretrained(load(folder, NESTED), folder / "adapter", is_trainable=True)
    assert_near(vector(trained(saved)), vector(trained(plain)), start)


def check_lossy_gathers_are_refused():
    with saved_llama() as folder:
        model = adapted(load(folder, NF4), recomputes=False)
    with pytest.raises(ValueError, match=r"zero_quantized_weights would round .*q_proj.*, which is quantized"):
        zerocast.initialize(model=model, config=config_for(3, zero={"zero_quantized_weights": True}))


# Each half of a row is one block of 64 weights, or three.
WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 1, "num_key_value_heads": 2}
WIDE |= {"pad_token_id": None}
TENSORS = {"tensor_parallel": {"autotp_size": 2}}
EXPERTS = {"expert_parallel": {"enabled": True, "autoep_size": 2}}


def engine_on(model, stage, mesh):
    config = config_for(stage, train_micro_batch_size_per_gpu=2, **mesh)
    return zerocast.initialize(model=model, optimizer=sgd(trained(model)), config=config)[0]


def entries(model, of_adapters):
    return {name: its.clone() for name, its in model.state_dict().items() if ("lora" in name) == of_adapters}


def train_on_mesh(model, plain, stage, mesh):
    start, optimizer, engine = entries(plain, True), sgd(trained(plain)), engine_on(model, stage, mesh)
    data = engine.mesh.data
    for step in range(2):
        engine.backward(loss_of(engine, step, data.index))
        engine.step()
        for replica in range(data.size):
            (loss_of(plain, step, replica) / data.size).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_near(*(vector(its.values()) for its in (entries(model, True), entries(plain, True), start)))
    assert_same_bits(entries(model, False), entries(plain, False))
    return engine


def assert_holds_slices(model, plain):
    for name, whole in plain.named_modules():
        if isinstance(whole, bnb.nn.Linear4bit):
            weight = model.get_submodule(name).weight
            assert 2 * weight.numel() == whole.weight.numel(), name
            found, expected = (
                bnb.functional.dequantize_4bit(its.data.clone(), its.quant_state) for its in (weight, whole.weight)
            )
            if not name.endswith(("qkv_proj.base_layer", "gate_up_proj.base_layer")):
                dim = int(found.shape[0] == expected.shape[0])
                assert torch.equal(found, expected.chunk(2, dim)[split_of(weight).axis.index]), name


def check_split(options, stage, others=(), mesh=TENSORS, lora=None, recomputes=False, **more):
    """Its checkpoint goes through the `others`, each a stage and a mesh, and then back."""
    with saved_llama(**WIDE | more) as folder:

        def fresh(stage=0):
            with stage_3_in_transformers() if stage == 3 else contextlib.nullcontext():
                model = load(folder, options)
            return adapted(model, recomputes, **lora or {})

        engine = train_on_mesh(fresh(stage), plain := fresh(), stage, mesh)
        if "tensor_parallel" in mesh:
            assert_holds_slices(engine.module, plain)
        expected = entries(engine.module, False) | entries(engine.module, True)
        for number, (its_stage, its_mesh) in enumerate([*others, (stage, mesh)] if others else []):
            engine.save_checkpoint(folder / "run", tag=number)
            engine.destroy()
            engine = engine_on(fresh(), its_stage, its_mesh)
            with torch.no_grad():
                for parameter in engine.module.parameters():
                    parameter.data.zero_()
            engine.load_checkpoint(folder / "run")
            assert_same_bits(dict(engine.module.state_dict()), expected)
        assert_near(loss_of(engine, 9, 0), loss_of(plain, 9, 0))
        engine.destroy()


def check_codes_stored_as_buffers():
    """As the first release stored them, which left quantized layers alone."""
    for options, stage, mesh in ((NESTED, 2, {}), (NF4, 3, TENSORS), ({"load_in_8bit": True}, 3, {})):
        with saved_llama(**WIDE) as folder:
            with mock.patch.object(quantized, "prepare"):
                engine = engine_on(adapted(load(folder, options), False), 2, {})
            engine.backward(loss_of(engine, 0, 0))
            engine.step()
            expected = entries(engine.module, False) | entries(engine.module, True)
            engine.save_checkpoint(folder / "run")
            engine.destroy()
            engine = engine_on(adapted(load(folder, options), False), stage, mesh)
            with torch.no_grad():
                for parameter in engine.module.parameters():
                    parameter.data.zero_()
            engine.load_checkpoint(folder / "run")
            engine.save_checkpoint(folder / "again")
            engine.load_checkpoint(folder / "again")
            assert_same_bits(dict(engine.module.state_dict()), expected)
            engine.destroy()
            engine = engine_on(adapted(load(folder, options), False, target_modules=["q_proj"]), stage, mesh)
            with pytest.raises(zerocast.ZerocastError, match="is of another model"):
                engine.load_checkpoint(folder / "run")
            engine.destroy()


def check_split_model_in_use():
    with saved_llama(**WIDE) as folder:
        model, plain = (adapted(load(folder, NESTED), False, use_dora=True) for _ in range(2))
        engine, expected = train_on_mesh(model, plain, 2, TENSORS), loss_of(plain, 9, 0)
        with pytest.raises(ValueError, match="split over tensor ranks cannot get a new weight, as by merging"):
            model.merge_adapter()
        second = engine_on(copy.deepcopy(model), 3, TENSORS)
        assert_near(loss_of(second, 9, 0), expected)
        second.destroy()
        model.load_state_dict(plain.state_dict(), strict=False)  # bitsandbytes does not take its own scales
        model.save_pretrained(folder / "adapter", is_main_process=zerocast.get_rank() == 0)
        zerocast.barrier()
        engine.destroy()
        with torch.no_grad():
            assert_near(loss_of(model.to("cpu").eval(), 9, 0), expected)
        model.unload().save_pretrained(folder / f"base{zerocast.get_rank()}")
        zerocast.barrier()
        saved = peft.PeftModel.from_pretrained(load(folder / "base0", None), folder / "adapter")
        assert_near(loss_of(saved.train(), 9, 0), expected)


def check_split_in_bf16():
    """With biases of another type than the products'."""
    with saved_llama(**WIDE, attention_bias=True) as folder:
        model, plain = (adapted(load(folder, NESTED | {"bnb_4bit_compute_dtype": "bfloat16"}), False) for _ in range(2))
    for config in ({}, {"bf16": {"enabled": True}}):
        engine = engine_on(copy.deepcopy(model), 2, TENSORS | config)
        engine.backward(loss := loss_of(engine, 0, 0))
        engine.step()
        assert_near(loss, loss_of(plain, 0, 0), within=0.02)
        assert loss_of(engine, 0, 0) < loss
        engine.destroy()


def check_merging_below_stage_3():
    with saved_llama(**WIDE) as folder:
        model, plain = (adapted(load(folder, NESTED), recomputes=False) for _ in range(2))
    engine = train_on_mesh(model, plain, 2, {})
    plain.load_state_dict(entries(model, True), strict=False)  # lest the two round a weight differently
    for its in (model, plain):
        its.merge_adapter()
        its.unmerge_adapter()
    engine.backward(loss := loss_of(engine, 9, 0))
    engine.step()
    assert_near(loss, loss_of(plain, 9, 0))
    engine.destroy()


def check_pipeline(mesh):
    def block():
        up, down = (bnb.nn.Linear4bit(*sizes).to("cpu") for sizes in ((64, 128), (128, 64)))
        return torch.nn.Sequential(up, torch.nn.Tanh(), down).requires_grad_(False)

    def layers():
        torch.manual_seed(0)
        return [torch.nn.Linear(64, 64), block(), block(), torch.nn.Linear(64, 64)]

    plain, x, loss = torch.nn.Sequential(*layers()), torch.randn(2, 64), torch.nn.functional.mse_loss
    module = zerocast.pipe.PipelineModule(layers(), 2, loss_fn=loss, partition_method=[2, 2])
    engine, optimizer = engine_on(module, 1, mesh), sgd(trained(plain))
    for _ in range(3):
        (expected := loss(plain(x), -x)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_near(engine.train_batch(iter([(x, -x)])), expected)
    engine.destroy()


def check_bad_cuts_are_refused():
    blocks = "does not divide the {} quantization blocks of 64 weights in each row of down_proj .* that works is 1$"
    for options, width, message in (
        (NF4, 192, blocks.format(3)),
        (NF4, 160, blocks.format(2.5)),
        ({"load_in_8bit": True}, 128, "q_proj cannot be split, since it is quantized in 8 bits, and so rounds"),
    ):
        with saved_llama(**WIDE | {"intermediate_size": width}) as folder, pytest.raises(ValueError, match=message):
            engine_on(adapted(load(folder, options), recomputes=False), 1, TENSORS)


def with_specs(*specs):
    layer_specs = [{"patterns": [pattern], "partition_type": kind} for pattern, kind in specs]
    return {"tensor_parallel": {"autotp_size": 2, "partition_config": {"layer_specs": layer_specs}}}


BIASES = {"attention_bias": True, "mlp_bias": True}
MIXTRAL = {"kind": "mixtral", "num_local_experts": 4, "lora": {"target_modules": ["q_proj", "o_proj"]}}
PACKED = {"tensor_parallel": {"autotp_size": 2, "preset_model": "phi3"}}
ON_MESH = {
    "split": lambda: check_split(NESTED, 3, [(1, {})], **BIASES),
    "tensors_at_stage_0": lambda: check_split(NF4, 0, [(0, {}), (3, {}), (3, TENSORS)], **BIASES),
    "tensors_at_stage_1": lambda: check_split(NESTED, 1, [(2, {})], recomputes=True),
    "tensors_at_stage_2": lambda: check_split(
        {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, 2, [(2, {})]
    ),
    "tensors_at_stage_3": lambda: check_split(NF4, 3, [(3, {})], recomputes=True),
    "tensors_with_dora": lambda: check_split(NF4, 3, lora={"use_dora": True}, **BIASES),
    "tensors_gathered": lambda: check_split(NF4, 1, kind="phi3"),
    "tensors_packed": lambda: check_split(NESTED, 2, [(3, {})], PACKED, kind="phi3"),
    "tensors_beside_experts": lambda: check_split(NF4, 3, **MIXTRAL),
    "tensors_in_use": check_split_model_in_use,
    "tensors_under_trainer": lambda: check_under_trainer(config_for(2, **TENSORS), **WIDE),
    "tensors_in_bf16": check_split_in_bf16,
    "tensors_refused": check_bad_cuts_are_refused,
    "stored_as_buffers": check_codes_stored_as_buffers,
    "mesh_of_data": check_merging_below_stage_3,
    "mesh_of_experts": lambda: check_split(NESTED, 3, [(1, {})], EXPERTS, **MIXTRAL),
    "mesh_of_experts_and_tensors": lambda: check_split(NF4, 1, mesh=EXPERTS | TENSORS, **MIXTRAL),
    "mesh_of_sequences": lambda: check_split(NESTED, 3, mesh={"sequence_parallel_size": 2}),
    "mesh_of_experts_and_sequences": lambda: check_split(
        NF4, 2, mesh=EXPERTS | {"sequence_parallel_size": 2}, **MIXTRAL
    ),
    "mesh_of_stages": lambda: check_pipeline({}),
    "mesh_of_stages_and_tensors": lambda: check_pipeline(with_specs((r"\d\.0\.", "column"), (r"\d\.2\.", "row"))),
}
CHECKS = {
    "nf4": (lambda: check(NF4, attention_bias=True), []),
    "nested": (lambda: check(NESTED, recomputes=True, tie_word_embeddings=True), []),
    "stored_as_floats": (lambda: check(NF4 | {"bnb_4bit_quant_storage": "bfloat16"}), []),
    "saved_quantized": (lambda: check(NESTED, is_saved_quantized=True), []),
    "int8": (lambda: check({"load_in_8bit": True}), []),
    "in_zero_init": (lambda: check(NF4, around=zerocast.zero.Init), []),
    "loaded_whole": (lambda: check(NF4, around=contextlib.nullcontext), []),
    "under_trainer": (check_under_trainer, []),
    "lossy_gathers_are_refused": (check_lossy_gathers_are_refused, []),
} | {name: (check, []) for name, check in ON_MESH.items()}

if __name__ == "__main__":
    quantized.RUN = 3072  # so that these small layers take several, and a shorter last one
    run(CHECKS)
