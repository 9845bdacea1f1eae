"""Several nodes, MPI, the launchers, and the simulated job."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from jobs import PATIENCE_S, Jobs, is_gone, wait_until
from nodes import two_nodes, why_not
from support import BUILD, COMMAND, TEXT, run, sets, train
from test_gpu import TRAINER, machine
from test_package import ENVIRONMENT, JOB, RANKS, TWO, losses

EXACT = sets(
    "zerocast.reproducible=true",
    "train_batch_size=8",
    "train_micro_batch_size_per_gpu=1",
    "zero_optimization={stage3_param_persistence_threshold: 0, stage3_max_reuse_distance: 0}",
)
TRAIN = [COMMAND, "train", "--device=cpu", "--data", TEXT, "--steps=3", *EXACT]
MPIRUN = [
    "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "oob_tcp_if_include",
    "lo",
    "--mca",
    "pml",
    "ob1",
    "--mca",
    "btl",
    "self,vader",
]
MPIEXEC = ["env", "UCX_TLS=self,sm", "mpiexec.mpich", "-localhost", "127.0.0.1"]
KEY = "a secret of the test's own"
needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
needs_mpich = pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="needs MPICH's mpiexec")


def hash_in(done):
    return re.search(r"weights_hash (\w+)", done.stdout)[1]


@pytest.fixture(scope="module")
def of_one_rank(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), "--steps=3", *EXACT)[-1]["weights_hash"]


@pytest.fixture
def nodes():
    if reason := why_not():
        pytest.skip(reason)
    with two_nodes() as made:
        yield made


def on_both(nodes, *command, **options):
    return run(*nodes.mpirun(), *command, env=os.environ | nodes.environment, **options)


LAYOUTS = {
    **{f"stage {stage}": f"zero_optimization.stage={stage}" for stage in range(4)},
    "hpZ": "zero_optimization={stage: 3, zero_hpz_partition_size: 2}",
    "MiCS": "zero_optimization={stage: 3, mics_shard_size: 2}",
    "pipeline": "zero_optimization.stage=3 ; pipeline={stages: 2, schedule: 'zero-bubble'}",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_nodes_give_the_hash_of_one_rank_also_after_a_load(nodes, tmp_path, of_one_rank, layout):
    flags = [*sets(*LAYOUTS[layout].split(" ; ")), "--out", tmp_path, "--resume"]
    first = on_both(nodes, *TRAIN, *flags, "--steps=1")
    assert "(cpu/shm+mpi)" in first.stdout
    assert nodes.link_bytes() > 1 << 20
    assert hash_in(on_both(nodes, *TRAIN, *flags)) == of_one_rank


def test_ranks_may_be_dealt_to_the_nodes_in_turn(nodes, of_one_rank):
    done = on_both(nodes, "--map-by", "node", *TRAIN, "--config=zero3")
    assert "(cpu/mpi)" in done.stdout
    assert hash_in(done) == of_one_rank


@needs_mpi
@pytest.mark.parametrize(("transport", "used"), [("auto", "shm"), ("mpi", "mpi")])
def test_mpirun_on_one_node(of_one_rank, transport, used):
    done = run(*MPIRUN, "-n", 2, *TRAIN, "--config=zero3", *sets(f"zerocast.transport={transport}"))
    assert f"on 2 ranks (cpu/{used})" in done.stdout
    assert hash_in(done) == of_one_rank


@needs_mpi
@pytest.mark.slow
def test_pytorch_under_mpirun():
    assert losses(*MPIRUN, "-n", 2, "-x", "OMP_NUM_THREADS=1", sys.executable, JOB, "zerocast", 2) == losses(
        *TWO, JOB, "zerocast", 2
    )


@pytest.mark.parametrize(
    ("mpi", "way", "ranks"),
    [
        ("open_mpi", "single", 2),
        ("open_mpi", "multiple", 4),
        ("mpich", "multiple", 2),
        pytest.param("mpich", "single", 2, marks=pytest.mark.slow),
        pytest.param("open_mpi", "huge", 2, marks=pytest.mark.slow),
        pytest.param("mpich", "huge", 2, marks=pytest.mark.slow),
    ],
)
def test_a_host_that_has_started_mpi(mpi, way, ranks):
    if not (host := BUILD / "tests" / f"{mpi}-host").exists():
        pytest.skip(f"needs the headers of {mpi}")
    done = run(*(MPIEXEC if mpi == "mpich" else MPIRUN), "-n", ranks, host, way, status=int(way == "single"))
    assert ("without MPI_THREAD_MULTIPLE" in done.stderr) == (way == "single")


def under_mpich(nodes, *command):
    return run(*nodes.mpiexec(), *command, env=ENVIRONMENT | nodes.environment)


@needs_mpich
def test_two_nodes_under_mpich(nodes, of_one_rank):
    done = under_mpich(nodes, *TRAIN, "--config=zero3")
    assert "on 4 ranks (cpu/shm+mpi)" in done.stdout
    assert hash_in(done) == of_one_rank


@needs_mpich
@pytest.mark.slow
def test_pytorch_on_two_nodes_under_mpich(nodes):
    done = under_mpich(nodes, sys.executable, RANKS / "on_nodes.py")
    ranks, error, has_mpich = re.search(r"result (.*)", done.stdout)[1].split()
    assert (ranks, has_mpich) == ("4", "True")
    assert float(error) <= 1e-4
    assert "not MPI" not in done.stderr


@needs_mpich
def test_a_job_takes_libfabric_if_one_node_cannot_load_its_mpi(nodes, tmp_path, of_one_rank):
    for name in ("libmpi.so.12", "libmpich.so.12"):
        (tmp_path / name).write_text("no library")
    script = f'[ "$(hostname)" = node0 ] || export LD_LIBRARY_PATH={tmp_path}; exec "$@"'
    done = under_mpich(nodes, "sh", "-c", script, "sh", *TRAIN, "--config=zero3")
    assert "on 4 ranks (cpu/shm+libfabric)" in done.stdout
    assert done.stderr.count("not MPI; on rank 2, cannot load MPICH's libmpi.so.12") == 1
    assert hash_in(done) == of_one_rank


@pytest.mark.parametrize(
    "layout", [name if name == "pipeline" else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
def test_libfabric_gives_the_hash_of_one_rank(nodes, of_one_rank, layout):
    done = on_both(nodes, "-x", "ZEROCAST_MPI=off", *TRAIN, *sets(*LAYOUTS[layout].split(" ; ")))
    assert "(cpu/shm+libfabric)" in done.stdout
    assert nodes.link_bytes() > 1 << 20
    assert hash_in(done) == of_one_rank


def test_no_rank_of_a_pmi_launcher_trains_alone(of_one_rank):
    script = 'PMI_RANK=$RANK PMI_SIZE=2 exec env -u RANK -u WORLD_SIZE -u LOCAL_RANK "$@"'
    done = run(COMMAND, "run", "--ranks=2", "sh", "-c", script, "sh", *TRAIN)
    assert "on 2 ranks" in done.stdout
    assert hash_in(done) == of_one_rank
    assert "PMI_RANK, but no PMI_SIZE" in run(*TRAIN, env=os.environ | {"PMI_RANK": "0"}, status=2).stderr


def test_slurms_variables_give_a_rank_its_place(of_one_rank):
    script = 'SLURM_PROCID=$RANK SLURM_LOCALID=$RANK exec env -u RANK -u WORLD_SIZE -u LOCAL_RANK "$@"'
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": "2"}
    done = run(COMMAND, "run", "--ranks=2", "sh", "-c", script, "sh", *TRAIN, env=os.environ | step)
    assert "on 2 ranks" in done.stdout
    assert hash_in(done) == of_one_rank
    assert "on 1 rank" in run(*TRAIN, env=os.environ | {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}).stdout


def test_a_folder_that_the_nodes_do_not_share_is_refused_before_training(nodes):
    done = on_both(nodes, *TRAIN, "--out=/dev/shm/out", status=2)
    assert "node node1 does not see what rank 0 writes to /dev/shm/out" in done.stderr
    assert "loss" not in done.stdout


@pytest.mark.parametrize(
    ("network", "failure"),
    [
        ("mpi", "cut"),
        ("mpi", "kill"),
        *(pytest.param("libfabric", way, marks=pytest.mark.slow) for way in ("cut", "kill")),
    ],
)
@pytest.mark.alone
def test_both_sides_name_what_was_lost(nodes, tmp_path, network, failure):
    script = f'"$@" 2>{tmp_path}/errors$OMPI_COMM_WORLD_RANK; true'
    jobs = Jobs(tmp_path / "log.json")
    prefix = [
        *nodes.mpirun(),
        *["-x", "ZEROCAST_MPI=off"] * (network == "libfabric"),
        "--mca",
        "orte_abort_on_non_zero_status",
        "0",
        "--mca",
        "orte_allowed_exit_without_sync",
        "1",
        "sh",
        "-c",
        script,
        "sh",
    ]
    (launcher,), pids = jobs(
        "--config=zero3", *EXACT, *sets("zerocast.timeout_s=3"), prefix=prefix, environments=[nodes.environment]
    )
    if failure == "cut":
        nodes.set_link(1, "down")
    else:
        os.kill(pids[3], signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)))
    nodes.end_processes()
    launcher.communicate(timeout=PATIENCE_S)
    for rank in range(3):
        words = (
            f"on node node{1 - rank // 2}) has been silent for 3 s"
            if failure == "cut"
            else f"rank 3 (process {pids[3]} on node node1) ended"
        )
        assert words in (tmp_path / f"errors{rank}").read_text()


@pytest.fixture
def launch(held_port):
    """Runs a command for each of two nodes, both on the loopback address, and gives what they print."""

    def on_two(*commands, status, differences=({}, {}), environment=os.environ):
        common = environment | {"ZEROCAST_PORT": str(held_port.getsockname()[1]), "ZEROCAST_JOB_KEY": KEY}
        start = [COMMAND, "run", "--nnodes=2", "--master-addr=127.0.0.1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        jobs = [
            subprocess.Popen([*map(str, [*start, *command])], env=common | more, **pipes)
            for command, more in zip(commands, differences, strict=True)
        ]
        try:
            last = jobs[1].communicate(timeout=4 * PATIENCE_S)[0]
            if status[0] is None:
                jobs[0].terminate()
            outputs = [jobs[0].communicate(timeout=PATIENCE_S)[0], last]
        finally:
            for job in jobs:
                job.kill()
        assert all(wanted in (None, job.returncode) for job, wanted in zip(jobs, status, strict=True)), outputs
        return outputs

    return on_two


def test_run_starts_cpu_ranks_on_several_nodes(launch, of_one_rank):
    commands = (["--ranks=2", f"--node-rank={node}", "--", *TRAIN, "--config=zero3"] for node in range(2))
    output = launch(*commands, status=(0, 0))[0]
    assert "on 4 ranks (cpu/shm+libfabric)" in output
    assert of_one_rank in output


def test_ranks_of_a_launcher_within_mpirun_leave_its_mpi_alone(launch):
    commands = ([f"--node-rank={node}", "--", *TRAIN, "--steps=1"] for node in range(2))
    outer = {"MPI_LOCALNRANKS": "1", "PMI_SIZE": "2", "PMI_FD": "99"}
    output = launch(*commands, status=(0, 0), differences=[outer | {"PMI_RANK": str(node)} for node in range(2)])[0]
    assert "(cpu/libfabric)" in output


def test_a_missing_libfabric_is_named_with_its_package(launch, tmp_path):
    (tmp_path / "libfabric.so.1").write_text("no library")
    commands = ([f"--node-rank={node}", "--", *TRAIN] for node in range(2))
    for output in launch(*commands, status=(2, 2), differences=({}, {"LD_LIBRARY_PATH": str(tmp_path)})):
        assert "Debian and Ubuntu call libfabric1" in output


def test_no_program_links_a_network_library():
    for program in (COMMAND, BUILD / "libzerocast.so"):
        assert not re.search("lib(mpi|fabric)", run("ldd", program).stdout)


def test_a_config_that_asks_for_mpi_is_told_the_mpirun_command():
    command = [*TRAIN, "--ranks=2", *sets("zerocast.transport=mpi", "zerocast.trace.file=it's $here")]
    words = shlex.split(re.search("mpirun .*", run(*command, status=2).stderr)[0])
    assert words[:3] == ["mpirun", "-n", "2"]
    assert words[-len(command) :] == [*map(str, command)]


@pytest.mark.skipif(not TRAINER.exists(), reason="the simulated GPU needs the CUDA toolkit's headers")
def test_run_starts_gpu_ranks_on_several_nodes(launch):
    command = [TRAINER, *TRAIN[1:], "--device=cuda", "--steps=1", "--config=zero3"]
    outputs = launch(
        *(["--ranks=2", f"--node-rank={node}", "--", *command] for node in range(2)),
        status=(0, 0),
        environment=machine(),
    )
    assert "on 4 ranks (cuda/nccl)" in outputs[0]
    assert hash_in(run(*command)) in outputs[0]


@pytest.mark.parametrize(
    ("second", "difference", "status", "words"),
    [
        (["--node-rank=1"], {"ZEROCAST_JOB_KEY": KEY + "?"}, (None, 2), "another ZEROCAST_JOB_KEY"),
        (["--node-rank=1"], {"TORCHELASTIC_RUN_ID": "other"}, (None, 2), "belongs to another job"),
        (["--node-rank=1", "--nnodes=4"], {}, (2, 2), "world size of 4"),
        (["--node-rank=1"], {"ZEROCAST_JOB_KEY": ""}, (None, 2), "one secret of 16 characters"),
        (["--node-rank=2"], {}, (None, 2), "--nnodes is 2"),
    ],
)
def test_each_wrong_guest_has_its_own_message(launch, second, difference, status, words):
    assert words in launch(["--", *TRAIN], [*second, "--", *TRAIN], status=status, differences=({}, difference))[1]


def test_a_repeated_rank_and_a_port_in_use(launch, held_port):
    twice = ["--nnodes=4", "--node-rank=1", "--", "sh", "-c", '"$@" & "$@"; wait', "sh", *TRAIN]
    assert "both claim rank 1" in launch(["--nnodes=4", "--", *TRAIN], twice, status=(2, 0))[0]
    held_port.listen()
    assert (
        "Address already in use; set ZEROCAST_PORT"
        in launch(["--", *TRAIN], ["--node-rank=1", "true"], status=(1, 0))[0]
    )


def simulate(ranks, seed):
    return json.loads(run(BUILD / "bench" / "simulation", ranks, seed, 0.01).stdout)


def test_a_simulated_job_of_1024_ranks():
    crash, silence = simulate(1024, 2), simulate(1024, 3)
    assert max(crash["join_s"], silence["join_s"]) < 5
    assert crash["verdict_s"] < 2
    assert 9 < silence["verdict_s"] < 12
    assert crash["messages_per_s"] < 2.5 * simulate(64, 2)["messages_per_s"]
    assert simulate(100, 4) == simulate(100, 4) != simulate(100, 6)
