"""QLoRA at stage 3, from Transformers' loader on. It runs under --replace-deepspeed."""

import contextlib
import copy
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import zerocast
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config
from twins import assert_near, common_folder, config_for, run, sgd, vector
from zerocast import quantized
from zerocast.placement import placement_of

COMMAND = Path(__file__).resolve().parents[3] / "build" / "zerocast"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
CONFIG = config_for(3, train_micro_batch_size_per_gpu=2)


@contextlib.contextmanager
def saved_llama(**more):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 2}
    with common_folder() as folder:
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.1, **sizes, **more))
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


def adapted(model, recomputes):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=recomputes)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()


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


def check_under_trainer():
    """It stops after one step, and resumes."""
    ranks, tokens = zerocast.get_world_size(), torch.randint(50, (8,), generator=torch.Generator().manual_seed(0))
    config = CONFIG | {"train_batch_size": "auto", "gradient_accumulation_steps": "auto"}
    config["zero_optimization"] = config["zero_optimization"] | {"stage3_gather_16bit_weights_on_model_save": True}
    with saved_llama() as folder:
        plain = adapted(load(folder, NESTED), recomputes=False)
        start, optimizer = vector(trained(plain)), torch.optim.SGD(trained(plain), 0.1)
        for steps in (1, 2):
            options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
            options |= {"per_device_train_batch_size": 2, "dataloader_pin_memory": False, "disable_tqdm": True}
            arguments = TrainingArguments(folder / "run", deepspeed=copy.deepcopy(config), max_steps=steps, **options)
            model = load(folder, NESTED)
            assert not whole_parameters(model)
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
}

if __name__ == "__main__":
    quantized.RUN = 3072  # so that these small layers take several, and a shorter last one
    run(CHECKS)
