"""The PyTorch package. The programs in ranks/ do the checking that needs a job."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from real_models import CASES
from support import COMMAND, ROOT, TEXT, run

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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_runs_the_example_and_the_command(tmp_path, source):
    package = run(ROOT / "dev", "wheel").stdout.strip() if source == "wheel" else f"git+file://{ROOT}"
    # It borrows PyTorch and Transformers, which are large.
    run(sys.executable, "-m", "venv", "--system-site-packages", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    run(programs / "pip", "install", package, cwd=ROOT)
    assert not [
        file for file in (tmp_path / "venv").rglob("lib*.so*") if file.name.startswith(("libcu", "libnccl", "libmpi"))
    ]
    options = {"cwd": tmp_path, "env": ON_CPU}
    assert (
        "weights_hash"
        in run(programs / "zerocast", "train", "--data", TEXT, "--ranks=2", "--steps=2", **options).stdout
    )
    example = [programs / "python", ROOT / "examples" / "finetune_gpt2.py", TEXT, "--steps=3"]
    assert "step 3" in run(programs / "zerocast", "run", "--ranks=2", "--", *example, **options).stdout
