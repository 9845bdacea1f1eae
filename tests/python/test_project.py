"""What is installed, what is exported, other CPUs, and the generated docs."""

import os
import re
import shutil

import pytest
import surface
from layers import cycle_of_files, exports, wrong_includes
from support import BUILD, COMMAND, ROOT, run

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
CROSS_FLAGS = ["-std=c11", "-D_GNU_SOURCE", '-DZC_VERSION=""', f"-I{ROOT}", f"-I{ROOT}/include", "-Wall", "-Werror"]
needs_aarch64 = pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")),
    reason=f"needs {CROSS_COMPILER} and qemu-aarch64",
)


@pytest.mark.slow
def test_the_static_analyser_finds_nothing():
    run(ROOT / "dev", "analyze", timeout=1800)


def test_the_check_of_the_folder_order_sees_faults(tmp_path):
    for folder, used in [("cpu", "gpu"), ("base", "plan"), ("trainer", "engine"), ("engine", "plan")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.c").write_text(f'#include "{used}/b.h"\n')
    assert [fault.split("/")[0] for fault in wrong_includes(tmp_path)] == ["base", "cpu", "trainer"]


def test_the_layer_check_sees_files_that_use_each_other(tmp_path):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "a.c").write_text('#include "engine/a.h"\n#include "engine/b.h"\n')
    assert not [*cycle_of_files(tmp_path)]
    (tmp_path / "engine" / "b.c").write_text('#include "engine/a.h"\n')
    assert "engine/a < engine/b" in next(cycle_of_files(tmp_path))


@pytest.fixture(scope="module")
def facts():
    return surface.describe()


def test_what_the_user_docs_show_is_stored_and_true(facts):
    stored = set(surface.STORED.read_text().splitlines())
    assert not stored - facts, "these were promised; restore them, or add an upgrade step and run ./dev surface"
    assert not surface.shown(facts, surface.user_docs()) - stored, "the docs now promise these; run ./dev surface"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs git's history")
def test_a_line_leaves_the_surface_only_with_an_upgrade_step(facts):
    left = surface.ever_stored() - set(surface.STORED.read_text().splitlines())
    missing = surface.without_upgrade_step(left, facts, surface.CHANGELOG.read_text())
    assert not {line: surface.names_in(line) for line in missing}, "an upgrade step must have these names in backticks"


def test_the_history_of_the_surface_starts_with_the_changelog(tmp_path):
    (stored := tmp_path / surface.STORED.relative_to(ROOT)).parent.mkdir(parents=True)
    run("git", "init", cwd=tmp_path)
    for line in ("before", "removed", "present"):
        stored.write_text(line)
        run("git", "add", ".", cwd=tmp_path)
        run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", line, cwd=tmp_path)
        (tmp_path / surface.CHANGELOG.name).touch()
    assert surface.ever_stored(tmp_path) == {"removed", "present"}


STEP, RATE = "python zerocast.Engine.step(self)", "python zerocast.Engine.step, parameter 01: lr_kwargs=None"


def test_only_what_one_text_shows_is_guarded():
    call, member = "c zc_status zc_save(zc_options *)", "c zc_options, member 01: int64_t shape[ZC_MAX_DIMS]"
    facts = {STEP, RATE, call, member}
    assert surface.shown(facts, [{"step", "zc_save"}, {"lr_kwargs", "shape"}]) == {STEP, call}
    assert surface.shown(facts, [{"step", "lr_kwargs"}, {"zc_save", "shape"}]) == facts


@pytest.mark.parametrize(
    ("changelog", "facts", "excused"),
    [
        ("- `engine.step` has no `lr_kwargs`.\n  Upgrade: drop it.", {STEP}, True),
        ("- `engine.step` has no `lr_kwargs`.\n- Upgrade: call `save`.", {STEP}, False),
        ("- engine.step has no lr_kwargs. Upgrade: drop it.", {STEP}, False),
        ("- `engine.step` is gone. Upgrade: drop it.", {STEP}, False),
        ("- `engine.step` is gone. Upgrade: drop it.", set(), True),
    ],
)
def test_an_upgrade_step_must_name_the_line(changelog, facts, excused):
    assert surface.without_upgrade_step({RATE}, facts, changelog) == (set() if excused else {RATE})


def test_the_library_exports_what_the_header_declares_and_the_manual_lists():
    header = (ROOT / "include" / "zerocast.h").read_text()
    declared = {line.split("(")[0].split()[-1].lstrip("*") for line in header.splitlines() if line.startswith("ZC_API")}
    assert exports(BUILD / "libzerocast.so") == declared
    assert set(re.findall(r"`(zc_\w+)`", (ROOT / "docs" / "c-api.md").read_text())) >= declared
    assert "dnnl" not in run("ldd", BUILD / "libzerocast.so").stdout


def test_the_example_builds_against_an_installation_and_learns(tmp_path):
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", tmp_path)
    (package,) = tmp_path.rglob("zerocast.pc")
    environment = os.environ | {"PKG_CONFIG_PATH": str(package.parent), "LD_LIBRARY_PATH": str(package.parent.parent)}
    prefix = f"--define-variable=prefix={tmp_path}/usr/local"
    flags = run("pkg-config", prefix, "--cflags", "--libs", "zerocast", env=environment).stdout.split()
    source = ROOT / "examples" / "regression.c"
    assert len(source.read_text().splitlines()) < 100
    run("cc", "-std=c11", "-pedantic", "-Werror", source, "-o", tmp_path / "example", *flags)
    printed = run(COMMAND, "run", "--ranks=3", tmp_path / "example", env=environment).stdout.split()
    assert float(printed[-1]) < 0.01 * float(printed[3])


@pytest.mark.slow
@needs_aarch64
def test_neon_kernels_agree_under_emulation(tmp_path):
    sources = [
        "tests/programs/best_kernels.c",
        "tests/support/kernel_twins.c",
        "cpu/kernels_plain.c",
        "cpu/kernels_vector.c",
    ]
    options = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-static"]
    run(CROSS_COMPILER, *CROSS_FLAGS, *options, *sources, "-lm", "-o", tmp_path / "kernels", cwd=ROOT)
    assert run("qemu-aarch64", tmp_path / "kernels").stdout == "neon agrees\n"


@pytest.mark.slow
@needs_aarch64
def test_the_source_compiles_for_aarch64():
    folders = ["base", "conf", "plan", "cpu", "transport", "actors", "engine", "trainer", "cli"]
    sources = [
        source
        for folder in folders
        for source in (ROOT / folder).rglob("*.c")
        if not {"cuda", "nccl"} & {*source.parts}
    ]
    mpi = [*run("pkg-config", "--cflags", "mpich").stdout.split(), "-DZC_MPI_BUILD=zc_mpich", "-DZC_HAS_MPICH"]
    assert not run(
        CROSS_COMPILER, *CROSS_FLAGS, *mpi, "-fopenmp", "-fsyntax-only", "-idirafter", "/usr/include", *sources
    ).stderr


def test_the_table_of_keys_in_the_docs_is_current():
    page = ROOT / "docs" / "config.md"
    assert run(BUILD / "config-page", page).stdout == page.read_text(), "run ./dev docs"
