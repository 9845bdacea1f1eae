"""The stand-in for the `deepspeed` package. Each test has a process of its own, since it changes what imports give."""

import sys

from support import run
from test_package import ENVIRONMENT

NAMES = """
import pytest, zerocast
zerocast.replace_deepspeed()
zerocast.replace_deepspeed()
import deepspeed, deepspeed.comm as dist, torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_modules
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from deepspeed.launcher.runner import DEEPSPEED_ENVIRONMENT_NAME

assert DEEPSPEED_ENVIRONMENT_NAME == "/dev/null", "Accelerate writes the job's key there"
deepspeed.init_distributed()
dist.all_reduce(value := torch.ones(1), dist.ReduceOp.MAX)
assert (dist.get_rank(), dist.get_local_rank(), dist.get_world_size(), value) == (0, 0, 1, 1)
engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 2), config="zero3")
assert isinstance(engine, zerocast.Engine) and deepspeed.get_accelerator().device_name() == "cpu"
for statement, name in {
    "deepspeed.init_inference": "deepspeed.init_inference",
    "zerocast.init_inference": "zerocast.init_inference",
    "import deepspeed.moe.layer": "deepspeed.moe",
    "from deepspeed.ops.adam import ZenFlowCPUAdam": "deepspeed.ops.adam.ZenFlowCPUAdam",
    "deepspeed.zero.MiCS_Init": "deepspeed.zero.MiCS_Init",
    "deepspeed.get_accelerator().create_op_builder": "create_op_builder",
    "engine.timers": "engine.timers",
}.items():
    with pytest.raises(Exception, match=f"does not provide .*{name}[.] [A-Z]") as refusal:
        exec(statement)
    assert "docs/" not in str(refusal.value)
with pytest.raises(ImportError, match="use those, and set the config's expert_parallel"):
    import deepspeed.moe
"""


def python(source, **options):
    return run(sys.executable, "-c", source, env=ENVIRONMENT, **options)


def test_a_name_works_or_is_refused_by_name():
    assert python(NAMES).stderr.count("`import deepspeed` gives Zerocast") == 1


def pretend_installed(folder, name, version):
    (folder / f"{name}.py").write_text("IS_REAL = True")
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def test_a_real_deepspeed_is_shadowed_only_on_request(tmp_path):
    pretend_installed(tmp_path, "deepspeed", "0.9.9")
    pretend_installed(tmp_path, "accelerate", "9.0.0")
    late = "import zerocast, deepspeed; assert deepspeed.IS_REAL; zerocast.replace_deepspeed()"
    assert "deepspeed has been imported already" in python(late, cwd=tmp_path, status=1).stderr
    printed = python("import zerocast; zerocast.replace_deepspeed()", cwd=tmp_path).stderr
    assert "and not the installed DeepSpeed 0.9.9" in printed
    assert "tested with accelerate 1.16, and this is 9.0.0" in printed
