"""The trainer's checkpoints under crashes and damage, and the `checkpoint` command."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import BUILD, COMMAND, TEXT, run, sets, train

SMALL_STEPS = sets("zerocast.reproducible=true", "train_batch_size=12", "train_micro_batch_size_per_gpu=1")
BACKGROUND = sets("zerocast.checkpoint.background=true")
TRAIN = [COMMAND, "train", "--device=cpu", "--data", TEXT]


def final_hash(folder, *flags):
    return train(folder, *SMALL_STEPS, *flags)[-1]["weights_hash"]


def test_a_resumed_run_is_the_unbroken_one(tmp_path):
    common = [*sets("bf16.enabled=true", "zero_optimization.offload_optimizer.nvme_path=" + str(tmp_path))]
    nvme = sets("zero_optimization={stage: 2, offload_optimizer.device: 'nvme'}")
    expected = final_hash(tmp_path, "--steps=20", "--seed=5", "--ranks=2", *common)
    final_hash(tmp_path, "--steps=10", "--seed=5", "--ranks=4", "--out", tmp_path / "0", *common, *nvme)
    for ranks, layout in {1: [], 3: ["--config=zero3"], 6: nvme}.items():
        out = shutil.copytree(tmp_path / "0", tmp_path / str(ranks))
        assert (
            final_hash(tmp_path, "--steps=20", "--resume", "--out", out, "--ranks", ranks, *common, *layout) == expected
        )
    assert final_hash(tmp_path, "--steps=15", "--resume", "--out", out, *common) == expected


def events_in(log):
    return [json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("\n")]


def await_event(job, log, kind, count=1):
    while not log.exists() or len(found := [event for event in events_in(log) if event["event"] == kind]) < count:
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.002)
    return found[-1]


def start(out, log, *flags, **options):
    log.unlink(missing_ok=True)
    command = [
        *TRAIN,
        "--steps=1000000",
        "--out",
        out,
        "--log-json",
        log,
        *sets("train_micro_batch_size_per_gpu=1"),
        *flags,
    ]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def rebuild(records, inode, folder, keeps_names_of=None):
    """What a power cut leaves. A disk may also have written the names, and still not the contents."""
    folder.mkdir()
    listing = records / f"folder-{inode}"
    entries = [line.split() for line in listing.read_text().splitlines()] if listing.exists() else []
    if keeps_names_of:
        entries = [
            (path.stat().st_ino, "folder" if path.is_dir() else "file", path.name) for path in keeps_names_of.iterdir()
        ]
    for number, kind, name in entries:
        if kind == "folder":
            rebuild(records, number, folder / name, keeps_names_of and keeps_names_of / name)
        else:
            record = records / f"file-{number}"
            (folder / name).write_bytes(record.read_bytes() if record.exists() else b"")


def record_as_durable(records, path):
    if path.is_file():
        shutil.copy(path, records / f"file-{path.stat().st_ino}")
        return
    lines = [f"{item.stat().st_ino} {'folder' if item.is_dir() else 'file'} {item.name}\n" for item in path.iterdir()]
    (records / f"folder-{path.stat().st_ino}").write_text("".join(lines))
    for item in path.iterdir():
        record_as_durable(records, item)


@pytest.mark.parametrize("loses_unsynced", [False, True])
@pytest.mark.parametrize("kills", [15, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.alone
def test_a_killed_run_resumes_from_the_last_reported_save(tmp_path, kills, loses_unsynced):
    out, log, records, chance, reported = (
        tmp_path / "out",
        tmp_path / "log",
        tmp_path / "records",
        random.Random(kills),
        0,
    )
    shim = {"LD_PRELOAD": str(BUILD / "tests" / "libforgetful-disk.so"), "DURABLE": str(records)}
    out.mkdir()
    for kill in range(kills):
        shutil.rmtree(records, ignore_errors=True)
        records.mkdir()
        record_as_durable(records, out)
        flags = ["--resume", "--save-every=1", f"--ranks={chance.randint(1, 3)}", *sets("zerocast.checkpoint.keep=1")]
        flags += chance.choice([[], BACKGROUND])
        with start(out, log, *flags, env=os.environ | (shim if loses_unsynced else {}), process_group=0) as job:
            try:
                assert await_event(job, log, "step")["step"] > reported
                if kill % 2:  # on a slow disk, no save would end otherwise
                    await_event(job, log, "saved")
                time.sleep(chance.uniform(0, 0.15))
            finally:
                os.killpg(job.pid, signal.SIGKILL)
            assert "warning" not in job.stderr.read()
        reported = max([reported, *(event["step"] for event in events_in(log) if event["event"] == "saved")])
        if loses_unsynced:
            rebuild(records, out.stat().st_ino, tmp_path / "after", chance.choice([out, None]))
            shutil.rmtree(out)
            (tmp_path / "after").rename(out)
    assert reported >= kills // 2
    run(*TRAIN, "--out", out, "--resume", "--steps", reported + 3, *sets("zerocast.checkpoint.keep=1"))
    (last,) = (out / (out / "latest").read_text()).glob("*.safetensors")
    assert sorted(filter(Path.is_file, out.rglob("*"))) == [last, last.parent / "manifest.json", out / "latest"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    final_hash(folder, "--steps=5", "--save-every=1", "--ranks=2", "--config=zero2", "--out", folder / "out")
    assert sorted(os.listdir(folder / "out")) == ["global_step3", "global_step4", "global_step5", "latest"]
    return folder / "out"


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "out")


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def shard(out, step, rank=1):
    return next((out / f"global_step{step}").glob(f"*{rank}.safetensors"))


def rewrite(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 9),
    "altered early": lambda path: flip(path, 20),
    "altered late": lambda path: flip(path, path.stat().st_size // 2),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
    "another's": lambda path: shutil.copy(shard(path.parent.parent, 4), path),
}


@pytest.mark.parametrize("victim", ["shard", "manifest"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_resume_takes_the_one_before(out, victim, damage):
    path = shard(out, 5) if victim == "shard" else out / "global_step5" / "manifest.json"
    DAMAGE[damage](path)
    assert str(path) in run(COMMAND, "checkpoint", "verify", out, status=2).stderr
    report = run(*TRAIN, "--out", out, "--resume", "--steps=5", "--ranks=2", *SMALL_STEPS).stderr
    assert str(path) in report
    assert "resuming after step 4" in report
    assert run(COMMAND, "checkpoint", "verify", out).stdout.count("is whole") == 3


def test_resume_fails_if_none_is_whole(out):
    for step in (3, 4, 5):
        flip(shard(out, step), -100)
    assert "has checkpoints, but none is whole" in run(*TRAIN, "--out", out, "--resume", status=2).stderr


@pytest.mark.parametrize("text", ["../original", "", "absent"])
def test_a_bad_latest_is_passed_over(out, text):
    (out / "latest").write_text(text)
    report = run(*TRAIN, "--out", out, "--resume", "--steps=5").stderr
    assert "warning" in report
    assert "resuming after step 5" in report


def test_a_newer_format_says_so(out):
    rewrite(out / "global_step5" / "manifest.json", b'"version": 2', b'"version": 3')
    for command in ([*TRAIN, "--resume", "--out"], [COMMAND, "checkpoint", "info"]):
        assert "has format version 3" in run(*command, out, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "has checkpoints already; add --resume"),
        (["--resume", "--model=small"], "wte.weight: [256, 384] in the model, [256, 128] in the checkpoint"),
        (["--resume", *sets("optimizer.type=Lion")], "has 2 states of Adam"),
    ],
)
def test_another_run_is_refused(out, flags, words):
    assert words in run(*TRAIN, "--out", out, *flags, status=2).stderr
    run(COMMAND, "checkpoint", "verify", out)


def test_a_disk_that_fills_up_keeps_the_earlier_checkpoints(out, tmp_path):
    with start(out, tmp_path / "log", "--resume") as job:
        try:
            (pid,) = await_event(job, tmp_path / "log", "start")["pids"]
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (6 << 20,) * 2)
            os.kill(pid, signal.SIGTERM)
            report = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert job.returncode == 1
    assert f"bytes) to {out}/global_step" in report
    assert sorted(os.listdir(out)) == ["global_step3", "global_step4", "global_step5", "latest"]
    assert run(COMMAND, "checkpoint", "verify", out).stdout.count("is whole") == 3


def test_a_folder_without_room_is_refused_before_training(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20,) * 2)

    assert "`ulimit -f` allows" in run(*TRAIN, "--out", tmp_path, status=2, preexec_fn=limit_files).stderr
    if run("unshare", "-rm", "true", status=None).returncode:
        pytest.skip("this user may not make a mount namespace")
    script = 'mount -t tmpfs -o size=8m none "$0" && exec "$@" --out "$0"'
    report = run("unshare", "-rm", "sh", "-c", script, tmp_path, *TRAIN, status=2).stderr
    assert "has 8.0 MiB free, and one checkpoint takes 9.6 MiB" in report


def test_pruning_spares_what_the_user_has_copied_or_named(tmp_path):
    out, flags = tmp_path / "out", ["--resume", "--save-every=1", *SMALL_STEPS]
    run(*TRAIN, "--out", out, "--steps=3", *flags)
    shutil.copytree(out / "global_step1", out / "best")
    (out / "linked").symlink_to("global_step2")
    backup = shutil.copytree(out, tmp_path / "backup")
    # A copy that is still being made has no manifest yet.
    shutil.copytree(out / "global_step1", out / "half", ignore=shutil.ignore_patterns("manifest.json"))
    for folder in (out, backup):
        run(*TRAIN, "--out", folder, "--steps=5", *flags, *sets("zerocast.checkpoint.keep=1"))
    assert sorted(os.listdir(out)) == ["best", "global_step2", "global_step5", "half", "latest", "linked"]
    assert run(COMMAND, "checkpoint", "verify", backup).stdout.count("is whole") == 6


def test_an_unfinished_save_is_shown_and_then_removed(tmp_path):
    out = tmp_path / "out"
    shim = {"LD_PRELOAD": str(BUILD / "tests" / "libdying-disk.so")}
    run(*TRAIN, "--out", out, "--steps=1", "--ranks=2", *SMALL_STEPS, env=os.environ | shim, status=1)
    assert "global_step1 has 2 files (9.7 MiB) of a save" in run(COMMAND, "checkpoint", "verify", out, status=2).stdout
    # One of another machine may be alive, until it has been idle for an hour.
    (claim,) = (out / "global_step1").glob(".saving-*")
    elsewhere = shutil.copytree(claim.parent, out / "elsewhere")
    (elsewhere / claim.name).rename(elsewhere / "-".join([*claim.name.split("-")[:3], "1", "1"]))
    run(*TRAIN, "--out", out, "--resume", "--steps=2", *SMALL_STEPS)
    assert sorted(os.listdir(out)) == ["elsewhere", "global_step2", "latest"]
    assert "elsewhere has 2 files" in run(COMMAND, "checkpoint", "verify", out).stdout
    for path in elsewhere.iterdir():
        os.utime(path, (time.time() - 3700,) * 2)
    run(*TRAIN, "--out", out, "--resume", "--steps=3", *SMALL_STEPS)
    assert not elsewhere.exists()


def test_a_resume_that_could_not_save_is_refused_before_training(out):
    overwrite = sets("zerocast.checkpoint.overwrite=true")
    run(*TRAIN, "--out", out, "--steps=1", *SMALL_STEPS, *overwrite)
    flags = ["--out", out, "--resume", "--steps=3", *SMALL_STEPS]
    assert "global_step3 is of another run than global_step1" in run(*TRAIN, *flags, status=2).stderr
    assert "resuming after step 1" in run(*TRAIN, *flags, *overwrite).stderr
    assert "is one checkpoint" in run(*TRAIN, "--out", out / "global_step4", "--resume", status=2).stderr


def test_no_output_overwrites_an_input(out, tmp_path):
    model = tmp_path / "model"
    run(COMMAND, "checkpoint", "export", out, model)
    inputs = [model / "model.safetensors", model / "config.json", out / "latest", shard(out, 3)]
    inputs += [out / "global_step4" / "manifest.json", shutil.copy(TEXT, tmp_path / "data")]
    before = [path.read_bytes() for path in inputs]
    for path in inputs:
        for output in (["--log-json", path], sets(f"zerocast.trace.file={path}")):
            flags = ["--data", inputs[-1], "--model", model, "--out", out, "--resume", *output]
            assert "would overwrite" in run(*TRAIN, *flags, status=2).stderr
    assert [path.read_bytes() for path in inputs] == before


def test_a_rank_reads_only_its_own_part(tmp_path):
    run(*TRAIN, "--model=small", "--steps=1", "--ranks=3", "--out", tmp_path / "out", *sets("train_batch_size=3"))
    size = sum(path.stat().st_size for path in (tmp_path / "out").rglob("*.safetensors"))
    with start(tmp_path / "out", tmp_path / "log", "--model=small", "--resume", "--ranks=3", "--config=zero3") as job:
        try:
            pids = await_event(job, tmp_path / "log", "start")["pids"]
            read = [int(Path(f"/proc/{pid}/io").read_text().split()[1]) for pid in pids]
        finally:
            job.kill()
    # Once to check it, and once to load it.
    assert all(1.9 * size / 3 < count < 2.2 * size / 3 for count in read)


def test_export_overwrites_nothing_and_stops_at_damage(out, tmp_path):
    run(COMMAND, "checkpoint", "export", out / "global_step4", tmp_path / "one.safetensors")
    assert "exists already" in run(COMMAND, "checkpoint", "export", out, tmp_path / "one.safetensors", status=2).stderr
    flip(shard(out, 5), shard(out, 5).stat().st_size // 2)
    assert "has been altered" in run(COMMAND, "checkpoint", "export", out, tmp_path / "two", status=2).stderr
    assert not os.listdir(tmp_path / "two")
    assert "there is no checkpoint in" in run(COMMAND, "checkpoint", "info", tmp_path / "two", status=2).stderr
