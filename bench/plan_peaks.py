"""The peak memory that `zerocast plan` gives, beside that of a training step under PyTorch."""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measure import COMMAND, ROOT, lines_of, verdict
from record import note

RANKS, TOLERANCE, MIB = 2, 0.15, 1 << 20
LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 2048, "tie_word_embeddings": False}
# With dropout, a CPU's attention keeps all its scores, which a GPU's does not.
GPT_2 = {"model_type": "gpt2", "n_embd": 128, "n_layer": 4, "n_head": 4, "n_positions": 512, "vocab_size": 1024}
GPT_2 |= {"attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
MODELS: dict[str, dict[str, Any]] = {
    "Llama": LLAMA,
    "GPT-2": GPT_2,
    "Qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 64, "vocab_size": 512, "tie_word_embeddings": True},
    "Mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "vocab_size": 512},
}
CONFIG = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}
SECTIONS: dict[str, dict[str, Any]] = {
    "bf16": {"bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 1},
    "tensor": {"tensor_parallel": {"autotp_size": RANKS}},
    "pipeline": {"pipeline": {"stages": RANKS}, "gradient_accumulation_steps": 3},
    "every second layer": {"zerocast": {"recompute": {"strategy": "uniform", "every_n_layers": 2}}},
    "sequence": {"sequence_parallel_size": RANKS},
    "expert": {"expert_parallel": {"enabled": True, "autoep_size": RANKS}},
}
FLAGS = {"seq-len": 512, "lora": 0, "qlora": 0, "recompute": False, "tile": 0, "reference": False}


@dataclass
class Job:
    model: str
    flags: dict[str, int] = field(default_factory=dict)
    section: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.model, self.section, *(name for name, its in self.flags.items() if its)]))

    def write(self, folder: Path) -> None:
        folder.mkdir()
        config = CONFIG | SECTIONS.get(self.section, {})
        for name, content in {"config": MODELS[self.model], "ds_config": config, "job": FLAGS | self.flags}.items():
            (folder / f"{name}.json").write_text(json.dumps(content))

    def plan(self, folder: Path) -> Any:
        flags = [f"--{name}" + f"={its}" * (its is not True) for name, its in (FLAGS | self.flags).items() if its]
        files = ["--model", str(folder), "--config", str(folder / "ds_config.json")]
        return json.loads(subprocess.check_output([COMMAND, "plan", "--json", f"--ranks={RANKS}", *files, *flags]))


JOBS = [
    *(
        Job(model, {"lora": lora, "recompute": recompute})
        for model, lora, recompute in itertools.product(("Llama", "GPT-2", "Qwen3"), (0, 8), (False, True))
    ),
    Job("Mixtral"),
    Job("Mixtral", {"recompute": True}),
    Job("Llama", {"qlora": 8}),
    Job("Llama", {"reference": True}),
    Job("Llama", {"tile": 128}),
    Job("Llama", {"tile": 128, "recompute": True}),
    Job("Llama", section="every second layer"),
    Job("Llama", section="bf16"),
    Job("Qwen3", {"lora": 8, "recompute": True}, "bf16"),
    Job("Qwen3", {"tile": 128, "recompute": True}, "bf16"),
    Job("Llama", section="tensor"),
    Job("Llama", section="sequence"),
    Job("Mixtral", section="expert"),
    Job("Llama", section="pipeline"),
]


def compare(job: Job, folder: Path) -> str:
    measured, planned = json.loads((folder / "measured.json").read_text()), job.plan(folder)
    title = f"Peak memory of {job}"
    note(title, "Measured activations", "MiB", [measured["activations"] / MIB])
    note(title, "Planned activations", "MiB", [planned["memory"]["activations"] / MIB])
    peak = note(title, "Measured", "MiB", [sum(measured.values()) / MIB])
    error = note(title, "Planned", "MiB", [planned["peak"] / MIB]) / peak - 1
    return f"plan's peak for {job} is off by {error:+.1%}; {verdict(abs(error) <= TOLERANCE, f'{TOLERANCE:.0%}')}"


def peaks(_: argparse.Namespace) -> list[str]:
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root) / str(number) for number in range(len(JOBS))]
        for job, folder in zip(JOBS, folders, strict=True):
            job.write(folder)
        script = [sys.executable, ROOT / "bench" / "plan_peaks_rank.py", *folders]
        lines_of(COMMAND, "run", f"--ranks={RANKS}", "--", *script)
        return [*map(compare, JOBS, folders)]
