"""Unpacks the programs beside the Python package, finds what the machine has, and starts ranks on its first GPU."""

import os
import platform
import shutil
import subprocess
import sys
import time
from importlib import metadata, util
from pathlib import Path

from runner import Skip

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
PACK = ROOT / "build" / "gpu-pack" / "programs.tar.gz"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
CORES = len(os.sched_getaffinity(0))
PACKAGES = ("torch", "transformers", "accelerate", "xxhash")
SETTINGS = {
    # Ranks that share a GPU talk through sockets, and jobs run side by side.
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    # TF32 rounds products to 10 bits, which is beyond the tolerance.
    "NVIDIA_TF32_OVERRIDE": "0",
    # On a GPU, Transformers would download kernels.
    "USE_HUB_KERNELS": "0",
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
}
# NCCL lets ranks share a GPU only if each seems to be a node of its own.
AS_OWN_NODE = ["sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$@"', "sh"]


def libraries_in_wheels():
    """NCCL and cuBLASLt, as PyTorch's wheels install them. The folders' names differ between CUDA 12 and 13."""
    spec = util.find_spec("nvidia")
    folders = map(Path, spec.submodule_search_locations if spec else [])
    return [
        path for folder in folders for name in ("nccl", "cublasLt") for path in folder.glob(f"*/lib/lib{name}.so.*")
    ]


def version_of(package):
    return next((found.version for found in metadata.distributions(name=package)), None)


def joined(*paths):
    return os.pathsep.join(str(path) for path in paths if path)


class Machine:
    def __init__(self, scratch, out, is_simulated):
        self.out, self.is_simulated = out, is_simulated
        self.unusable = None  # why no check can run, once that is known
        self.sanitizer = shutil.which("compute-sanitizer", path=joined(os.environ.get("PATH"), TOOLKIT / "bin"))
        # The layout is a wheel's, in which the package finds its library and the command finds the package.
        self._package = scratch / "site" / "zerocast"
        shutil.copytree(ROOT / "python" / "zerocast", self._package, ignore=shutil.ignore_patterns("__pycache__"))
        subprocess.run(["tar", "-xzf", PACK, "-C", self._package, "--no-same-owner"], check=True)
        if is_simulated:
            self._prepare_simulator()
        self._environment = {"NCCL_DEBUG": "WARN"} | os.environ | SETTINGS | {"ZC_SIM_GPUS": "1"}
        self._environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        for name in ("DS_ACCELERATOR", "MASTER_PORT", "PYTHONDONTWRITEBYTECODE"):
            self._environment.pop(name, None)
        torch = util.find_spec("torch")
        if torch and torch.cached and not Path(torch.cached).exists():
            # A read-only installation without bytecode would be compiled again by every rank.
            self._environment["PYTHONPYCACHEPREFIX"] = str(scratch / "bytecode")

    def _prepare_simulator(self):
        (self._package / "libzerocast-core.so").unlink()  # the package would prefer it to the simulated one
        # The simulator's part in PyTorch fits only the one that it was built for. Without it, a rank builds its own.
        built_for, torch = self._package / "torch-sim-origin", util.find_spec("torch")
        if built_for.exists() and torch and built_for.read_text().strip() == torch.origin:
            (self._package / "bin" / "libtorch-sim.so").touch()  # copying the tree may have made its sources newer
            return
        (self._package / "bin" / "libtorch-sim.so").unlink(missing_ok=True)

    def describe(self):
        return {
            "pack_commit": (self._package / "commit").read_text().strip(),
            "system": platform.platform(),
            "cores": CORES,
            "python": platform.python_version(),
            "packages": {package: version_of(package) for package in PACKAGES},
            "libraries_in_wheels": [*map(str, libraries_in_wheels())],
            "compute_sanitizer": self.sanitizer,
        }

    def program(self, name):
        return self._package / "bin" / (f"{name}-sim" if self.is_simulated else name)

    def launch(self, attempt, ranks, *command):
        """Runs a C program on each rank."""
        folders = [path.parent for path in libraries_in_wheels()]
        path = joined(*folders, os.environ.get("LD_LIBRARY_PATH"), TOOLKIT / "lib64")
        return self._launch(attempt, ranks, [], command, {"LD_LIBRARY_PATH": path})

    def launch_python(self, attempt, ranks, *arguments, wrapper=(), is_alone=False):
        """Runs Python on each rank. The package must find PyTorch's NCCL by itself."""
        if missing := [package for package in PACKAGES if not util.find_spec(package)]:
            raise Skip(f"{sys.executable} lacks {', '.join(missing)}; PYTHON names another interpreter")
        more = {"PYTHONPATH": joined(self._package.parent, os.environ.get("PYTHONPATH"))}
        more["GPU_TEST_DEADLINE"] = str(time.time() + attempt.deadline - time.monotonic())
        if is_alone:
            more["OMP_NUM_THREADS"] = str(CORES)
        if self.is_simulated:
            more["PYTHONPATH"] = joined(HERE.parent / "pytorch", more["PYTHONPATH"])
            more["ZC_SIM_LIBRARY"] = str(self._package / "bin" / "libzerocast-sim.so")
        command = [*wrapper, sys.executable, *arguments]
        output = self._launch(attempt, ranks, ["--replace-deepspeed"], command, more)
        if why := attempt.facts.pop("skip", None):
            raise Skip(why)
        return output

    def _launch(self, attempt, ranks, flags, command, more):
        if self.unusable:
            raise Skip(self.unusable)
        launcher = [self._package / "bin" / "zerocast", "run", f"--ranks={ranks}", *flags, "--"]
        # Jobs that run side by side must not each take all the cores.
        environment = self._environment | {"OMP_NUM_THREADS": "1" if self.is_simulated else "2"} | more
        return attempt.run([*launcher, *(AS_OWN_NODE if ranks > 1 else []), *command], environment)
