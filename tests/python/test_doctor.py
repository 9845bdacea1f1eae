"""`zerocast doctor`, where NVIDIA's libraries are found, and what a job says on a machine that cannot run it."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import BUILD, COMMAND, ROOT, TEXT, run

SIMULATED = BUILD / "tests" / "gpu" / "zerocast-sim"
PROGRAMS = ROOT / "tests" / "programs"
needs_simulator = pytest.mark.skipif(
    not SIMULATED.exists(), reason="the simulated GPU needs the CUDA toolkit's headers"
)
NO_GPUS = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def library(path, *sources):
    path.parent.mkdir(parents=True, exist_ok=True)
    run("cc", "-shared", "-fPIC", "-D_GNU_SOURCE", f"-I{ROOT}", f"-I{ROOT}/include", "-o", path, *sources)
    return path


def library_of(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".c").write_text(code)
    return library(path, path.with_suffix(".c"))


def nccl(folder, version):
    return library_of(folder / "libnccl.so.2", f"int ncclGetVersion(int *v) {{ *v = {version}; return 0; }}")


def cublaslt(folder, major):
    return library_of(folder / f"libcublasLt.so.{major}", "void cublasLtCreate(void) {}")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The environment of a machine whose driver lists two GPUs."""
    made = library(tmp_path_factory.mktemp("driver") / "libcuda.so.1", PROGRAMS / "listing_driver.c")
    return os.environ | {"LD_LIBRARY_PATH": str(made.parent), "ZC_SIM_GPUS": "2"}


def fact(report, subject):
    return re.search(rf"^{subject}  +(.*)", report, re.M)[1]


def problems(report):
    return re.findall("^problem: (.*)", report, re.M)


def check_interfaces(folder, *headers):
    includes = [f"-I{path}" for path in (ROOT, ROOT / "include", *headers)]
    run("cc", *includes, PROGRAMS / "nvidia_interfaces.c", "-o", folder / "interfaces")
    run(folder / "interfaces")


def toolkit_headers():
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    return re.findall(r"-isystem ?(\S+)", next(c["command"] for c in commands if c["file"].endswith("gpu/driver.c")))


@needs_simulator
def test_our_declarations_are_those_of_nvidias_headers(tmp_path):
    check_interfaces(tmp_path, *toolkit_headers())


def test_a_machine_without_gpus_is_ready_for_the_cpu_only():
    report = run(COMMAND, "doctor", env=NO_GPUS).stdout
    assert fact(report, "zerocast") in run(COMMAND, "--version").stdout
    assert fact(report, "io_uring") in ("works", "refused")
    assert report.endswith("ready for jobs on the CPU\n")
    report = run(COMMAND, "doctor", "--device=cuda", env=NO_GPUS, status=1).stdout
    assert problems(report)[0].startswith("cuda cannot be used")
    assert "ready" not in report


def test_limits_are_the_processs_own():
    script = 'ulimit -Sn 100 && ulimit -Hn 200 && ulimit -l 32 && exec "$0" doctor --device=cpu --ranks=256'
    report = run("taskset", "-c", min(os.sched_getaffinity(0)), "bash", "-c", script, COMMAND).stdout
    assert fact(report, "descriptors") == "100, which a job may raise to 200"
    assert fact(report, "locked memory") == "32.0 KiB"
    assert "warning: 200 descriptors are too few" in report
    assert "warning: 256 ranks would share 1 core," in report


@pytest.mark.parametrize("flag", ["--device=tpu", "--ranks=0", "now"])
def test_a_wrong_flag_exits_with_2(flag):
    assert flag.split("=")[0] in run(COMMAND, "doctor", flag, status=2).stderr


@needs_simulator
def test_a_sound_gpu_machine(driver):
    report = run(SIMULATED, "doctor", env=driver | {"ZC_SIM_DRIVER": "14020", "ZC_SIM_NCCL": "22600"}).stdout
    assert fact(report, "driver").endswith("for CUDA 14.2")
    assert "1: Model 101, compute capability 9.1, 81.0 GiB" in report
    assert fact(report, "NCCL").startswith("2.26.0 ")
    assert report.endswith("ready for jobs on 2 GPUs\n")


@needs_simulator
@pytest.mark.parametrize(
    ("settings", "flags", "words"),
    [
        ({"ZC_SIM_DRIVER": "11040"}, [], r"supports CUDA 11\.4.* install driver \d+ or later$"),
        ({"ZC_SIM_NCCL": "22501"}, [], r"NCCL 2\.25\.1 .* too old.* NCCL 2\.26 or later"),
        ({"ZC_SIM_NCCL": "2708"}, [], r"NCCL 2\.7\.8 .* too old"),
        ({}, ["--ranks=3"], "more ranks than GPUs.* start at most 2"),
        ({"ZEROCAST_TORCH_VERSION": "2.13.0", "ZEROCAST_TORCH_CUDA": ""}, [], "PyTorch was built without CUDA"),
        ({"ZEROCAST_TORCH_VERSION": "9.0.0", "ZEROCAST_TORCH_CUDA": "14.0"}, [], "PyTorch needs CUDA 14"),
    ],
)
def test_each_fault_is_one_problem_but_not_for_the_cpu(driver, settings, flags, words):
    (problem,) = problems(run(SIMULATED, "doctor", *flags, env=driver | settings, status=1).stdout)
    assert re.search(words, problem)
    run(SIMULATED, "doctor", *flags, "--device=cpu", env=driver | settings)


@needs_simulator
def test_one_gpu_needs_no_nccl(driver):
    assert "warning: NCCL 2.18.1" in run(SIMULATED, "doctor", "--ranks=1", env=driver | {"ZC_SIM_NCCL": "21801"}).stdout


