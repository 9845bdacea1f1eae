"""Offload in `zerocast train`: the same bits, the memory budget, and folders that will not do."""

import os
import resource
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, TEXT, plan, run, sets, train

REPRODUCIBLE = sets("zerocast.reproducible=true", "train_batch_size=12", "train_micro_batch_size_per_gpu=2")
Z = "zero_optimization."


def on_disk(*folders):
    listed = str([str(folder) for folder in folders])
    sections = (f"{Z}offload_{name}={{device: 'nvme', nvme_path: {listed}}}" for name in ("optimizer", "param"))
    return sets(Z + "stage=3", Z + "stage3_param_persistence_threshold=0", *sections)


@pytest.mark.parametrize("precision", ["bf16.enabled=false", "bf16.enabled=true"])
def test_stripes_and_budgets_change_no_bit(tmp_path, precision):
    drives = [tmp_path / name for name in ("a", "b, c", "d")]
    for drive in drives:
        drive.mkdir()
    common = ["--steps=3", *REPRODUCIBLE, *sets(precision)]
    layouts = [
        [],
        on_disk(*drives),
        ["--ranks=3", *on_disk(drives[0])],
        ["--ranks=2", *on_disk(*drives[:2]), *sets("zerocast.memory_limit=2.5MiB")],
        ["--ranks=2", "--config=cpu-offload"],
    ]
    assert len({train(tmp_path, *common, *layout)[-1]["weights_hash"] for layout in layouts}) == 1
    assert not any(any(drive.iterdir()) for drive in drives)


def test_the_plan_stays_under_any_limit_that_can_be_met():
    def device_bytes(*limit):
        return plan("--model=xl", "--config=nvme-offload", *sets("bf16.enabled=true", *limit))["memory"]["total"][
            "device"
        ]

    free, least = device_bytes(), device_bytes("zerocast.memory_limit=1")
    assert least < free / 3
    for limit in (free - 1, (free + least) // 2, least):
        assert least <= device_bytes(f"zerocast.memory_limit={limit}") <= limit


def test_a_list_of_folders_reads_in_again():
    assert plan(*on_disk("a", 'b"'))["config"]["zero_optimization"]["offload_param"]["nvme_path"] == ["a", 'b"']


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["absent"], "bytes) in the folder absent: No such file"),
        ([".", "absent"], "in the folder absent"),
        ([TEXT], "Not a directory"),
        (["/sys"], "in the folder /sys"),
        ([], "a list of up to 16"),
        (["."] * 17, "a list of up to 16"),
    ],
)
def test_a_folder_that_will_not_do_is_refused(tmp_path, folders, words):
    assert (
        words in run(COMMAND, "train", "--data", TEXT, "--ranks=2", *on_disk(*folders), status=2, cwd=tmp_path).stderr
    )


def test_too_little_space_is_refused(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20,) * 2)

    done = run(COMMAND, "train", "--data", TEXT, *on_disk(tmp_path), status=2, preexec_fn=limit_files)
    assert f"bytes) in the folder {tmp_path}: File too large" in done.stderr


def swap_files(job, folder):
    job.stdout.readline()
    rank = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[0]
    return [link for link in Path(f"/proc/{rank}/fd").iterdir() if os.readlink(link).startswith(f"{folder}/")]


def start(folder):
    command = [COMMAND, "train", "--data", TEXT, "--ranks=2", "--steps=100000", *on_disk(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_jobs_share_a_folder_and_a_kill_leaves_nothing(tmp_path):
    with start(tmp_path) as first, start(tmp_path) as second:
        try:
            assert len({file.stat().st_ino for job in (first, second) for file in swap_files(job, tmp_path)}) == 6
        finally:
            first.kill()
            second.kill()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("truncates", [True, False])
def test_a_damaged_file_stops_the_job_and_is_named(tmp_path, truncates):
    with start(tmp_path) as job:
        try:
            file = max(swap_files(job, tmp_path), key=lambda link: link.stat().st_size)
            name, size = os.readlink(file).removesuffix(" (deleted)"), file.stat().st_size
            with file.open("r+b", buffering=0) as damaged:
                while job.poll() is None:
                    damaged.truncate(0) if truncates else os.pwrite(damaged.fileno(), b"\1" * size, 0)
            report = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert job.returncode == 1
    assert name in report
    assert "is damaged" in report or (truncates and "too short" in report)
