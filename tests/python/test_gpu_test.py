"""./dev gpu-test, whose own faults must not cost a minute on a real GPU."""

import gzip
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
from debian import make_root
from gpu.hardware.runner import NO_TIME, Check, Phase, Runner, Skip
from support import BUILD, ROOT, run


def shell(name, script, seconds=60):
    return Check(name, lambda attempt: attempt.run(["sh", "-c", script]), seconds)


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def is_gone(pid):
    """A signal takes a moment, and an orphan may stay a zombie."""
    for _ in range(1000):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.01)
    return False


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path, tmp_path, {}, time.monotonic())


def test_it_goes_on_past_every_kind_of_failure(runner, tmp_path, capsys):
    def skips(_):
        raise Skip("it needs a comet")

    def reads_results(attempt):
        attempt.facts["so far"] = results_in(tmp_path)["failed"]

    checks = [
        shell("hangs", "trap '' TERM; sleep 600", seconds=0.3),
        shell("fails", """echo 'facts {"loss": NaN}'; echo 'ValueError: the cause'; echo later; exit 3"""),
        Check("breaks", lambda _: 1 / 0, 60),
        Check("skips", skips, 60),
        Check("passes", reads_results, 60),
    ]
    assert not runner.run([Phase(checks, 300, 1)])
    assert capsys.readouterr().out.splitlines()[-1] == "1 passed, 3 failed, 1 skipped"
    hangs, fails, breaks, skipped, passes = results_in(tmp_path)["checks"].values()
    assert "did not end" in hangs["why"]
    assert (fails["why"], fails["facts"]) == ("exit status 3: ValueError: the cause", {"loss": "NaN"})
    assert "ZeroDivisionError" in breaks["why"]
    assert skipped["why"] == "it needs a comet"
    assert passes["facts"] == {"so far": 3}
    assert "\nlater\n" in (tmp_path / "logs.txt").read_text()


def test_a_check_leaves_no_process_behind(runner, tmp_path):
    assert runner.run([Phase([shell("leaves a child", f"sleep 600 & echo $! >{tmp_path}/pid")], 300, 1)])
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_checks_run_side_by_side_only_where_there_is_room(runner):
    both, running = threading.Barrier(2), set()

    def check(name, company, ranks):
        def function(_):
            running.add(name)
            both.wait(30) if len(company) > 1 else time.sleep(0.1)
            assert running == company
            if len(company) > 1:
                both.wait(30)
            running.remove(name)

        return Check(name, function, 60, ranks)

    assert runner.run([Phase([check("a", {"a", "b"}, 1), check("b", {"a", "b"}, 1), check("c", {"c"}, 3)], 300, 2)])


def test_a_phase_cuts_its_checks_short_and_the_rest_get_what_is_left(runner, tmp_path):
    first = [shell("hangs", "sleep 600", seconds=3), shell("put off", "true"), shell("too long", "true", 3000)]
    assert not runner.run([Phase(first, 2, 1), Phase([shell("second", "true")], 300, 1)])
    hangs, put_off, too_long, second = results_in(tmp_path)["checks"].values()
    assert hangs["why"] in ("it did not end within 2 s", "it did not end within 1 s")
    assert (put_off["status"], second["status"], too_long["why"]) == ("passed", "passed", NO_TIME)
    logs = (tmp_path / "logs.txt").read_text()
    assert logs.index("= second") < logs.index("= put off")


def test_an_interruption_ends_the_running_check_and_skips_the_rest(runner, tmp_path):
    checks = [shell("hangs", "sleep 600"), Check("stops", lambda _: runner.stop(), 60), shell("waits", "true")]
    assert not runner.run([Phase(checks, 300, 2)])
    found = [(result["status"], result.get("why")) for result in results_in(tmp_path)["checks"].values()]
    assert found == [("failed", "interrupted"), ("passed", None), ("skipped", "interrupted")]


# The mounts and the network are the namespace's own, so they end with it.
ENTER = """
ip link set lo up
mount -t proc proc "$0/proc"
mount -t tmpfs tmpfs "$0/dev/shm"
mount --bind -o ro "$1" "$0$1"
exec chroot "$0" env -i PATH="$1/bin:/usr/bin:/bin" /tree/dev gpu-test --out out "${@:2}"
"""


@pytest.fixture(scope="module")
def bare_root(tmp_path_factory):
    """A minimal Debian with the tree and its pack."""
    if not (BUILD / "tests" / "gpu" / "gpu-checks-sim").exists():
        pytest.skip("the pack needs the CUDA toolkit")
    if sys.prefix != sys.base_prefix or not os.path.samefile(sys.prefix, ROOT / ".tools" / "python"):
        pytest.skip("a bare root needs the Python in .tools to stand alone, as conda's does")
    # The first stage of debootstrap, which only unpacks the essential packages, is enough.
    root = make_root(tmp_path_factory.mktemp("root"), "--foreign")
    (root / sys.prefix.lstrip("/")).mkdir(parents=True)
    shutil.copytree(ROOT, root / "tree", ignore=shutil.ignore_patterns(".*", "build", "build-*", "__pycache__"))
    run(ROOT / "dev", "gpu-pack", root / "tree" / "build" / "gpu-pack", timeout=1800)
    yield root
    shutil.rmtree(root)


def gpu_test(root, *flags, status):
    """Returns its lines, and the folder of its results."""
    apart = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "bash", "-ec", ENTER, root, sys.prefix]
    shutil.rmtree(root / "out", ignore_errors=True)
    done = run(*apart, *flags, status=status, timeout=3600)
    return done.stdout.splitlines(), root / "out"


@pytest.mark.slow
def test_the_pack_is_under_50_mib_with_the_tree(bare_root):
    assert sum(path.stat().st_size for path in (bare_root / "tree").rglob("*")) < 50 << 20


@pytest.mark.slow
def test_the_real_programs_get_as_far_as_the_missing_driver(bare_root):
    lines, out = gpu_test(bare_root, status=1)
    assert "no NVIDIA driver" in lines[0]
    assert lines[-1] == f"0 passed, 1 failed, {len(results_in(out)['checks']) - 1} skipped"
    assert gpu_test(bare_root, "--only=package loads", status=0)[0][-1] == "1 passed, 0 failed, 0 skipped"


@pytest.mark.slow
def test_the_pack_runs_to_its_end_on_the_simulated_gpu(bare_root):
    # Other tests share the cores, so the deadlines are longer.
    lines, out = gpu_test(bare_root, "--simulated", "--minutes=45", status=0)
    results = results_in(out)
    assert results["simulated"]
    assert lines[-1] == f"{results['passed']} passed, 0 failed, {results['skipped']} skipped"
    for name, result in results["checks"].items():
        assert result["status"] == "passed" or result["why"].startswith("compute-sanitizer needs a real GPU"), name
    traces = {path.name: path.read_bytes() for path in out.glob("trace-*")}
    assert len(traces) == 5
    for name, data in traces.items():
        events = json.loads(gzip.decompress(data))["traceEvents"] if name.endswith(".gz") else json.loads(data)
        assert len(events) > 100, name
