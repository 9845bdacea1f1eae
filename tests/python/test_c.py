"""Runs each test of the CMocka suites, plainly and under the sanitizers. ./dev test builds them."""

import os
import platform
import re
import shutil
import subprocess

import pytest
from support import ROOT, run

FOLDERS = {"plain": "build", "asan": "build-asan", "tsan": "build-tsan"}
UNDER_TSAN = {
    "actors",
    "api",
    "checkpoint",
    "device",
    "fabric",
    "mesh",
    "misuse",
    "offload",
    "optimizers",
    "pipeline",
    "recovery",
    "supervisor",
    "transport",
}
# msgpack-c asks for the addresses that a damaged frame declares, touches none of them, and copes with a refusal.
MAY_REFUSE = "allocator_may_return_null=1:max_allocation_size_mb=2048"
SANITIZERS = {
    "ASAN_OPTIONS": MAY_REFUSE,
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": f"{MAY_REFUSE}:halt_on_error=1:suppressions={ROOT}/tests/support/tsan.supp",
}
# Older sanitizers cannot cope with the address randomisation of newer kernels.
FIXED_ADDRESSES = ["setarch", platform.machine(), "-R"]
if not shutil.which("setarch") or subprocess.run([*FIXED_ADDRESSES, "true"], capture_output=True).returncode:
    FIXED_ADDRESSES = []

# Outside the slow suite, these run only under the sanitizers.
LONG = {"mesh", "offload", "optimizers", "pipeline", "sequencer", "training", "weights", "whole"}
# These take minutes together, so all of their cases run only in the slow suite.
SWEEPS = {
    "a_checkpoint_has_global_tensors_and_goes_on_on_any_mesh",
    "a_groups_collectives_have_one_place_whatever_other_groups_do",
    "any_order_with_gaps_needs_only_two_buffers",
    "each_transfer_may_fail_or_be_corrupt",
    "every_mesh_trains_as_one_rank_does",
    "every_schedule_and_stage_gives_the_bits_of_one_rank",
    "every_setting_gives_the_bits_of_no_offload",
    "every_stage_matches_adamw_for_every_split_of_the_batch",
    "muon_gives_the_same_bits_on_any_layout",
    "one_chain_of_views_steps_whatever_the_schedule",
    "reproducible_hides_the_layout_from_every_optimizer",
    "second_copies_and_groups_lose_nothing",
    "small_state_gives_the_same_bits_on_any_layout",
    "small_state_stays_close_to_fp32_and_a_checkpoint_moves_between_them",
    "so_does_the_fallback",
    "ten_steps_and_ten_more_on_another_layout_are_twenty",
    "the_callers_optimizer_gets_global_tensors_on_any_layout",
}


def cases_of(build, suite, name):
    label, mark = f"{build}-{suite}-{name}", getattr(pytest.mark, build)
    sampled, is_left_to_asan = name in SWEEPS, build == "plain" and suite in LONG
    yield pytest.param(
        build, suite, name, {}, marks=[mark, *[pytest.mark.slow] * (sampled or is_left_to_asan)], id=label
    )
    # Under TSan a job of 8 ranks takes a second, and the mesh's other tests cover its threads.
    if sampled and not is_left_to_asan and (build, suite) != ("tsan", "mesh"):
        yield pytest.param(build, suite, name, {"ZC_TEST_SAMPLE": "1"}, marks=mark, id=f"{label}-sample")


CASES = [
    case
    for build in FOLDERS
    for source in sorted((ROOT / "tests" / "c").glob("*.c"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
    if build != "tsan" or source.stem in UNDER_TSAN
    for case in cases_of(build, source.stem, name)
]


@pytest.mark.parametrize(("build", "suite", "name", "sample"), CASES)
def test_c(tmp_path, build, suite, name, sample):
    done = run(
        *FIXED_ADDRESSES,
        ROOT / FOLDERS[build] / "tests" / suite,
        name,
        cwd=tmp_path,
        env=os.environ | SANITIZERS | sample,
    )
    if skipped := re.search(r"(.*)\n\[  SKIPPED \]", done.stdout):
        pytest.skip(skipped[1])
    assert f"[       OK ] {name}" in done.stdout
