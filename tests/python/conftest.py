import fcntl
import os

import pytest
from jobs import held_port, start  # noqa: F401
from support import BUILD

# Tests share the cores, so a thread of OpenMP that spins keeps the one that it waits for from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Their tests are many, and share no fixture that takes long.
SPREAD = ("test_c", "test_gpu", "test_recovery", "test_recovery_in_pytorch")


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=0, help="run each test this often, with threads delayed at random")


def pytest_generate_tests(metafunc):
    if rounds := metafunc.config.getoption("rounds"):
        metafunc.fixturenames.append("jitter")
        metafunc.parametrize("jitter", range(rounds), indirect=True)


@pytest.fixture
def jitter(request, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(BUILD / "tests" / "libjitter.so"))
    monkeypatch.setenv("JITTER_SEED", str(request.param))


def needs_the_machine(item):
    """A job in the background is found, and checked for leftovers, by what the whole machine shows."""
    return "start" in item.fixturenames or bool(item.get_closest_marker("alone"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (needs_the_machine(item), item.path.stem in SPREAD))
    for item in items:
        if needs_the_machine(item) or item.path.stem not in SPREAD:
            item.add_marker(pytest.mark.xdist_group("alone" if needs_the_machine(item) else item.path.stem))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if needs_the_machine(item) else fcntl.LOCK_SH)
        return (yield)


def pytest_unconfigure(config):
    if hasattr(config, "workerinput"):
        return
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    passed, failed, errors, skipped, expected = (
        len(reporter.stats.get(kind, [])) for kind in ("passed", "failed", "error", "skipped", "xfailed")
    )
    reporter.write_line(f"{passed} passed, {failed + errors} failed, {skipped + expected} skipped")
