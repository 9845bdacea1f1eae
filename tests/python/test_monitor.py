"""The monitor protocol, `zerocast top`, the examples, and the files that a job writes."""

import contextlib
import csv
import fcntl
import hashlib
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios

import msgpack
import pytest
import zmq
from jobs import PATIENCE_S, wait_until
from support import BUILD, COMMAND, ROOT, TEXT, losses, plan, run, sets, train
from test_package import ENVIRONMENT, RANKS, TWO
from zmq.utils import z85

SMALL_STEPS = sets("train_micro_batch_size_per_gpu=1")
KEY = "a secret of the test's own"


@pytest.fixture
def attach():
    context, sockets = zmq.Context(), []

    def attach_to(endpoint, request="subscribe", **options):
        sockets.append(socket := context.socket(zmq.DEALER))
        for name, value in ({"rcvtimeo": 1000 * PATIENCE_S, "linger": 0} | options).items():
            setattr(socket, name, value)
        socket.connect(endpoint)
        socket.send(msgpack.packb([1, request]))
        return socket

    yield attach_to
    context.destroy()


def next_of(socket, kind, condition=lambda _: True):
    def read():
        event = msgpack.unpackb(socket.recv())
        return event["type"] == kind and condition(event) and event

    return wait_until(read)


def snapshot_of(endpoint, **options):
    return json.loads(run(COMMAND, "top", endpoint, "--json", "--count=1", **options).stdout)


def test_the_figures_are_those_of_the_log_and_the_plan(start, tmp_path):
    settings = [
        "--ranks=4",
        *SMALL_STEPS,
        *sets(
            "pipeline.stages=2",
            "gradient_accumulation_steps=2",
            "fp16={enabled: true, initial_scale_power: 22}",
            "zerocast={shortcuts: false, recompute: {ratio: 1}}",
            "zero_optimization={stage: 3, stage3_param_persistence_threshold: 0}",
            f"zero_optimization.offload_optimizer={{device: 'nvme', nvme_path: '{tmp_path}'}}",
        ),
    ]
    _, pids = start(*settings)
    wait_until(lambda: all(rank.get("step", 0) > 12 for rank in snapshot_of(start.endpoint)["ranks"]))
    snapshot = snapshot_of(start.endpoint)
    wait_until(lambda: len(start.events("step")) >= max(rank["step"] for rank in snapshot["ranks"]))
    steps, stages = start.events("step"), plan(*settings)["pipeline"]["stages"]
    assert [loss for _, loss in snapshot["losses"][:5]] == pytest.approx([step["loss"] for step in steps[:5]]) or len(
        steps
    ) > 256
    for pid, rank in zip(pids, snapshot["ranks"], strict=True):
        logged, planned = steps[rank["step"] - 1], stages[rank["pipe_stage"]]
        assert (rank["pid"], rank["zero_stage"], rank["precision"], rank["offload_optimizer"]) == (
            pid,
            3,
            "fp16",
            "nvme",
        )
        assert all(rank[key] == pytest.approx(logged[key]) for key in ("loss", "grad_norm", "lr", "loss_scale"))
        assert (
            0
            < rank["loss_scale_changes"]
            <= rank["skipped_steps"]
            == sum(step["skipped"] for step in steps[: rank["step"]])
        )
        assert sum(rank[f"{phase}_s"] for phase in ("forward", "backward", "update", "waiting")) == pytest.approx(
            rank["step_s"]
        )
        assert rank["tokens_s"] * rank["step_s"] == pytest.approx(128 * rank["samples"] / rank["step"])
        assert all(min(rank[work].values()) > 0 for work in ("gathers", "reductions", "updates", "swaps"))
        assert (
            sum(rank[kind]["device"] for kind in ("parameters", "gradients", "optimizer", "buffers"))
            == planned["state"]
        )
        assert rank["activations"]["device"] == pytest.approx(planned["activations"], rel=0.5)
        assert rank["recomputed_layers"] == planned["layers"]
        assert (
            min(rank[key] for key in ("recompute_saved_bytes", "idle_share", "saved_bytes", "forward_s", "backward_s"))
            > 0
        )


