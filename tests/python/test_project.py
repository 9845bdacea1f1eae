"""What is installed, what is exported, other CPUs, and the generated docs."""

import os
import re
import shutil

import pytest
import surface
from layers import exports, wrong_includes
from support import BUILD, COMMAND, ROOT, run

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
CROSS_FLAGS = ["-std=c11", "-D_GNU_SOURCE", '-DZC_VERSION=""', f"-I{ROOT}", f"-I{ROOT}/include", "-Wall", "-Werror"]
needs_aarch64 = pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")),
    reason=f"needs {CROSS_COMPILER} and qemu-aarch64",
)


def test_the_check_of_the_folder_order_sees_faults(tmp_path):
    for folder, used in [("cpu", "gpu"), ("base", "plan"), ("trainer", "engine"), ("engine", "plan")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.c").write_text(f'#include "{used}/b.h"\n')
    assert [fault.split("/")[0] for fault in wrong_includes(tmp_path)] == ["base", "cpu", "trainer"]


def test_the_public_surface_only_grows():
    stored, found = set(surface.STORED.read_text().splitlines()), surface.describe()
    assert not stored - found, "these were promised, and have changed or gone"
    assert not found - stored, "these are new; if they are meant to last for ever, run ./dev surface"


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


@needs_aarch64
def test_the_source_compiles_for_aarch64():
    folders = ["base", "conf", "plan", "cpu", "transport", "actors", "engine", "trainer", "cli"]
    sources = [
        source
        for folder in folders
        for source in (ROOT / folder).rglob("*.c")
        if not {"cuda", "nccl"} & {*source.parts}
    ]
    assert not run(
        CROSS_COMPILER, *CROSS_FLAGS, "-fopenmp", "-fsyntax-only", "-idirafter", "/usr/include", *sources
    ).stderr


def test_the_table_of_keys_in_the_docs_is_current():
    page = ROOT / "docs" / "config.md"
    assert run(BUILD / "config-page", page).stdout == page.read_text(), "run ./dev docs"