def test_a_chosen_folder_comes_before_the_system_and_a_broken_file_is_named(tmp_path):
    chosen, system = nccl(tmp_path / "chosen", 22703), nccl(tmp_path / "system", 22105)
    cublaslt(tmp_path, 12)  # the real one is slow to load
    environment = NO_GPUS | {"LD_LIBRARY_PATH": str(system.parent), "ZEROCAST_LIBRARY_PATH": f":{tmp_path}"}
    assert fact(run(COMMAND, "doctor", env=environment).stdout, "NCCL") == f"2.21.5 ({system})"
    environment["ZEROCAST_LIBRARY_PATH"] += f":{chosen.parent}"
    report = run(COMMAND, "doctor", "--device=cuda", env=environment, status=1).stdout
    assert f"NCCL 2.27.3 ({chosen}) lacks ncclGetErrorString" in report
    chosen.write_text("no library")
    assert f"cannot be loaded ({chosen}:" in run(COMMAND, "doctor", "--device=cuda", env=environment, status=1).stdout


def test_cublaslt_suits_the_driver(tmp_path, driver):
    for version, made in {"12040": cublaslt(tmp_path, 12), "13000": cublaslt(tmp_path, 13)}.items():
        environment = driver | {"ZC_SIM_DRIVER": version, "ZEROCAST_LIBRARY_PATH": str(tmp_path)}
        assert fact(run(COMMAND, "doctor", "--device=cpu", env=environment).stdout, "cuBLASLt") == str(made)


def test_the_installed_command_finds_pytorchs_libraries_without_importing_it(tmp_path):
    for package in ("torch", "zerocast/bin"):
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package.split("/")[0] / "__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch/version.py").write_text("__version__ = '2.8.0+cu128'\ncuda: Optional[str] = '12.8'\n")
    (tmp_path / "zerocast/bin/zerocast").symlink_to(COMMAND)
    shutil.copy(ROOT / "python/zerocast/command.py", tmp_path / "_zerocast_command.py")
    found = nccl(tmp_path / "nvidia/nccl/lib", 22703), cublaslt(tmp_path / "nvidia/cublas/lib", 12)
    command = [sys.executable, "-c", "from _zerocast_command import main; main()"]
    report = run(*command, "doctor", cwd=tmp_path, env=NO_GPUS).stdout
    assert fact(report, "NCCL") == f"2.27.3 ({found[0]})"
    assert fact(report, "cuBLASLt") == str(found[1])
    assert fact(report, "PyTorch") == "2.8.0+cu128, for CUDA 12.8"
    # A rank that inherited Python's way with SIGPIPE would print an error here.
    assert not run(*command, "run", "--", "sh", "-c", "yes | head -n 1", cwd=tmp_path).stderr


def sentences_of(ranks, port, device="cuda", local_rank="{}", **settings):
    """What each rank says, when they start apart and do not know how many share the node. `settings` are by rank."""
    train = [SIMULATED, "train", "--data", TEXT, "--set=zerocast.transport=shm"]  # refused once they have joined
    job = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "ZEROCAST_PORT": port, "ZEROCAST_JOB_KEY": "k" * 32}
    processes = []
    for rank in range(ranks):
        own = {f"ZC_SIM_{name.upper()}": values[rank] for name, values in settings.items()}
        place = {
            name: str(value)
            for name, value in (job | own | {"RANK": rank, "LOCAL_RANK": local_rank.format(rank)}).items()
        }
        command = [*train, f"--device={device.format(rank)}"]
        processes.append(subprocess.Popen(command, env=os.environ | place, stderr=subprocess.PIPE, text=True))
    try:
        sentences = [process.communicate(timeout=60)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [2] * ranks, sentences
    return sentences


@needs_simulator
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpus": [2] * 3}, "3 ranks on this node, and 2 GPUs; start at most 2"),
        ({"gpus": [2] * 3, "device": "cuda:{}"}, "3 ranks on this node, and 2 GPUs; start at most 2"),
        ({"gpus": [3, 3, 2], "device": "cuda:2"}, "3 ranks on this node, and 2 GPUs"),
        ({"driver": [11040] * 3}, r"driver is too old.* install driver \d+"),
        ({"nccl": [21801, 22800, 22800]}, r"NCCL 2\.18\.1 .* too old; install"),
        ({"nccl": [22800, 22800, 21801]}, r"NCCL 2\.18\.1 .* too old; install"),
    ],
)
def test_every_rank_gets_one_sentence_with_the_cause_and_the_cure(held_port, settings, words):
    for said in sentences_of(3, held_port.getsockname()[1], **settings):
        assert re.fullmatch(f"zerocast: .*{words}.*\n", said)


@needs_simulator
def test_ranks_that_each_see_only_their_own_gpu_join(held_port):
    assert "ranks on cuda use nccl" in sentences_of(2, held_port.getsockname()[1], local_rank="0", gpus=[1, 1])[0]


@needs_simulator
def test_auto_says_why_it_leaves_a_gpu_unused():
    # The CPU refuses this transport, which shows what was chosen without the time of a run.
    train = [SIMULATED, "train", "--data", TEXT, "--set=zerocast.transport=nccl"]
    said = run(*train, env=os.environ | {"ZC_SIM_DRIVER": "11040"}, status=2).stderr
    assert re.search("runs on the CPU, because .* driver is too old", said)
    assert "runs on the CPU" not in run(*train, env=os.environ | {"ZC_SIM_DRIVER": "0"}, status=2).stderr