@pytest.mark.alone
def test_a_late_rank_is_named_and_python_has_the_same_figures(tmp_path, attach):
    endpoint = f"ipc://{tmp_path}/monitor"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*TWO, RANKS / "watched.py", tmp_path], env=ENVIRONMENT | {"ZEROCAST_MONITOR": endpoint}, **pipes
    ) as job:
        try:
            figures, socket = json.loads(job.stdout.readline()), attach(endpoint)
            assert next_of(socket, "snapshot")["straggler"] == 1
            notice = next_of(socket, "notice", lambda event: event["state"] == "late")
            snapshot, screen = snapshot_of(endpoint), run(COMMAND, "top", endpoint, "--count=1").stdout
        finally:
            (tmp_path / "seen").touch()
        assert next_of(socket, "end")["failure"] is None
        assert notice["text"] in job.stderr.read()
    assert job.returncode == 0
    assert notice["text"].startswith(
        "rank 1 has not joined zerocast.barrier in step 21; its caller last called engine.step"
    )
    seen = snapshot["ranks"][0]
    assert seen.keys() - figures.keys() == {"rank", "state", "age_s", "pid", "waits_in", "recent", "expert_tokens"}
    assert [rank["expert_tokens"] for rank in snapshot["ranks"]] == [[1, 1, 0], [1, 1, 6]]
    assert "expert 2 has 1.8x the mean load" in screen
    assert {key: seen[key] for key in figures if key != "actors"} == {
        key: figures[key] for key in figures if key != "actors"
    }
    assert (seen["loss"], seen["rank_loss"], seen["recomputed_layers"], seen["waits_in"]) == (
        -4.5,
        -5,
        1,
        "zerocast.barrier",
    )
    assert seen["actors"].keys() == figures["actors"].keys()
    assert seen["actors"]["sequencer"] == {"waits_for": "other ranks' votes", "queued": 1}
    assert any(line.endswith(" h?[2J?=1") for line in snapshot["ranks"][1]["recent"])
    assert "1 late" in screen
    assert seen["tokens_s"] * seen["step_s"] == pytest.approx(2 * 10)
    assert seen["left_s"] > 100 * 0.05
    assert seen["mfu"] is None
    assert 50 << 20 < seen["device_used"] < seen["device_total"]
    assert screen.startswith("watched.py  2 ranks")
    assert re.search(r"tokens/s \d+  MFU % -  time left 0:\d\d:\d\d  device memory [\d.]+ GiB", screen)


def test_a_monitor_follows_a_stop_and_a_death(start, attach):
    _, pids = start("--ranks=4", *SMALL_STEPS)
    socket = attach(start.endpoint)
    first = next_of(socket, "step")["step"]
    assert next_of(socket, "step")["step"] == first + 1
    os.kill(pids[3], signal.SIGSTOP)
    assert next_of(socket, "notice", lambda event: event["rank"] == 3)["state"] == "silent"
    next_of(socket, "rank", lambda event: event["rank"] == 1 and event["waits_in"])
    os.kill(pids[3], signal.SIGCONT)
    assert next_of(socket, "notice", lambda event: event["rank"] == 3)["state"] == "running"
    os.kill(pids[1], signal.SIGKILL)
    assert f"rank 1 (process {pids[1]}) ended" in next_of(socket, "end")["failure"]


def test_a_slow_monitor_loses_its_own_messages_and_garbage_changes_nothing(start, attach):
    start("--ranks=2", *SMALL_STEPS)
    slow, quick, noisy = attach(start.endpoint, rcvhwm=1), attach(start.endpoint), attach(start.endpoint, "sing")
    assert "a request is" in next_of(noisy, "error")["text"]
    for garbage in (b"", b"\xdd\xff\xff\xff\xff", msgpack.packb([2, "snapshot"])):
        noisy.send_multipart([b"more", garbage])
        next_of(noisy, "error")
    noisy.send(b"x" * (8 << 20))
    for _ in range(900):
        slow.send(msgpack.packb([1, "snapshot"]))
    steps = [next_of(quick, "step")]
    while steps[-1]["time"] < steps[0]["time"] + 8:
        steps.append(msgpack.unpackb(quick.recv()))
    assert {event["lost"] for event in steps} == {0}
    while not (lost := msgpack.unpackb(slow.recv())["lost"]):
        assert len(start.events("step")) < 100_000
    assert lost > 100


