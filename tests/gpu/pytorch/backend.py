"""Builds and loads the libraries that give PyTorch the simulated GPU. That must come before `import torch`."""

import ctypes
import fcntl
import importlib.machinery
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SOURCES = [HERE / "device.cpp", HERE / "operators.cpp"]
TORCH = Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent


def build(simulator):
    """Beside the simulator, unless it is there and newer than its sources. It depends on this very PyTorch."""
    target = Path(simulator).with_name("libtorch-sim.so")
    inputs = [*SOURCES, ROOT / "tests" / "gpu" / "sim" / "framework.h", TORCH / "version.py"]
    with open(simulator, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists() or target.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
            # conda keeps the headers apart from the package.
            headers = [f"-isystem{folder / 'include'}" for folder in (TORCH, Path(sys.base_prefix))]
            flags = ["-std=c++20", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{ROOT}", *headers]
            libraries = [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            # As one unit, since nearly all of the time goes to PyTorch's headers.
            unit = "".join(f'#include "{source}"\n' for source in SOURCES)
            command = [os.environ.get("CXX", "c++"), *flags, "-xc++", "-", "-o", f"{target}.part", *libraries]
            subprocess.run(command, input=unit, text=True, check=True)
            os.replace(f"{target}.part", target)
    return target


def load(simulator):
    """PyTorch's own C++ library comes first, as it may need a newer one than the system's."""
    ctypes.CDLL(str(TORCH / "lib" / "libc10.so"))
    library = ctypes.CDLL(simulator, ctypes.RTLD_GLOBAL)
    library.sim_framework_start()
    ctypes.CDLL(str(build(simulator)))
    return library


if __name__ == "__main__":
    build(sys.argv[1])
