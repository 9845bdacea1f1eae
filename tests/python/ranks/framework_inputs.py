"""Tiny models, a tokenizer, data sets and configs for every framework, and what is compared after a run."""

import contextlib
import json
import random
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

WORDS = ["<pad>", "</s>", "<unk>", "<s>", *"abcdefghijklmnopqrstuvwxyz", "Human", "Assistant"]
TEMPLATE = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}</s>{% endif %}{% endfor %}"
STEPS, RATE, EPS = 4, 1e-2, 1e-4  # with a small eps, Adam would magnify the rounding of gradients near zero


def config(stage):
    zero = {"stage": stage, "reduce_bucket_size": "auto", "allgather_bucket_size": 10000, "sub_group_size": 100000}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True}
    keys = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    return dict.fromkeys(keys, "auto") | {"zero_optimization": zero, "zero_allow_untested_optimizer": True}


def write(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "initializer_range": 0.1, "pad_token_id": 0, "eos_token_id": 1}
    llama = transformers.LlamaConfig(**sizes, bos_token_id=3, num_labels=1)
    torch.manual_seed(0)
    for name, kind in ("model", transformers.LlamaForCausalLM), ("scorer", transformers.LlamaForSequenceClassification):
        kind(llama).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    draw = random.Random(0)
    keys = ("prompt", "chosen", "rejected")
    rows = [{key: " " + " ".join(draw.choices(WORDS[4:30], k=draw.randint(2, 6))) for key in keys} for _ in range(32)]
    (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for stage in (2, 3):
        (folder / f"zero{stage}.json").write_text(json.dumps(config(stage)))
    return folder


@contextlib.contextmanager
def pretending_installed(*names):
    """For an import of something that is built only for CUDA, and that the run never calls."""
    sys.modules.update({name: mock.NonCallableMock(__spec__=ModuleSpec(name, None)) for name in names})
    yield
    for name in names:
        del sys.modules[name]


def logged(history, *keys):
    return {key: [float(entry[key]) for entry in history if key in entry] for key in ("loss", "grad_norm", *keys)}


def saved_weights(folder):
    """A sample of each tensor. Only rank 0 is sure to find the file complete."""
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        return {}
    (path,) = Path(folder).glob("*.safetensors")
    return {"weights": [x for _, value in sorted(load_file(path).items()) for x in value.flatten()[::61].tolist()]}
