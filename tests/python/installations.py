"""Installations beside the builds of PyTorch that users have. Those are large, so they are kept between runs."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from layers import exports
from support import ROOT, TEXT, run
from test_doctor import PROGRAMS, check_interfaces, fact, library, problems

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zerocast-tests"
GIT_URL = f"git+file://{ROOT}"
# By their CUDA: the oldest PyTorch that the package takes, and the one that it is tested with.
PYTORCH_FOR_CUDA = {12: "2.8.0", 13: "2.13.0"}
IN_PYTHON = """
import ctypes, sys
from zerocast import _library
which_nccl = ctypes.CDLL(sys.argv[1]).which_nccl
which_nccl.restype = ctypes.c_char_p
print(_library.__file__, which_nccl().decode(), sep="\\n")
_library.call.world_join(_library.WorldOptions(device=b"cuda"), (bool,), _library.Handle())
"""


def cached(name, make):
    folder = CACHE / name
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        make(folder)
        (folder / "complete").touch()
    return folder


def oldest_toolkit():
    """It has nvcc and the runtime, but neither NCCL nor cuBLAS."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to fetch CUDA 12.0")
    packages = ["-c", "conda-forge", "cuda-version=12.0", "cuda-nvcc-impl"]
    return cached("cuda-12.0", lambda folder: run("micromamba", "create", "-y", "-p", folder, *packages, timeout=3600))


def install(package, cuda, *flags, **variables):
    """Into the environment that has PyTorch for this CUDA. Returns its folder of programs."""

    def make(folder):
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--no-compile", f"torch=={PYTORCH_FOR_CUDA[cuda]}", "numpy", timeout=3600)

    programs = cached(f"torch-{PYTORCH_FOR_CUDA[cuda]}-{sys.implementation.cache_tag}", make) / "bin"
    run(programs / "pip", "uninstall", "-y", "zerocast")
    run(programs / "pip", "install", *flags, package, env=os.environ | variables, cwd=CACHE, timeout=1800)
    return programs


def check_beside_pytorch(programs, cuda, folder):
    """Checks what every installation must do, and returns what the doctor says of its build for CUDA."""
    (packages,) = programs.parent.glob("lib/python*/site-packages")
    nccl = packages / "nvidia/nccl/lib/libnccl.so.2"
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
    options = {"cwd": folder, "env": clean | {"CUDA_VISIBLE_DEVICES": ""}}
    refusal = "the driver shows no GPU" if Path("/proc/driver/nvidia").exists() else "this machine has no NVIDIA driver"

    report = run(programs / "zerocast", "doctor", "--device=cuda", status=1, **options).stdout
    assert fact(report, "NCCL").endswith(f"({nccl})")
    assert Path(fact(report, "cuBLASLt")) in packages.glob(f"nvidia/*/lib/libcublasLt.so.{cuda}")
    assert f"for CUDA {cuda}." in fact(report, "PyTorch")
    assert [refusal in problem for problem in problems(report)] == [True]
    assert "warning: the trainer" not in report

    # PyTorch's runtime is in the process too, and neither must take the other's functions.
    assert all(name.startswith("zc_") for name in exports(packages / "zerocast/libzerocast-core.so"))
    sources = [
        ROOT / name for name in ("transport/nccl/library.c", "base/library.c", "base/status.c", "base/printable.c")
    ]
    probe = library(folder / "probe.so", '-DZC_VERSION=""', PROGRAMS / "nccl_probe.c", *sources, "-lutf8proc")
    done = run(programs / "python", "-c", IN_PYTHON, probe, status=1, **options)
    assert f"ZerocastError: cuda cannot be used: {refusal}" in done.stderr
    module, found = done.stdout.splitlines()
    assert Path(module).is_relative_to(packages)
    assert Path(found.partition("(")[2].removesuffix(")")).samefile(nccl), found

    train = [programs / "zerocast", "train", "--data", TEXT, "--ranks=2", "--steps=2"]
    assert run(*train, "--device=cuda", status=2, **options).stderr.count(refusal) == 2
    assert "weights_hash" in run(*train, **options).stdout
    job = [programs / "python", ROOT / "tests/python/ranks/small_job.py", "zerocast", 3]
    printed = run(programs / "zerocast", "run", "--ranks=2", "--", *job, **options).stdout
    losses = re.findall(r"loss (\S+)", printed)
    assert float(losses[-1]) < 0.7 * float(losses[3])

    # These wheels leave out a few of the runtime's headers, which any toolkit has.
    check_interfaces(folder, *packages.glob("nvidia/*/include"), *oldest_toolkit().glob("targets/*/include"))
    return fact(report, "CUDA build")
