"""The benchmarks' own ways of measuring."""

import sys
from xml.etree import ElementTree

import measure
import record
from support import COMMAND
from test_package import RANKS

SHARED_MIB = 200


def test_a_peak_leaves_out_the_pages_that_a_leaving_rank_hands_over(tmp_path):
    (shared := tmp_path / "shared").write_bytes(bytes(SHARED_MIB << 20))
    command = [str(COMMAND), "run", "--ranks=2", "--", sys.executable, str(RANKS / "sharing_pages.py"), str(shared)]
    assert measure.peak_mib(command) < SHARED_MIB < measure.peak_mib(command, until_exit=True)


def test_a_chart_has_empty_bars_for_figures_that_are_not_above_zero():
    values = {"bytes between nodes, on one node": [0, 0], "a cost within the noise": [-2, -1], "a step": [-1, 2, 4]}
    figures = [record.Figure(title, "", "", x, x, x) for title, group in values.items() for x in group]
    _background, *bars = ElementTree.fromstring(record.chart(figures, "")).iterfind("{*}rect")
    assert [int(bar.get("width")) for bar in bars] == [0, 0, 0, 0, 0, record.BARS // 2, record.BARS]
