"""The commands that zerocast-deepspeed brings. Every host is this machine, behind a stand-in for ssh."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, run
from test_doctor import PROGRAMS, fact, library
from with_companion import Environment

RANKS = Path(__file__).parent / "ranks"
PROBE = RANKS / "launcher_probe.py"
HOSTS = "--hostfile=hosts"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    made = Environment(tmp_path_factory.mktemp("it's here"), ["*"]).copy_companion()
    run(made.python, made.programs / "zerocast-deepspeed", "link")
    return made


@pytest.fixture
def deepspeed(environment, tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=2\nc slots=1\n")
    return lambda *words, **options: environment.run(tmp_path, "deepspeed", *words, **options)


def seen(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("seen-*.json"))]


def column(folder, *names):
    return [" ".join(rank["variables"].get(name, "-") for name in names) for rank in seen(folder)]


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    driver = library(tmp_path_factory.mktemp("driver") / "libcuda.so.1", PROGRAMS / "listing_driver.c")
    return {"LD_LIBRARY_PATH": str(driver.parent)}


def test_one_node(deepspeed, tmp_path):
    arguments = ["--", "--num_gpus", "", "a b"]
    deepspeed("--num_gpus", 3, "--master_port=23456", PROBE, *arguments, variables={"DS_ACCELERATOR": "cpu"})
    assert [rank["args"] for rank in seen(tmp_path)] == [[f"--local_rank={rank}", *arguments] for rank in range(3)]
    names = ("WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "MASTER_ADDR", "MASTER_PORT")
    assert column(tmp_path, *names) == ["3 3 0 1 127.0.0.1 23456"] * 3


@pytest.mark.parametrize(
    ("flags", "visible", "expected"),
    [
        ([], None, ["0,1"] * 2),
        (["--num_gpus=1"], "1", ["0"]),
        (["--include=localhost:1"], None, ["1"]),
        (["--exclude=localhost:0"], None, ["1"]),
        ([], "GPU-5,GPU-3", ["GPU-5,GPU-3"] * 2),
        (["--include=localhost:0,5,6"], "", [""] * 3),
    ],
)
def test_which_gpus(deepspeed, tmp_path, two_gpus, flags, visible, expected):
    done = deepspeed(*flags, PROBE, variables=two_gpus | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))
    assert column(tmp_path, "CUDA_VISIBLE_DEVICES") == expected
    assert ("CUDA_VISIBLE_DEVICES is ignored" in done.stderr) == bool(flags and visible)


def test_gpus_that_are_not_there(deepspeed, two_gpus):
    assert "machine has 2" in deepspeed("--num_gpus=3", PROBE, variables=two_gpus, status=2).stderr
    assert "slot 2 of localhost" in deepspeed("-i", "localhost:2", PROBE, variables=two_gpus, status=2).stderr


def test_modules_programs_logs_and_cores(deepspeed, tmp_path):
    cpu = {"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(RANKS)}
    core = max(os.sched_getaffinity(0))
    flags = ["--enable_each_rank_log=logs", "--bind_cores_to_rank", f"--bind_core_list={core}"]
    assert not deepspeed(*flags, "--module", "launcher_probe", "x", variables=cpu).stdout
    assert [(rank["args"], rank["cores"]) for rank in seen(tmp_path)] == [(["--local_rank=0", "x"], [core])]
    assert [path.read_text() for path in tmp_path.glob("logs/*_rank0.log")] == ["rank 0 is here\n"]
    assert deepspeed("--no_python", "echo", "x", variables=cpu).stdout == "--local_rank=0 x\n"
    assert deepspeed("--no_python", "--no_local_rank", "echo", "x", variables=cpu).stdout == "x\n"
    assert "cannot run absent" in deepspeed("--no_python", "absent", variables=cpu, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["a 0 0,1 5 -", "a 1 0,1 5 -", "b 0 0,1 5 -", "b 1 0,1 5 -", "c 0 0 5 -"]),
        (["--num_nodes=2", "--num_gpus=1"], ["a 0 0 2 1", "b 0 0 2 1"]),
        (["--include=c@b:1"], ["b 0 1 2 1", "c 0 0 2 1"]),
        (["--exclude=a:0@b"], ["a 0 1 2 1", "c 0 0 2 1"]),
        (["--include=c", "--force_multi"], ["c 0 0 1 1"]),
        (["--include=c"], ["- 0 0 1 1"]),
    ],
)
def test_which_hosts(deepspeed, tmp_path, flags, expected):
    deepspeed(HOSTS, *flags, PROBE)
    assert column(tmp_path, "THIS_HOST", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "WORLD_SIZE", "LOCAL_SIZE") == expected
    assert column(tmp_path, "RANK") == [str(rank) for rank in range(len(expected))]


def test_without_ssh_each_command_starts_its_node(deepspeed, tmp_path):
    deepspeed(HOSTS, "--no_ssh", "--node_rank=2", PROBE)
    names = ("RANK", "WORLD_SIZE", "CROSS_RANK", "MASTER_ADDR", "MASTER_PORT", "ZEROCAST_JOB_KEY")
    assert column(tmp_path, *names) == ["4 5 2 a 29500 -"]
    assert not (tmp_path / "ssh.log").exists()


def test_names_and_arguments_stay_text(deepspeed, tmp_path):
    hosts = ["-oProxyCommand=x", "b;`touch${IFS}ran`"]
    arguments = ["$(touch ran)", "a 'b\" c", "", "*", "two\nlines", "%n", os.fsdecode(b"\xff"), "x" * 100_000]
    (folder := tmp_path / "it's $HOME; touch ran").mkdir()
    (folder / "hosts").write_text("".join(f"{host} slots=1\n" for host in hosts))
    (folder / "my venv").write_text("export FROM_SCRIPT=yes\n")
    flags = [HOSTS, "--ssh_port=2222", "--venv_script=my venv", "--no_local_rank"]
    done = deepspeed(*flags, PROBE, *arguments, cwd=folder, variables={"PDSH_SSH_ARGS_APPEND": "-l someone"})
    assert [rank["args"] for rank in seen(folder)] == [arguments] * 2
    assert column(folder, "THIS_HOST", "FROM_SCRIPT", "MASTER_ADDR") == [f"{host} yes 127.0.0.1" for host in hosts]
    assert {*done.stdout.splitlines()} == {f"{host}: rank {rank} is here" for rank, host in enumerate(hosts)}
    assert [line[:18] for line in (tmp_path / "ssh.log").read_text().splitlines()] == ["-p 2222 -l someone"] * 3
    assert not [*tmp_path.rglob("ran")]


def test_which_variables_travel(deepspeed, tmp_path):
    (folder := tmp_path / "job").mkdir()
    (tmp_path / ".deepspeed_env").write_text("A=home\nB=home\n")
    listed = "\ufeff# ours\r\n\r\nB=a=b c\r\nexport C=\"$THIS_HOST:${A}\"\r\nD='$A'\r\nE=`x`\r\nNCCL_ALGO=Tree\r\n"
    (folder / ".deepspeed_env").write_text(listed)
    own = {"NCCL_DEBUG": "$A", "NCCL_ALGO": "Ring", "OTHER": "1", "SSH_TTY": "1", "ZEROCAST_JOB_KEY": "k" * 16}
    command = ["--hostfile=../hosts", "--include=a:0@c", PROBE]
    deepspeed(*command, cwd=folder, variables=own)
    assert column(folder, *"ABCDE") == [f"home a=b c {host}:home $A `x`" for host in "ac"]
    assert column(folder, *own, "PYTHONPATH") == [f"$A Tree - - {'k' * 16} {folder}"] * 2
    deepspeed(*command, cwd=folder, variables=own | {"ACCELERATE_USE_DEEPSPEED": "true"})
    assert column(folder, *own, "A") == [f"$A Ring 1 - {'k' * 16} home"] * 2
    (folder / "other").write_text("A=1\nsecret\n")
    complaint = deepspeed(*command, cwd=folder, variables={"DS_ENV_FILE": "other"}, status=2).stderr
    assert "other, line 2" in complaint and "secret" not in complaint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hostfile_as_people_save_it(deepspeed, tmp_path, encoding):
    text = "a\tslots=1 # the café's\r\n\r\n  # b slots=8\r\nidle slots=0\r\n c  slots=1 max_slots=4"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    deepspeed(HOSTS, "--no_ssh", "--node_rank=1", PROBE)
    assert column(tmp_path, "RANK", "WORLD_SIZE", "MASTER_ADDR") == ["1 2 a"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"# ours\r\na slots=1\r\nb\r\n", "hosts, line 3: 'b' must be"),
        (b"a slots=2x", "hosts, line 1"),
        (b"a slots=1\n\xff slots=1", "hosts, line 2"),
        (b"a slots=1\n\na slots=2", "line 3: a is listed twice"),
        (b"a slots=999", "a node may have 256"),
        (b"# nothing", "hosts lists no slots"),
    ],
)
def test_a_bad_hostfile(deepspeed, tmp_path, text, complaint):
    (tmp_path / "hosts").write_bytes(text)
    assert complaint in deepspeed(HOSTS, PROBE, status=2).stderr


REFUSALS = {
    "--autotuning tune": "no --autotuning",
    "--save_pid": "no --save_pid",
    "--launcher OpenMPI": "no --launcher openmpi.*mpirun",
    "--made_up": "--made_up",
    "--num_gpus 0": "--num_gpus",
    "--num_nodes 2": "needs a --hostfile",
    "--hostfile None": "no such file",
    "--module --no_python": "not both",
    f"{HOSTS} --num_nodes 4": "only 3",
    f"{HOSTS} --num_gpus 1 -i a": "do not go with",
    f"{HOSTS} -i d": "host 'd'",
    f"{HOSTS} -i a:x": "must have the form",
    f"{HOSTS} -e c:1": "slot 1 of c",
    f"{HOSTS} -e a@b@c": "leaves no slot",
    f"{HOSTS} --no_ssh": "--node_rank from 0 to 2",
    f"{HOSTS} --node_rank 1": "needs --no_ssh",
}


@pytest.mark.parametrize("flags", REFUSALS)
def test_a_flag_that_cannot_act_is_refused(deepspeed, tmp_path, flags):
    assert re.search(REFUSALS[flags], deepspeed(*flags.split(), PROBE, status=2).stderr)
    assert not seen(tmp_path)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--node-sizes=2,,1", "must be numbers"),
        ("--node-sizes=2,1x", "must be numbers"),
        ("--node-sizes=2,1 --ranks=1", "takes the place"),
        ("--node-sizes=2,1 --node-rank=2", "ends with node 1"),
    ],
)
def test_bad_sizes_of_nodes(flags, complaint):
    assert complaint in run(COMMAND, "run", *flags.split(), "--", "true", status=2).stderr


def wait_until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.fixture
def waiting(environment, tmp_path):
    """Starts a rank on each of two hosts. Afterwards, no rank and nothing that one has started may be left."""
    (tmp_path / "hosts").write_text("a slots=1\nb slots=1\n")
    jobs = []

    def start(*words):
        options = {"cwd": tmp_path, "env": environment.variables(tmp_path), "stderr": subprocess.PIPE, "text": True}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        jobs.append(subprocess.Popen(["deepspeed", HOSTS, PROBE, "wait", *words], start_new_session=True, **options))
        wait_until(lambda: len(seen(tmp_path)) == 2)
        return jobs[0]

    yield start
    jobs[0].kill()
    jobs[0].communicate()
    wait_until(lambda: not any(is_running(pid) for rank in seen(tmp_path) for pid in rank["pids"]))


def test_a_failure_ends_the_other_nodes_and_no_command_line_has_the_key(waiting, tmp_path):
    job = waiting("stubborn")
    (key,) = {*column(tmp_path, "ZEROCAST_JOB_KEY")}
    assert len(key) == 32 and key not in (tmp_path / "ssh.log").read_text()
    for pid in (rank["pids"][0] for rank in seen(tmp_path)):
        while pid != os.getpid():
            assert key.encode() not in Path(f"/proc/{pid}/cmdline").read_bytes()
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    (tmp_path / "fail-1").touch()
    report = job.communicate(timeout=40)[1]
    assert job.returncode == 1
    assert "b: no data" in report and "deepspeed: b: exit status 1; ending the other nodes" in report


def test_ctrl_c_reaches_every_rank(waiting):
    os.killpg((job := waiting()).pid, signal.SIGINT)
    report = job.communicate(timeout=40)[1]
    assert job.returncode == -signal.SIGINT
    assert "a: KeyboardInterrupt" in report and "b: KeyboardInterrupt" in report


@pytest.mark.slow
def test_a_second_ctrl_c_ends_ranks_that_ignore_it(waiting):
    os.killpg((job := waiting("stubborn")).pid, signal.SIGINT)
    time.sleep(3)
    assert job.poll() is None
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(40) == -signal.SIGINT


def test_ranks_get_signals_and_time_to_save(waiting, tmp_path):
    (job := waiting()).send_signal(signal.SIGUSR1)
    wait_until(lambda: len([*tmp_path.glob("poked-*")]) == 2)
    job.terminate()
    assert job.wait(40) == 75
    assert len([*tmp_path.glob("saved-*")]) == 2


def test_ranks_end_when_the_launcher_is_killed(waiting, tmp_path):
    waiting().kill()
    wait_until(lambda: len([*tmp_path.glob("saved-*")]) == 2)


def test_a_host_that_cannot_be_reached(deepspeed, tmp_path):
    (tmp_path / "hosts").write_text("down slots=1\nb slots=1\n")
    assert re.search("cannot reach down.*refused", deepspeed(HOSTS, PROBE, status=2).stderr)
    report = deepspeed(HOSTS, "--master_addr=127.0.0.1", PROBE, "wait", status=1, timeout=40).stderr
    assert "down: ssh: connect" in report and "deepspeed: down: ssh failed" in report


def test_the_report(environment, tmp_path):
    report = environment.run(tmp_path, "ds_report", "--device=cpu").stdout
    assert "Zerocast's stand-in" in fact(report, "deepspeed") and fact(report, "PyTorch") and fact(report, "operators")
    assert report.endswith("ready for jobs on the CPU\n")
    hidden = {"variables": {"CUDA_VISIBLE_DEVICES": ""}, "status": 1}
    assert "problem:" in environment.run(tmp_path, "ds_report", "--device=cuda", **hidden).stdout
    flags = ["--device=cuda", "--hide_errors_and_warnings", "--hide_operator_status"]
    assert not re.search("problem:|operators", environment.run(tmp_path, "ds_report", *flags, **hidden).stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["a slots=1\nb slots=1", "a slots=2\nb slots=1"], ids=["even", "uneven"])
def test_nodes_train_as_one_does(deepspeed, tmp_path, hosts):
    (tmp_path / "hosts").write_text(hosts)
    job, cpu = ["--no_local_rank", RANKS / "small_job.py", "zerocast", 3], {"DS_ACCELERATOR": "cpu"}
    ranks = sum(map(int, re.findall(r"\d", hosts)))
    here = deepspeed(f"--num_gpus={ranks}", *job, variables=cpu).stdout
    apart = deepspeed(HOSTS, f"--master_port={free_port()}", *job, variables=cpu).stdout
    expected, losses = ([float(loss) for loss in re.findall(r"loss (\S+)", text)] for text in (here, apart))
    assert len(expected) == 40 and losses == pytest.approx(expected, rel=1e-4)
