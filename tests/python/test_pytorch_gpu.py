"""The PyTorch package on the simulated GPU, which tests/gpu/pytorch makes PyTorch's CUDA device."""

import functools
import json
import os
import re
import shutil
import sys

import own_collectives
import pytest
import test_trainer
import torch
from pipelines import CHECKS as PIPELINES
from real_models import CASES as MODELS
from support import BUILD, COMMAND, ROOT, run, shared
from test_package import RANKS
from twins import STAGES

LIBRARY, BACKEND = BUILD / "tests" / "gpu" / "libzerocast-sim.so", ROOT / "tests" / "gpu" / "pytorch"
pytestmark = [
    pytest.mark.skipif(not LIBRARY.exists(), reason="the simulated GPU needs the CUDA toolkit's headers"),
    pytest.mark.skipif(
        bool(torch.version.cuda), reason="the simulated GPU needs a PyTorch that was built without CUDA"
    ),
]
SLOW = pytest.mark.slow


def machine(package=ROOT / "python", **settings):
    variables = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    variables |= {"PYTHONPATH": f"{package}:{BACKEND}", "PATH": f"{BUILD}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    variables["USE_HUB_KERNELS"] = "0"  # on a GPU, Transformers would download some
    return variables | {f"ZC_SIM_{name.upper()}": str(its) for name, its in ({"library": LIBRARY} | settings).items()}


def on(ranks, *command, status=0, **settings):
    launcher = [COMMAND, "run", f"--ranks={ranks}", "--replace-deepspeed", "--", sys.executable]
    return run(*launcher, *command, env=machine(**settings), status=status, timeout=3600)


@pytest.mark.parametrize(("ranks", "seeds"), [(2, 7), pytest.param(2, 50, marks=SLOW), pytest.param(4, 50, marks=SLOW)])
def test_trainer_matches_plain_pytorch_at_every_stage_and_with_offload(ranks, seeds):
    errors = json.loads(on(ranks, RANKS / "seeded_trainer.py", 100 * ranks, seeds).stdout.splitlines()[-1])
    assert len(errors) == 7
    assert [error <= 1e-4 for its in errors.values() for error in its] == [True] * seeds, errors


QUICK_CASES = ("llama at stage 3",)


@pytest.fixture(scope="module")
def trainer_results(tmp_path_factory):
    @functools.cache
    def results(quick):
        names = [name for name in test_trainer.CASES if (name in QUICK_CASES) == quick]
        return test_trainer.run_cases(test_trainer.save_models(tmp_path_factory), names, machine())

    return results


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK_CASES else SLOW) for name in test_trainer.CASES]
)
def test_a_run_of_trainer_or_accelerate_and_its_resumption_match(trainer_results, name):
    test_trainer.test_a_run_and_its_resumption_match_one_plain_process(trainer_results(name in QUICK_CASES), name)


def test_ordinary_scripts_get_what_plain_pytorch_gives():
    scripts = sorted(shared("cases/defaults").glob("*.py"))
    printed = on(2, RANKS / "scripts.py", *scripts, default_device=1).stdout.split()
    assert scripts
    assert [script.stem for script in scripts if script.stem not in printed] == []


@SLOW
def test_models_with_the_habits_of_real_ones_match():
    errors = json.loads(on(2, RANKS / "real_models.py", default_device=1).stdout)
    assert [error <= 1e-4 for its in errors.values() for error in its] == [True] * len(MODELS) * len(STAGES), errors


@SLOW
def test_random_programs_match():
    assert json.loads(on(2, RANKS / "random_programs.py", 5000, 40, default_device=1).stdout)["programs"] == 40


@SLOW
def test_pipelines_match(tmp_path):
    assert on(4, RANKS / "pipelines.py", tmp_path, default_device=1).stdout.split() == list(PIPELINES)


ON_GPU = [
    f"{name}-{stage}" if takes_stage else name
    for name, takes_stage in re.findall(r"^def check_(\w+)\((stage)?\)", (RANKS / "on_gpu.py").read_text(), re.M)
    for stage in (STAGES if takes_stage else [None])
]
QUICK = [name for name in ON_GPU if not name.endswith(("-0", "-2"))]


@functools.cache
def checks_on_gpu(quick, **settings):
    names = [name for name in ON_GPU if (name in QUICK) == quick]
    return on(2, RANKS / "on_gpu.py", *names, status=None, default_device=1, mebibytes=64, **settings)


@pytest.mark.parametrize("check", [pytest.param(name, marks=[] if name in QUICK else SLOW) for name in ON_GPU])
def test_on_two_ranks(check):
    job = checks_on_gpu(check in QUICK)
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != ON_GPU[-1], job.stderr


# A call of the runtime waits for the stream that it is given, and makes that wait. None is the default stream.
WAIT = re.compile(
    r"[\w.]+\.stream\(\)|[\w.]+\.wait_stream\(.*\)|work\.wait\(\)(?!  # on the host)"
    r"|stream\.synchronize\(\)|current\(\)\.accelerator\.synchronize\(\)"
)
WAITS = [
    pytest.param(path, match.span(), id=f"{path.name}:{path.read_text().count(chr(10), 0, match.start()) + 1}")
    for path in sorted((ROOT / "python").rglob("*.py"))
    for match in WAIT.finditer(path.read_text())
]


