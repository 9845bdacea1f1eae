"""Trains each model for a step, and saves its checkpoints and its outputs for test_exports.py."""

import json
import sys
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
import zerocast
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

TOKENS = torch.tensor([[1, 5, 2, 7, 3]])
SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def built(kind, **changes):
    torch.manual_seed(0)
    model = getattr(transformers, kind)
    return model(model.config_class(**SIZES, pad_token_id=0, initializer_range=0.2, **changes))


def llama(**changes):
    return built("LlamaForCausalLM", **changes)


def output_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


class Wrapper(nn.Module):
    def __init__(self, inner, has_head=False):
        super().__init__()
        self.model, self.head = inner, nn.Linear(8, 1) if has_head else None

    @property
    def config(self):
        return self.model.config

    def forward(self, tokens):
        return self.model(tokens)


class Normed(nn.Module):
    """It is no model of Transformers', whatever its config."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.out = nn.Embedding(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 8)
        self.config = transformers.LlamaConfig()

    def forward(self, tokens):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.out(self.norm(self.table(tokens[0]))))


def compiled(module):
    return torch.compile(module, backend="eager")


def with_layer(model, wrap):
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    layers[0] = wrap(layers[0])
    return model


def lora_config(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)


def lora(base=None, name="default", **options):
    return peft.get_peft_model(base or llama(), lora_config(**options), name)


def after(model, change):
    change(model)
    return model


def two_adapters():
    model = lora(modules_to_save=["norm"])
    model.add_adapter("other", lora_config(target_modules=["up_proj"], init_lora_weights=False))
    return model


def resized(folder):
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "base")
    model.resize_token_embeddings(12, mean_resizing=False)
    return model


def with_unlisted_parameter():
    model = llama()
    model.unlisted = nn.Parameter(torch.ones(3))
    model.register_state_dict_post_hook(lambda _, state, prefix, __: state.__delitem__(f"{prefix}unlisted"))
    return model


def prompted(kind):
    return peft.get_peft_model(llama(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))


MODELS = {
    "plain": llama,
    "generating": lambda: after(llama(), lambda model: model.generation_config.update(eos_token_id=[2, 7])),
    "tied": lambda: llama(tie_word_embeddings=True),
    "partly frozen": lambda: after(llama(tie_word_embeddings=True), lambda model: model.lm_head.requires_grad_(False)),
    "compiled": lambda: compiled(llama()),
    "compiled layer": lambda: with_layer(llama(), compiled),
    "recomputed layer": lambda: with_layer(llama(), checkpoint_wrapper),
    "wrapped": lambda: Wrapper(llama()),
    "stale class": lambda: built("LlamaForSequenceClassification", architectures=["LlamaForCausalLM"]),
    "fused experts": lambda: built("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=2),
    "renamed head": lambda: built("GPTNeoXForCausalLM"),
    "merged": lambda: lora(init_lora_weights=False).merge_and_unload().requires_grad_(),
}
ADAPTERS = {
    "lora": lora,
    "named": lambda: lora(name="mine"),
    "dora": lambda: lora(use_dora=True),
    "modules to save": lambda: lora(modules_to_save=["lm_head"]),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda: lora(llama(tie_word_embeddings=True), trainable_token_indices=[1, 2]),
    "bias": lambda: lora(llama(attention_bias=True), bias="all"),
    "trained base": lambda: after(lora(), lambda model: model.get_base_model().model.norm.requires_grad_()),
    "batch norm": lambda: lora(Normed(), target_modules=["out"]),
    "compiled lora": lambda: compiled(with_layer(lora(modules_to_save=["input_layernorm"]), compiled)),
    "recomputed lora": lambda: with_layer(lora(modules_to_save=["input_layernorm"]), checkpoint_wrapper),
    "wrapped lora": lambda: Wrapper(lora()),
    "injected": lambda: after(llama(), lambda model: model.add_adapter(lora_config())),
    "two adapters": two_adapters,
    "ia3": lambda: peft.get_peft_model(llama(), peft.IA3Config()),
    "prompt": lambda: prompted(peft.PromptTuningConfig),
}
BASES = {
    "tokens": lambda: llama(tie_word_embeddings=True),
    "bias": lambda: llama(attention_bias=True),
    "batch norm": Normed,
}
OTHERS = {
    "own module": Normed,
    "own head": lambda: Wrapper(llama(), has_head=True),
    "lora and own head": lambda: Wrapper(lora(), has_head=True),
    "lora on a part": lambda: after(llama(), lambda model: peft.inject_adapter_in_model(lora_config(), model.model)),
    "prompt encoder": lambda: prompted(peft.PromptEncoderConfig),
}


def as_earlier_releases(module, names):
    aliases = {name: tensor for name, tensor in names.items() if name != tensor}
    return {"export.json": {"aliases": aliases}, "config.json": json.loads(module.config.to_json_string())}


def train_and_save(model, stage, folder):
    optimizer = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    engine = zerocast.initialize(model=model.train(), optimizer=optimizer, config=config)[0]
    engine.backward(engine(TOKENS).logits.square().mean())
    engine.step()
    engine.save_checkpoint(folder, "whole")
    engine.save_checkpoint(folder, "trainable", exclude_frozen_parameters=True)
    with mock.patch("zerocast.checkpoints.export_files", as_earlier_releases):
        engine.save_checkpoint(folder, "earlier")
    output = output_of(engine)
    if engine.global_rank == 0:
        torch.save(output, folder / "output.pt")
    engine.destroy()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.compiler.set_stance("force_eager")  # only the names matter
    for number, (name, make) in enumerate((MODELS | ADAPTERS | OTHERS).items()):
        train_and_save(make(), number % 4, root / name)
    train_and_save(lora(resized(root)), 3, root / "resized")
    train_and_save(with_unlisted_parameter(), 2, root / "unlisted")