def test_monitors_are_bounded_and_so_is_a_request(start, attach):
    start()
    admitted = [attach(start.endpoint) for _ in range(16)]
    assert all(next_of(socket, "snapshot") for socket in admitted)
    waiting = attach(start.endpoint)
    for _ in range(3):
        next_of(admitted[0], "rank")
    assert not waiting.poll(0)
    closures = admitted[1].get_monitor_socket(zmq.EVENT_DISCONNECTED)
    admitted[1].send_multipart([b"more"] * 100)
    assert closures.poll(1000 * PATIENCE_S)
    admitted[1].disable_monitor()
    next_of(waiting, "snapshot")


def test_only_the_key_opens_a_tcp_endpoint(start, attach):
    over_tcp = {"ZEROCAST_MONITOR": "tcp://127.0.0.1:*"}
    keyless = {name: value for name, value in os.environ.items() if name != "ZEROCAST_JOB_KEY"}
    assert "needs a job key" in run(COMMAND, "train", "--data", TEXT, env=keyless | over_tcp, status=2).stderr
    (launcher,), _ = start("--ranks=2", *SMALL_STEPS, environments=[over_tcp | {"ZEROCAST_JOB_KEY": KEY}])
    server = zmq.curve_public(z85.encode(hashlib.sha256(f"zerocast server {KEY}".encode()).digest()))
    public, secret = zmq.curve_keypair()
    strangers = [
        attach(start.endpoint),
        attach(start.endpoint, curve_serverkey=server, curve_publickey=public, curve_secretkey=secret),
    ]
    assert "needs a job key" in run(COMMAND, "top", start.endpoint, env=keyless, status=2).stderr
    assert (
        "another key"
        in run(COMMAND, "top", start.endpoint, env=keyless | {"ZEROCAST_JOB_KEY": KEY + "?"}, status=1).stderr
    )
    with_key = keyless | {"ZEROCAST_JOB_KEY": KEY}
    assert len(snapshot_of(start.endpoint, env=with_key)["ranks"]) == 2
    with subprocess.Popen(
        [sys.executable, ROOT / "examples" / "monitor.py", start.endpoint], env=with_key, stdout=subprocess.PIPE
    ) as example:
        assert example.stdout.readline().startswith(b"step ")
        example.kill()
    assert not any(stranger.poll(0) for stranger in strangers)
    launcher.kill()
    assert KEY not in launcher.stderr.read() + start.log.read_text()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_gets_nothing(start):
    start(*SMALL_STEPS)
    with COMMAND.open("rb") as program:
        descriptor = program.fileno()
        done = run(
            f"/proc/self/fd/{descriptor}",
            "top",
            start.endpoint,
            "--count=1",
            user=65534,
            pass_fds=[descriptor],
            status=1,
        )
    assert "another user's" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("example", [[sys.executable, ROOT / "examples" / "monitor.py"], [BUILD / "example-monitor"]])
def test_the_examples_follow_a_job_to_its_end(start, tmp_path, example):
    (launcher,), _ = start("--ranks=2", "--out", tmp_path / "out", *SMALL_STEPS)
    with subprocess.Popen([*example, start.endpoint], stdout=subprocess.PIPE, text=True) as monitor:
        _, step, _, loss, *_ = monitor.stdout.readline().split()
        launcher.terminate()
        monitor.communicate(timeout=PATIENCE_S)
    assert monitor.returncode == 0
    assert float(loss) == pytest.approx(start.events("step")[int(step) - 1]["loss"], abs=1e-4)


