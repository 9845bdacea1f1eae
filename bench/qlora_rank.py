"""One rank of a QLoRA load at stage 3. It prints its peak memory above an empty process, in MiB."""

from __future__ import annotations

import argparse
import importlib
import re
from pathlib import Path

import torch
import zerocast
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "vocab_size": 8000}


def write_model(folder: str, layers: int) -> None:
    """Prints the size of the quantized model: half a byte for a layer's weight, and a scale in fp32 for every 64."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **SIZES), dtype=torch.bfloat16)
    values = 0.02 * torch.randn(max(its.numel() for its in model.parameters())).bfloat16()
    size = 0.0
    for name, weights in model.to_empty(device="cpu").named_parameters():
        weights.data.view(-1).copy_(values[: weights.numel()])
        size += weights.numel() * (0.5 + 4 / 64 if name.endswith("_proj.weight") else 2)
    model.save_pretrained(folder)
    print("model", size / 2**20)


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def load(folder: str) -> None:
    for name in ("bitsandbytes", "transformers.models.llama.modeling_llama"):
        importlib.import_module(name)
    zerocast.init_distributed()
    _held = HfDeepSpeedConfig(CONFIG)  # Transformers keeps only a weak reference
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    empty = resident_mib("VmRSS")
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=options)
    print(resident_mib("VmHWM") - empty, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--write", type=int, metavar="LAYERS", help="write a model there, and load none")
    flags = parser.parse_args()
    write_model(flags.folder, flags.write) if flags.write else load(flags.folder)


if __name__ == "__main__":
    main()
