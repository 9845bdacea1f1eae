"""Jobs on two nodes under the launchers that people have, and what a job leaves open to others.

The nodes are namespaces with one link between them, so nothing in them can reach anything else.
"""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from jobs import PATIENCE_S, Jobs, wait_until
from nodes import ADDRESSES
from support import COMMAND, ROOT, TEXT, run, train
from test_cluster import KEY, TRAIN, hash_in, nodes, of_one_rank  # noqa: F401
from test_package import ENVIRONMENT, RANKS
from test_recovery import EXACT
from victims import Job

LAUNCHED = [sys.executable, RANKS / "launched.py"]
OUTSIDERS = [sys.executable, Path(__file__).with_name("outsiders.py")]
UNSET = ("ZEROCAST_JOB_KEY", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")
BARE = {name: value for name, value in ENVIRONMENT.items() if name not in UNSET}
KEYED = {"ZEROCAST_JOB_KEY": KEY}
SERVICE = "10.77.0.9"
LONG_S = 10 * PATIENCE_S


class Cluster:
    """Starts processes on the nodes. They end with the nodes."""

    def __init__(self, made, folder):
        self.nodes, self.folder, self.processes = made, folder, []

    def start(self, node, *command, variables=None, **options):
        with (self.folder / f"output{len(self.processes)}").open("w") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "text": True} | options
            words = [*map(str, [*self.nodes.on(node), *command])]
            self.processes.append(subprocess.Popen(words, env=BARE | (variables or {}), **options))
        return self.processes[-1]

    def start_rank(self, rank, layout, *command, **variables):
        """With the five variables, as in a container of its own. `layout` has each rank's node."""
        five = {"RANK": rank, "WORLD_SIZE": len(layout), "LOCAL_RANK": 0, "MASTER_ADDR": ADDRESSES[0]}
        variables = {name: str(value) for name, value in (five | {"MASTER_PORT": 29500} | variables).items()}
        return self.start(layout[rank], *command, variables=variables)

    def start_ranks(self, layout, *command, **variables):
        return [self.start_rank(rank, layout, *command, **variables) for rank in range(len(layout))]

    def run(self, node, *command, variables=None, **options):
        return run(*self.nodes.on(node), *command, env=BARE | (variables or {}), **options)

    def printed(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("output*")))

    def finish(self, *processes, status=0):
        with contextlib.suppress(subprocess.TimeoutExpired):
            all(process.wait(LONG_S) == status for process in processes)
        assert [process.poll() for process in processes] == [status] * len(processes), self.printed()
        return self.printed()

    def name_nodes(self):
        (hosts := self.folder / "hosts").write_text(
            f"127.0.0.1 localhost\n{ADDRESSES[0]} node0\n{ADDRESSES[1]} node1\n"
        )
        for node in range(2):
            self.run(node, "mount", "--bind", hosts, "/etc/hosts")

    def matches(self, ranks):
        """What each rank of launched.py saw."""
        seen = [json.loads((self.folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        assert all(its["error"] <= 1e-4 and its["ranks"] == ranks for its in seen), seen
        return seen


@pytest.fixture
def cluster(nodes, tmp_path):  # noqa: F811
    yield (made := Cluster(nodes, tmp_path))
    nodes.end_processes()
    for process in made.processes:
        process.communicate(timeout=PATIENCE_S)


def column(seen, name):
    return [its[name] for its in seen]


@pytest.mark.parametrize(
    ("layout", "variables", "transport"),
    [
        ((0, 0, 1, 1), KEYED, "shm+libfabric"),
        ((0, 1, 0, 1), KEYED, "libfabric"),
        ((0, 0), KEYED, "shm"),
        ((0, 0), {}, "shm"),
    ],
)
def test_the_ranks_find_their_nodes(cluster, of_one_rank, layout, variables, transport):  # noqa: F811
    printed = cluster.finish(*cluster.start_ranks(layout, *TRAIN, "--config=zero3", **variables))
    assert f"on {len(layout)} ranks (cpu/{transport})" in printed
    assert of_one_rank in printed


def test_node_local_storage_is_refused_at_the_start_on_several_nodes(cluster):
    command = [*TRAIN, "--set=checkpoint.use_node_local_storage=true"]
    printed = cluster.finish(*cluster.start_ranks((0, 1), *command, **KEYED), status=2)
    assert "use_node_local_storage is true" in printed
    cluster.finish(*cluster.start_ranks((0, 0), *command))


def test_a_c_program_on_another_node_asks_for_a_key_at_once(cluster):
    assert "set ZEROCAST_JOB_KEY" in cluster.finish(cluster.start_rank(1, (0, 1), *TRAIN), status=2)


@pytest.mark.parametrize("layout", [(0, 1), pytest.param((0, 0, 1, 1), marks=pytest.mark.slow)])
def test_five_variables_are_enough_for_pytorch(cluster, layout):
    cluster.finish(*cluster.start_ranks(layout, *LAUNCHED, cluster.folder, ZEROCAST_PORT_RANGE="29510-29519"))
    for its in cluster.matches(len(layout)):
        assert (its["local_size"], its["local_rank"], its["key_is_exposed"]) == (len(layout) // 2, 0, [False])
        assert its["threads"] <= max(1, len(os.sched_getaffinity(0)) // its["local_size"])
        assert sum(bool(re.search(r":2951\d$", address)) for address in its["listeners"]) == 2


@pytest.mark.slow
def test_run_needs_no_key_for_pytorch_on_several_nodes(cluster):
    flags = ["--nnodes=2", "--ranks=2", f"--master-addr={ADDRESSES[0]}"]
    commands = [[COMMAND, "run", *flags, f"--node-rank={node}", *LAUNCHED, cluster.folder] for node in range(2)]
    cluster.finish(*(cluster.start(node, *command) for node, command in enumerate(commands)))
    assert column(cluster.matches(4), "key_is_exposed") == [[False]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(0, 0), (0, 1)])
def test_the_scripts_own_process_group_is_enough(cluster, layout):
    cluster.name_nodes()
    cluster.finish(*cluster.start_ranks(layout, *LAUNCHED, cluster.folder, "tcp://node0:29400"))
    assert column(cluster.matches(2), "local_size") == [layout.count(0)] * 2


@pytest.mark.parametrize("launcher", ["run", pytest.param("five variables", marks=pytest.mark.slow)])
def test_pytorch_on_one_node_listens_on_loopback_only(cluster, launcher):
    cluster.name_nodes()
    if launcher == "run":
        cluster.finish(cluster.start(0, COMMAND, "run", "--ranks=2", *LAUNCHED, cluster.folder))
    else:
        cluster.finish(*cluster.start_ranks((0, 0), *LAUNCHED, cluster.folder))
    addresses = [address for its in cluster.matches(2) for address in its["listeners"]]
    assert {address.split(":")[0] for address in addresses} == {"127.0.0.1"}


def test_a_python_rank_that_never_comes_ends_the_job():
    script = '[ "$RANK" = 1 ] || exec "$0" -c "import zerocast; zerocast.init_distributed()"'
    done = run(COMMAND, "run", "--ranks=2", "sh", "-c", script, sys.executable, env=BARE, status=1, timeout=LONG_S)
    assert re.search("rank 1.* join", done.stderr)


def test_a_python_rank_that_never_comes_to_the_store_of_several_nodes_is_named(cluster):
    script = '[ "$RANK" = 1 ] || exec "$0" -c "import zerocast; zerocast.init_distributed()"'
    flags = ["--nnodes=2", "--node-rank=0", "--ranks=2", f"--master-addr={ADDRESSES[0]}"]
    launcher = cluster.start(0, COMMAND, "run", *flags, "sh", "-c", script, sys.executable)
    assert "rank 1 has exited, and rank 0 waits for it to join" in cluster.finish(launcher, status=1)


def test_rank_0_may_be_behind_a_service_that_is_up_first(cluster, of_one_rank):  # noqa: F811
    cluster.run(1, "ip", "address", "add", f"{SERVICE}/24", "dev", "link0")
    service = cluster.start(1, *OUTSIDERS, "service", SERVICE, ADDRESSES[0], 29501, stdout=subprocess.PIPE)
    second = cluster.start_rank(1, (0, 1), *TRAIN, MASTER_ADDR=SERVICE, **KEYED)
    assert all(service.stdout.readline() for _ in range(100))
    assert of_one_rank in cluster.finish(cluster.start_rank(0, (0, 1), *TRAIN, MASTER_ADDR=SERVICE, **KEYED), second)


def test_torchruns_counts_of_restarts_may_differ(cluster, of_one_rank):  # noqa: F811
    ranks = [cluster.start_rank(rank, (0, 1), *TRAIN, TORCHELASTIC_RESTART_COUNT=rank, **KEYED) for rank in range(2)]
    assert of_one_rank in cluster.finish(*ranks)


@pytest.mark.parametrize(("ports", "words"), [("29510", "must be two ports"), ("29500-29501", "no free port left")])
def test_a_bad_range_of_ports_is_named(cluster, ports, words):
    service = cluster.start(1, *OUTSIDERS, "service", ADDRESSES[1], ADDRESSES[0], 29500)
    wait_until(lambda: ":29500" in cluster.run(1, "ss", "-ltn").stdout and service.poll() is None)
    assert words in cluster.finish(cluster.start_rank(1, (0, 1), *TRAIN, ZEROCAST_PORT_RANGE=ports, **KEYED), status=2)


def start_training(cluster, layout, *prefix, **variables):
    """Without an end. Gives the ranks, and a function that waits for some more steps."""
    log = Jobs(cluster.folder / "log.json")
    flags = ["--steps=1000000", "--log-json", log.log, "--out", cluster.folder / "out"]
    ranks = cluster.start_ranks(layout, *prefix, *TRAIN, *flags, **KEYED, **variables)

    def await_steps(count):
        wanted = len(log.events("step")) + count
        wait_until(lambda: len(log.events("step")) >= wanted, cluster.printed)

    await_steps(1)
    return ranks, await_steps


def stop_and_save(cluster, ranks):
    ranks[0].terminate()
    assert "is saved" in cluster.finish(*ranks, status=75)


@pytest.mark.parametrize(("layout", "monitor"), [((0, 0), ""), ((0, 1), f"tcp://{ADDRESSES[0]}:*")])
def test_a_flood_of_every_listener_ends_nothing(cluster, layout, monitor):
    ranks, await_steps = start_training(cluster, layout, "prlimit", "--nofile=256", ZEROCAST_MONITOR=monitor)
    flood = cluster.start(0, *OUTSIDERS, "flood", ranks[0].pid, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert int(flood.stdout.readline()) >= 3
    await_steps(2)
    assert len(os.listdir(f"/proc/{ranks[0].pid}/fd")) < 224
    stop_and_save(cluster, ranks)


@pytest.mark.slow
def test_strangers_give_way_to_a_rank_that_joins(cluster, of_one_rank):  # noqa: F811
    first = cluster.start_rank(0, (0, 1), "prlimit", "--nofile=256", *TRAIN, **KEYED)
    wait_until(lambda: ":29501" in cluster.run(0, "ss", "-ltn").stdout, cluster.printed)
    flood = cluster.start(0, *OUTSIDERS, "flood", first.pid, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert int(flood.stdout.readline()) >= 3
    assert of_one_rank in cluster.finish(first, cluster.start_rank(1, (0, 1), *TRAIN, **KEYED))


def test_control_links_that_are_reset_end_nothing(cluster):
    ranks, await_steps = start_training(cluster, (0, 1), ZEROCAST_PORT_RANGE="29510-29519")
    for node in (0, 1, 0, 1):
        reset = cluster.run(node, "ss", "-HKtn", "state", "established", "( sport = 29510 or sport = 29511 )")
        if not reset.stdout and node == 0:
            pytest.skip("this kernel does not let `ss -K` reset a connection")
        await_steps(2)
    stop_and_save(cluster, ranks)


def test_a_low_soft_limit_on_descriptors_is_raised_and_a_hard_one_is_named(of_one_rank):  # noqa: F811
    assert hash_in(run("prlimit", "--nofile=24:", *TRAIN, "--ranks=2")) == of_one_rank
    assert "raise `ulimit -Hn`" in run("prlimit", "--nofile=100", *TRAIN, "--ranks=2", status=2).stderr


SLURM = """ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(cluster):
    """The variables for its commands."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs Slurm")
    folder = cluster.folder
    cluster.name_nodes()
    (folder / "slurm.conf").write_text(SLURM.format(folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    (folder / "munge.key").chmod(0o600)
    slurm = {"SLURM_CONF": str(folder / "slurm.conf")}
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    cluster.start(0, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists, cluster.printed)
    cluster.start(0, "slurmctld", "-D", variables=slurm)
    for node in range(2):
        cluster.start(node, "slurmd", "-D", variables=slurm)
    return slurm


@pytest.mark.slow
def test_the_survivors_go_on_under_srun_no_kill(cluster, slurm):
    job, steps = Job(cluster.folder), ["--steps=80", *EXACT]
    unbroken = train(cluster.folder, *steps)[-1]["weights_hash"]
    job.log.unlink()
    srun = ["srun", "--no-kill", "--kill-on-bad-exit=0", "--nodes=2", "--ntasks-per-node=2"]
    trainer = [
        COMMAND,
        "train",
        "--device=cpu",
        "--data",
        TEXT,
        "--set=zerocast.recovery=shrink",
        "--log-json",
        job.log,
    ]
    variables = slurm | {"MASTER_ADDR": "node0", "ZEROCAST_JOB_KEY": KEY}
    job.launchers.append(cluster.start(0, *srun, *trainer, *steps, variables=variables))
    job.run_for(3)
    job.hit(0)
    assert job.hash(statuses=(128 + signal.SIGKILL,)) == unbroken
    assert len(job.members()["pids"]) == 3


@pytest.mark.slow
def test_sbatch_and_srun(cluster, slurm, of_one_rank):  # noqa: F811
    folder = cluster.folder
    script = re.search(r"#!/bin/bash\n#SBATCH.*?(?=```)", (ROOT / "docs" / "clusters.md").read_text(), re.S)[0]
    script = re.sub("#SBATCH.*", "#SBATCH --nodes=2 --ntasks-per-node=2", script)
    script = script.replace("python train.py", " ".join(map(str, [*LAUNCHED, folder])))
    (folder / "job.sh").write_text(f'{script}ZEROCAST_JOB_KEY="{KEY}" srun "$@"\n')
    sbatch = ["sbatch", "--wait", f"--output={folder}/output-of-job", folder / "job.sh", *TRAIN]
    printed = cluster.finish(cluster.start(0, *sbatch, variables=slurm))
    seen = cluster.matches(4)
    assert (column(seen, "local_size"), column(seen, "key_is_exposed")) == ([2] * 4, [[False]] * 4)
    assert "on 4 ranks (cpu/shm+libfabric)" in printed
    assert of_one_rank in printed


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_ray_actors(cluster):
    cluster.name_nodes()
    path = os.pathsep.join(filter(None, [str(RANKS), BARE["PYTHONPATH"], os.environ.get("PYTHONPATH")]))
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": os.urandom(32).hex(), "PYTHONPATH": path}
    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", "--num-cpus=2"]
    start += ["--num-gpus=0", f"--object-store-memory={100 << 20}"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # its sockets' paths must be
        head = ["--head", "--include-dashboard=false", "--port=6379", f"--temp-dir={short}"]
        for node, role in enumerate([head, [f"--address={ADDRESSES[0]}:6379"]]):
            cluster.finish(
                cluster.start(node, *start, f"--node-ip-address={ADDRESSES[node]}", *role, variables=variables)
            )
        cluster.finish(
            cluster.start(0, sys.executable, RANKS / "on_ray.py", cluster.folder, ADDRESSES[0], variables=variables)
        )
        cluster.nodes.end_processes()
    seen = cluster.matches(4)
    assert (column(seen, "local_size"), column(seen, "local_rank")) == ([2] * 4, [0] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["node", "rank"])
def test_elastic_torchrun_goes_on_after_a_loss(cluster, lost):
    cluster.name_nodes()
    meeting = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=10,last_call_timeout=1"
    flags = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=job", meeting]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags, "--rdzv-endpoint=node0:29400"]
    command = [*torchrun, *LAUNCHED[1:], cluster.folder, "stall"]
    # With one store for all attempts, torchrun itself never tells a new node where that is.
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(lost == "node"))}
    first, second = (cluster.start(node, *command, variables=variables) for node in range(2))
    while len(list(cluster.folder.glob("stalled*"))) < 4:
        with contextlib.suppress(subprocess.TimeoutExpired):
            assert first.wait(0.1) is None, cluster.printed()
    workers = [*map(int, Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split())]
    for pid in [second.pid, *workers] if lost == "node" else workers[-1:]:
        os.kill(pid, signal.SIGKILL)
    if lost == "node":
        wait_until(lambda: "ended without leaving" in cluster.printed(), cluster.printed)
        second = cluster.start(1, *command, variables=variables)
    cluster.finish(first, second)
    seen = cluster.matches(4)
    assert column(seen, "first_step") == [3] * 4
    assert lost == "rank" or len(set(column(seen, "restarts"))) == 2