@pytest.mark.parametrize("size", [(24, 80), (50, 160), (5, 12)])
def test_top_finds_the_job_and_draws_on_a_terminal(start, size):
    start("--ranks=2", *SMALL_STEPS)
    found = run(COMMAND, "top", "--json", "--count=2", status=None)
    assert len(found.stdout.splitlines()) == 2 or start.endpoint in found.stderr  # other jobs may be running
    outside, inside = pty.openpty()
    fcntl.ioctl(inside, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
    environment = {"TERM": "xterm", "LANG": "C.UTF-8"}
    with subprocess.Popen([COMMAND, "top", start.endpoint], stdin=inside, stdout=inside, env=environment) as top:
        os.close(inside)
        drawn = os.read(outside, 1 << 16)
        while (b"rank" if size[0] >= 24 else b"\x1b[2J") not in drawn:
            drawn += os.read(outside, 1 << 16)
        os.write(outside, b"q")
        with contextlib.suppress(OSError):
            while more := os.read(outside, 1 << 16):
                drawn += more
    os.close(outside)
    assert top.returncode == 0
    assert size[0] < 24 or b"q quits" in drawn


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_the_mfu_counts_the_products_that_pytorch_does(name):
    import torch
    from on_mesh import tiny
    from torch.utils.flop_counter import FlopCounterMode
    from zerocast.work import flops_of

    model, tokens = tiny(name), torch.arange(16)[None]
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.model.layers[1].self_attn.o_proj.requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    each, attention = flops_of(model)
    # Eager attention also computes the half that is masked.
    assert 16 * each + 2 * 16 * 16 * attention == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert flops_of(model.lm_head) == (0, 0)


def test_without_a_monitor_the_log_says_so(start):
    start(environments=[{"ZEROCAST_MONITOR": "off"}])
    assert start.endpoint is None


def test_series_for_tensorboard_and_as_csv(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    sections = [
        f"{name}={{enabled: true, output_path: '{tmp_path}', job_name: '={name}'}}"
        for name in ("tensorboard", "csv_monitor")
    ]
    flags = [
        "--ranks=2",
        "--out",
        tmp_path / "out",
        "--resume",
        *sets(*sections, "wall_clock_breakdown=true", "fp16={enabled: true, loss_scale: 8}"),
    ]
    train(tmp_path, *flags, "--steps=2")
    expected = losses(train(tmp_path, *flags, "--steps=3"))
    reader = EventAccumulator(str(tmp_path / "=tensorboard")).Reload()
    times = [
        f"elapsed_time_ms_{name}" for name in ("forward", "backward", "backward_inner", "backward_allreduce", "step")
    ]
    assert set(reader.Tags()["scalars"]) == {
        f"Train/Samples/{name}" for name in ("lr", "train_loss", "loss_scale", *times)
    }
    for tag in reader.Tags()["scalars"]:
        head, *rows = csv.reader((tmp_path / "=csv_monitor" / f"{tag.replace('/', '_')}.csv").read_text().splitlines())
        assert head == ["step", tag.split("/")[-1]]
        assert [point.step for point in reader.Scalars(tag)] == [int(row[0]) for row in rows] == [16, 32, 48]
        assert [point.value for point in reader.Scalars(tag)] == pytest.approx([float(row[1]) for row in rows])
    assert [point.value for point in reader.Scalars("Train/Samples/train_loss")] == pytest.approx(expected)


@pytest.mark.parametrize(
    "setting", ["tensorboard={enabled: true, output_path: '/proc/none'}", "zerocast.trace.file=/proc/none"]
)
def test_a_file_that_cannot_be_written_is_refused_at_the_start(setting):
    assert "/proc/none" in run(COMMAND, "train", "--data", TEXT, "--ranks=2", *sets(setting), status=2).stderr


@pytest.mark.parametrize("steps", [2, 9])
def test_the_trace_has_every_rank_actor_and_stream(tmp_path, steps):
    offload = f"zero_optimization={{stage: 3, offload_optimizer: {{device: 'nvme', nvme_path: '{tmp_path}'}}}}"
    settings = sets(
        offload, "zerocast.shortcuts=false", f"zerocast.trace={{file: '{tmp_path}/trace.json', steps: {steps}}}"
    )
    train(tmp_path, "--ranks=4", "--steps=3", "--config=pipeline", *SMALL_STEPS, *settings)
    assert not list(tmp_path.glob("trace.json.*"))
    events = json.loads((tmp_path / "trace.json").read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["tid"] for span in spans} == tracks.keys()
    assert len(tracks) == 4 * 10
    assert sum(span["name"] == "step" for span in spans) == 4 * min(steps, 3)
    for track in tracks:
        ends = []
        for span in sorted(
            (span for span in spans if span["tid"] == track), key=lambda span: (span["ts"], -span["dur"])
        ):
            ends = [end for end in ends if end > span["ts"]]
            assert span["ts"] + span["dur"] <= min(ends, default=float("inf")), "Perfetto drops spans that do not nest"
            ends.append(span["ts"] + span["dur"])


def test_no_file_of_a_trace_has_two_writers(start, tmp_path):
    start("--ranks=2", *SMALL_STEPS, *sets(f"zerocast.trace={{file: '{tmp_path}/trace', steps: 100000}}"))
    wait_until(lambda: len(start.events("step")) > 2)
    for process, name in enumerate(["trace", "trace.rank1"], 1):
        whole_lines = (tmp_path / name).read_text().rpartition(",\n")[0]
        assert {event["pid"] for event in json.loads(whole_lines + "]")} == {process}
