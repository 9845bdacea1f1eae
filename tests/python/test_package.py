"""The PyTorch package. The programs in ranks/ do the checking that needs a job."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from installations import GIT_URL, PYTORCH_FOR_CUDA, check_beside_pytorch, install, oldest_toolkit
from real_models import CASES
from support import COMMAND, ROOT, TEXT, run
from test_doctor import PROGRAMS, library, problems

RANKS = Path(__file__).parent / "ranks"
ON_CPU = os.environ | {"DS_ACCELERATOR": "cpu"}
ENVIRONMENT = ON_CPU | {"PYTHONPATH": str(ROOT / "python")}
TWO = [COMMAND, "run", "--ranks=2", "--", sys.executable]
JOB = RANKS / "small_job.py"


@pytest.fixture(scope="module")
def errors():
    return json.loads(run(*TWO, RANKS / "real_models.py", env=ENVIRONMENT).stdout)


@pytest.mark.parametrize("case", CASES)
def test_every_stage_matches_one_plain_process(errors, case):
    assert [error <= 1e-4 for error in errors[case]] == [True] * 4, errors[case]


def losses(*command):
    lines = run(*command, env=ENVIRONMENT, timeout=1200).stdout.splitlines()
    return [float(line.split()[1]) for line in lines if line.startswith("loss ")]


@pytest.mark.slow
def test_every_launcher_gives_the_same_run():
    expected = losses(*TWO, JOB, "zerocast", 2)
    assert expected[-1] < 0.7 * expected[3]
    assert losses(sys.executable, JOB, "zerocast", 2, "spawn") == expected
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    assert losses(*torchrun, JOB, "zerocast", 2) == expected
    assert losses(sys.executable, JOB, "zerocast", 2)[:4] == pytest.approx(expected[:4])


def test_an_exception_on_one_rank_reaches_the_other():
    assert (
        "rank 1 gave up: KeyError('no data')" in run(*TWO, JOB, "zerocast", 3, "fail", env=ENVIRONMENT, status=1).stderr
    )


def test_a_failure_within_backward_ends_the_process_without_a_crash():
    done = run(sys.executable, JOB, "zerocast", 2, "fail-in-backward", env=ENVIRONMENT, status=1)
    assert "modified by an inplace operation" in done.stderr


@pytest.mark.alone
def test_ctrl_c_ends_a_wait():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts background jobs with the signal ignored, and that is inherited.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*TWO, JOB, "zerocast", "1", "stall"], env=ENVIRONMENT, **pipes) as job:
        try:
            assert job.stdout.readline().startswith("loss")
            time.sleep(2)
            first_rank = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[0]
            os.kill(int(first_rank), signal.SIGINT)
            report = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert "zerocast/_library.py" in report
    assert "KeyboardInterrupt" in report


@pytest.fixture(scope="module")
def wheel():
    names = run(ROOT / "dev", "wheel", timeout=1800).stdout.split()
    (companion,) = (name for name in names if "zerocast_deepspeed-" in name)
    (main,) = {*names} - {companion}
    return ROOT / main


@pytest.mark.slow
def test_the_wheel_runs_the_example(tmp_path, wheel):
    # It borrows PyTorch and Transformers, which are large.
    run(sys.executable, "-m", "venv", "--system-site-packages", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", wheel)
    example = [programs / "python", ROOT / "examples" / "finetune_gpt2.py", TEXT, "--steps=3"]
    assert "step 3" in run(programs / "zerocast", "run", "--ranks=2", "--", *example, cwd=tmp_path, env=ON_CPU).stdout


def architectures_in(binary):
    """Of the ELF files for GPUs, machine 190, within it. Version 8 of their format moved the number by a byte."""
    starts = (match.start() for match in re.finditer(b"\x7fELF", binary))
    return {binary[at + 48 + (binary[at + 8] >= 8)] for at in starts if binary[at + 18] == 190}


@pytest.mark.slow
def test_the_wheel_has_code_that_every_driver_reads_and_none_of_nvidias_libraries(wheel):
    assert "-cp310-abi3-manylinux_" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if re.search("/lib(cu|nccl|mpi)", name)]
        for name in ("zerocast/libzerocast-core.so", "zerocast/bin/zerocast"):
            # Compression would hide both the machine code and the PTX.
            contents = archive.read(name)
            assert architectures_in(contents) == {80, 90, 100, 120}
            assert b".target sm_80" in contents


@pytest.mark.slow
@pytest.mark.parametrize("cuda", PYTORCH_FOR_CUDA)
def test_the_wheel_beside_pytorch(tmp_path, wheel, cuda):
    programs = install(wheel, cuda)
    assert re.fullmatch(r"12\.[89], for sm_80, sm_90, sm_100, sm_120", check_beside_pytorch(programs, cuda, tmp_path))


@pytest.mark.slow
def test_git_with_the_oldest_nvcc_and_no_nccl(tmp_path):
    programs = install(GIT_URL, 12, CUDA_HOME=str(oldest_toolkit()))
    assert check_beside_pytorch(programs, 12, tmp_path) == "12.0, for sm_80, sm_90"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_git_with_the_nvcc_at_hand(tmp_path):
    version = re.search(r"release ([\d.]+)", run("nvcc", "--version").stdout)[1]
    programs = install(GIT_URL, 13, "--config-settings=setup-args=-Dgpu_architectures=90", CUDA_HOME="")
    assert check_beside_pytorch(programs, 13, tmp_path) == f"{version}, for sm_90"


@pytest.mark.slow
def test_a_build_without_cuda_says_so_through_pip_and_on_a_gpu_machine(tmp_path):
    (nvcc := tmp_path / "bin" / "nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'")
    nvcc.chmod(0o755)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    # The level of optimisation only saves time.
    pip = [programs / "pip", "install", "-q", "--no-deps", "--config-settings=setup-args=-Doptimization=0", GIT_URL]
    in_terminal = ["script", "-qec", shlex.join(map(str, pip)), os.devnull]
    shown = run(*in_terminal, env=os.environ | {"CUDA_HOME": str(tmp_path)}, stdin=subprocess.DEVNULL, timeout=1800)
    assert "WITHOUT CUDA, for CPUs only: its nvcc was 11.8" in shown.stdout

    driver = library(tmp_path / "libcuda.so.1", PROGRAMS / "listing_driver.c")
    with_gpus = os.environ | {"LD_LIBRARY_PATH": str(driver.parent)}
    cure = "built without CUDA, as its nvcc was 11.8; install the wheel"
    (problem, *_) = problems(run(programs / "zerocast", "doctor", env=with_gpus, status=1).stdout)
    assert cure in problem
    train = [programs / "zerocast", "train", "--data", TEXT, "--ranks=2", "--steps=1"]
    assert run(*train, "--device=cuda", env=with_gpus, status=2).stderr.count(cure) == 2
    assert run(*train, env=with_gpus).stderr.count(cure) == 1
