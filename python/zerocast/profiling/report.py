"""A profile as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PREFIXES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


class Row(NamedTuple):
    """A module, with all that is within it."""

    name: str
    kind: str
    depth: int
    params: int
    macs: int
    seconds: float


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    if units is None:
        units = next((prefix for prefix, size in PREFIXES.items() if num >= size), "u" if num else "")
    return f"{round(num / PREFIXES[units], precision):g} {units}"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(duration, units, precision) + "s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Parameters come in billions."""
    return number_to_string(params_num, "G" if units == "B" else units, precision).replace("G", "B").strip()


def rate(flops: float, seconds: float) -> str:
    return flops_to_string(flops / seconds if seconds else 0)


def table(rows: Iterable[Iterable[str]]) -> Iterator[str]:
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def by_depth(rows: list[Row], module_depth: int, top_modules: int) -> Iterator[str]:
    """The leading classes of modules at each depth. A depth of -1 goes down to the innermost ones."""
    figures = {"params": params_to_string, "macs": macs_to_string, "seconds": duration_to_string}
    lines = [["Depth", "Most parameters", "Most MACs", "Most time"]]
    for depth in sorted({row.depth for row in rows if module_depth < 0 or row.depth <= module_depth}):
        lines.append([str(depth)])
        for field, as_text in figures.items():
            sums: dict[str, float] = defaultdict(float)
            for row in (row for row in rows if row.depth == depth):
                sums[row.kind] += getattr(row, field)
            leading = sorted(sums, key=sums.__getitem__, reverse=True)[:top_modules]
            lines[-1].append(", ".join(f"{kind} {as_text(sums[kind])}" for kind in leading))
    return table(lines)


def by_module(rows: list[Row]) -> Iterator[str]:
    def share(part: float, whole: float) -> str:
        return f" ({part / whole:.1%})" if whole else ""

    def line(row: Row) -> list[str]:
        return [
            f"{'  ' * row.depth}{row.name} ({row.kind})" if row.depth else row.kind,
            params_to_string(row.params) + share(row.params, rows[0].params),
            macs_to_string(row.macs) + share(row.macs, rows[0].macs),
            duration_to_string(row.seconds) + share(row.seconds, rows[0].seconds),
            rate(2 * row.macs, row.seconds),
        ]

    return table([["Module", "Parameters", "MACs", "Forward time", "Rate"], *map(line, rows)])