@SLOW
@pytest.mark.parametrize(("path", "span"), WAITS)
def test_removing_any_one_wait_fails(tmp_path, path, span):
    shutil.copytree(ROOT / "python", package := tmp_path / "python")
    (tmp_path / "build").symlink_to(BUILD)
    text = path.read_text()
    (package / path.relative_to(ROOT / "python")).write_text(f"{text[: span[0]]}None{text[span[1] :]}")
    job = checks_on_gpu(True, package=package)
    assert re.search("a race|no one launch order|AssertionError: (off by|the default stream)", job.stderr), (
        job.stdout + job.stderr
    )


@functools.cache
def own_collectives_on(ranks):
    names = own_collectives.names_for(ranks)
    return on(ranks, RANKS / "own_collectives.py", *names, status=None, default_device=1)


@pytest.mark.parametrize(
    ("ranks", "check"),
    [
        pytest.param(ranks, name, marks=[SLOW] * (ranks > 2))
        for ranks in (2, 3, 4)
        for name in own_collectives.names_for(ranks)
    ],
)
def test_a_scripts_own_collectives_keep_one_launch_order(ranks, check):
    job = own_collectives_on(ranks)
    assert check in job.stdout.split(), job.stderr
    assert job.returncode == 0 or check != own_collectives.names_for(ranks)[-1], job.stderr


def test_an_asynchronous_collective_does_not_hold_up_the_scripts_stream():
    report = on(2, RANKS / "mishaps.py", "reading_a_sum_that_is_not_awaited", status=None).stderr
    assert "a race: aten::add reads memory that" in report


def test_the_simulator_reports_ranks_that_launch_in_two_orders():
    assert "in the other order" in on(2, RANKS / "mishaps.py", "two_orders", status=1).stderr


@pytest.mark.parametrize(
    ("mistake", "status", "words"),
    [
        ("x + torch.ones(2)", 1, "on the same device"),
        ("ctypes.string_at(x.data_ptr(), 1)", 99, "the host touched device memory"),
        ("torch.cuda.set_stream(torch.cuda.Stream()); x + 1", 99, "a race: aten::add reads memory that aten::fill_"),
    ],
)
def test_the_simulator_reports(mistake, status, words):
    script = f"import ctypes, torch; x = torch.ones(2, device='cuda'); {mistake}"
    assert words in run(sys.executable, "-c", script, env=machine(), status=status).stderr


def test_a_thread_may_ask_the_simulator_while_another_computes():
    script = """import threading, torch
x, event, is_over = torch.ones(2, device="cuda"), torch.cuda.current_stream().record_event(), threading.Event()
threading.Thread(target=lambda: [event.query() for _ in iter(is_over.is_set, True)]).start()
for number in range(300): x.set_(torch.full([2], float(number)).cuda().untyped_storage()).cpu()
is_over.set()
print(x.sum().item())"""
    assert float(run(sys.executable, "-c", script, env=machine(), timeout=120).stdout) == 598


def test_ctrl_c_ends_a_wait_on_autograds_thread():
    report = on(2, RANKS / "mishaps.py", "ctrl_c_in_backward", status=None).stderr
    assert "rank 0 was interrupted in zerocast.barrier" in report
    assert "KeyboardInterrupt" in report


def test_a_failed_job_ends_a_rank_in_one_of_pytorchs_collectives():
    report = on(2, RANKS / "mishaps.py", "failure_during_a_collective", status=1).stderr
    assert "rank 0 is in a collective of torch.distributed, and ends: rank 1 gave up: 'no data'" in report


TOO_MANY = "more ranks than GPUs: 2 ranks on this node, and 1 GPU; start at most 1"


@pytest.mark.parametrize(
    ("settings", "unset", "words"),
    [
        ({"gpus": 1}, [], TOO_MANY),
        pytest.param({"gpus": 1}, ["LOCAL_WORLD_SIZE", "LOCAL_SIZE"], TOO_MANY, id="no local size"),
        pytest.param({"nccl": 21000}, [], "2.26", marks=SLOW),
    ],
)
def test_each_rank_gets_the_cause_and_the_cure(settings, unset, words):
    script = f"""import os, zerocast
for name in {unset}: os.environ.pop(name, None)
try: zerocast.init_distributed()
except RuntimeError as error: os.write(1, f"{{error}}\\n".encode())"""
    lines = on(2, "-c", script, **settings).stdout.splitlines()
    assert [words in line for line in lines] == [True, True], lines


def test_ranks_may_share_a_gpu_where_nccl_lets_them(monkeypatch):
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    script = "import zerocast; zerocast.init_distributed(); print(zerocast.world.current().device)"
    assert on(2, "-c", script, gpus=1).stdout.count("cuda:0") == 2
