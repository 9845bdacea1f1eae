"""An environment for each framework that pins its own Transformers. All take PyTorch and DeepSpeed from this one."""

import hashlib
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from installations import cached
from support import run

# Each framework, and what training on text needs of its requirements. The rest is for GPUs, media and web pages.
REQUIREMENTS = {
    "llamafactory==0.9.5": "transformers==5.6.0 accelerate==1.11.0 peft==0.18.1 trl==0.24.0 datasets==4.0.0 "
    "kernels<0.12 torchdata==0.11.0 tyro<0.9 av<=16 fire matplotlib omegaconf scipy sentencepiece tiktoken",
    "ms-swift==4.6.0": "transformers==5.19.0 peft<0.21 trl<1 datasets<4.8.5 addict attrdict binpacking dacite fastapi "
    "importlib-metadata json-repair matplotlib modelscope nltk openai rouge scipy sentencepiece simplejson "
    "sortedcontainers tiktoken uvicorn zstandard",
    "axolotl==0.21.0": "transformers==5.20.1 accelerate==1.15.0 peft==0.21.2 trl==1.14.1 datasets==5.0.1 "
    "kernels<0.18 addict art colorama fastcore fire mistral-common==1.12.0 numba posthog==6.7.11 python-dotenv scipy "
    "sentencepiece wandb bitsandbytes==0.50.2 torchao==0.18.0 axolotl-contribs-mit==0.0.6 "
    "axolotl-contribs-lgpl==0.0.7 evaluate zstandard",
    "openrlhf==0.11.2": "transformers==5.15.0 jsonlines pylatexenc torchdata",
}


def add_torchaudio(folder, outer):
    """LLaMA-Factory imports it. pip's build needs a PyTorch for CUDA, and conda-forge's PyTorch is for CPUs."""
    if not (Path(sys.prefix) / "conda-meta").exists():
        run(folder / "bin/python", "-m", "pip", "install", "--no-deps", "torchaudio", timeout=3600)
        return
    package = f"torchaudio=2.10.0=cpu_py{sysconfig.get_config_var('py_version_nodot')}*"
    run("micromamba", "create", "-y", "--no-deps", "-p", folder / "audio", "-c", "conda-forge", package, timeout=3600)
    outer.write_text(f"{outer.read_text()}{next(folder.glob('audio/lib/python*/site-packages'))}\n")


def python_with(name):
    (framework,) = (pinned for pinned in REQUIREMENTS if pinned.startswith(f"{name}=="))
    others = [*REQUIREMENTS[framework].split(), f"torch=={metadata.version('torch')}"]
    packages = sysconfig.get_path("purelib")

    def make(folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        (own,) = folder.glob("lib/python*/site-packages")
        (own / "outer.pth").write_text(f"{packages}\n")
        install = [folder / "bin/python", "-m", "pip", "install", "--no-compile"]
        run(*install, *others, timeout=3600)
        run(*install, "--no-deps", framework, timeout=3600)
        if name == "llamafactory":
            add_torchaudio(folder, own / "outer.pth")

    key = hashlib.sha256(
        " ".join([framework, *others, packages, *["torchaudio"] * (name == "llamafactory")]).encode()
    ).hexdigest()[:8]
    return cached(f"{name}-{key}", make) / "bin/python"
