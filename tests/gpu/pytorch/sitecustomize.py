"""With this folder on PYTHONPATH, PyTorch and Zerocast run on the simulated GPU that ZC_SIM_LIBRARY names.

With ZC_SIM_DEFAULT_DEVICE=1 the rank's GPU is PyTorch's default device, for scripts that were written for CPUs.
"""

import importlib.machinery
import os
import sys


class Importer:
    """Acts before `torch`, before `torch.cuda`, which looks for its bindings as it loads, and after `torch`."""

    def find_spec(self, name, path, target=None):
        if name == "torch.cuda":
            import cuda_bindings

            cuda_bindings.install(self.simulator)
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        execute = spec.loader.exec_module

        def execute_on_the_gpu(module):
            import backend

            self.simulator = backend.load(os.environ["ZEROCAST_LIBRARY"])
            execute(module)
            sys.meta_path.remove(self)
            import cuda_bindings
            import nccl_groups

            cuda_bindings.finish()
            nccl_groups.install(self.simulator)
            if os.environ.get("ZC_SIM_DEFAULT_DEVICE") == "1":
                module.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
                module.set_default_device("cuda")

        spec.loader.exec_module = execute_on_the_gpu
        return spec


if library := os.environ.get("ZC_SIM_LIBRARY"):
    os.environ["ZC_SIM_LIBRARY"] = os.environ["ZEROCAST_LIBRARY"] = os.path.abspath(library)
    sys.meta_path.insert(0, Importer())
