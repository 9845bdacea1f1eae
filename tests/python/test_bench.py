"""The benchmarks' own ways of measuring."""

import sys

import measure
from support import COMMAND
from test_package import RANKS

SHARED_MIB = 200


def test_a_peak_leaves_out_the_pages_that_a_leaving_rank_hands_over(tmp_path):
    (shared := tmp_path / "shared").write_bytes(bytes(SHARED_MIB << 20))
    command = [str(COMMAND), "run", "--ranks=2", "--", sys.executable, str(RANKS / "sharing_pages.py"), str(shared)]
    assert measure.peak_mib(command) < SHARED_MIB < measure.peak_mib(command, until_exit=True)
