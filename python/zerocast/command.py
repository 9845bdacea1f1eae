"""The `zerocast` command, which the wheel keeps inside the package.

The wheel also installs this file outside the package, so that the command starts without importing PyTorch. It must
therefore import nothing of the package.
"""

import os
import re
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def _folder_of(package: str) -> Path | None:
    """Finds a package without running it."""
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


_package = _folder_of("zerocast") or Path(__file__).parent
_installed = _package / "bin" / "zerocast"
PROGRAM = _installed if _installed.exists() else _package.parent.parent / "build" / "zerocast"


def _library_folders(torch: Path) -> list[str]:
    """Where this PyTorch has NCCL and cuBLASLt: in itself, in NVIDIA's wheels beside it, or in a conda environment."""
    folders = [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]
    if Path(sys.prefix, "conda-meta").exists():
        folders.append(Path(sys.prefix, "lib"))
    names = ("libnccl.so.2", "libcublasLt.so.12", "libcublasLt.so.13")
    return [str(folder) for folder in folders if any((folder / name).exists() for name in names)]


def _describe(torch: Path) -> dict[str, str]:
    """For `zerocast doctor`. A PyTorch for CPUs has None for its CUDA."""
    try:
        text = (torch / "version.py").read_text()
    except OSError:
        return {}
    values = dict(re.findall(r"""^(\w+)\b.*= *['"](.*)['"]""", text, re.MULTILINE))
    return {"ZEROCAST_TORCH_VERSION": values.get("__version__", "?"), "ZEROCAST_TORCH_CUDA": values.get("cuda", "")}


def main() -> None:
    if torch := _folder_of("torch"):
        # Not LD_LIBRARY_PATH, which would change what the programs of `zerocast run` load.
        if path := ":".join(filter(None, [os.environ.get("ZEROCAST_LIBRARY_PATH"), *_library_folders(torch)])):
            os.environ["ZEROCAST_LIBRARY_PATH"] = path
        if sys.argv[1:2] == ["doctor"]:
            os.environ.update(_describe(torch))
    # Python ignores these two, and the program and its ranks would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(PROGRAM, sys.argv)
