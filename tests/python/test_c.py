"""Runs each test of the CMocka suites, plainly and under the sanitizers. ./dev test builds them."""

import os
import platform
import re
import shutil
import subprocess

import pytest
from support import ROOT, run

FOLDERS = {"plain": "build", "asan": "build-asan", "tsan": "build-tsan"}
UNDER_TSAN = {"actors", "api", "checkpoint", "device", "misuse", "offload", "pipeline", "transport"}
SANITIZERS = {
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": f"halt_on_error=1:suppressions={ROOT}/tests/support/tsan.supp",
}
# Older sanitizers cannot cope with the address randomisation of newer kernels.
FIXED_ADDRESSES = ["setarch", platform.machine(), "-R"]
if not shutil.which("setarch") or subprocess.run([*FIXED_ADDRESSES, "true"], capture_output=True).returncode:
    FIXED_ADDRESSES = []

CASES = [
    pytest.param(build, source.stem, name, marks=getattr(pytest.mark, build), id=f"{build}-{source.stem}-{name}")
    for build in FOLDERS
    for source in sorted((ROOT / "tests" / "c").glob("*.c"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
    if build != "tsan" or source.stem in UNDER_TSAN
]


@pytest.mark.parametrize(("build", "suite", "name"), CASES)
def test_c(tmp_path, build, suite, name):
    done = run(
        *FIXED_ADDRESSES, ROOT / FOLDERS[build] / "tests" / suite, name, cwd=tmp_path, env=os.environ | SANITIZERS
    )
    if skipped := re.search(r"(.*)\n\[  SKIPPED \]", done.stdout):
        pytest.skip(skipped[1])
    assert f"[       OK ] {name}" in done.stdout
