"""What a run of the benchmarks measured, as JSON, as a table and as a chart."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass
from html import escape
from pathlib import Path

ROW, LABELS, BARS, WIDTH = 22, 230, 400, 720
OURS = ("zerocast", "stage")


@dataclass
class Figure:
    title: str
    name: str
    unit: str
    median: float
    least: float
    most: float


FIGURES: list[Figure] = []


def note(title: str, name: str, unit: str, samples: list[float]) -> float:
    """Prints and keeps a figure, and returns its median."""
    figure = Figure(title, name, unit, statistics.median(samples), min(samples), max(samples))
    if not FIGURES or FIGURES[-1].title != title:
        print(title)
    print(f"  {name:<32}{figure.median:9.5g} {unit}  ({figure.least:.5g}-{figure.most:.5g})", flush=True)
    FIGURES.append(figure)
    return figure.median


def _bar(figure: Figure, longest: float, y: int) -> str:
    values = (figure.median, figure.least, figure.most)
    end, least, most = (LABELS + BARS * value / longest if value > 0 else LABELS for value in values)
    colour = "#1a7f5a" if figure.name.lower().startswith(OURS) else "#9aa4af"
    return (
        f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(figure.name)}</text>'
        f'<rect x="{LABELS}" y="{y - 12}" width="{end - LABELS:.0f}" height="15" fill="{colour}"/>'
        f'<path d="M{least:.0f} {y - 4.5}H{most:.0f}" stroke="#24292f"/>'
        f'<text x="{most + 6:.0f}" y="{y}">{figure.median:.{0 if figure.median >= 100 else 2}f} {figure.unit}</text>'
    )


def chart(figures: list[Figure], caption: str) -> str:
    """A bar for each median, with a line for its range."""
    parts, y = [], 0
    for title in dict.fromkeys(figure.title for figure in figures):
        group = [figure for figure in figures if figure.title == title]
        y += ROW + 6
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        for figure in group:
            y += ROW
            parts.append(_bar(figure, max(other.most for other in group), y))
    parts.append(f'<text x="12" y="{y + ROW + 6}" font-size="11" fill="#57606a">{escape(caption)}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 2 * ROW}" font-family="sans-serif" '
        f'font-size="13">\n<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def write(folder: Path, machine: dict[str, str], verdicts: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    caption = "; ".join(f"{name} {value}" for name, value in machine.items())
    report = {"machine": machine, "figures": [*map(asdict, FIGURES)], "verdicts": verdicts}
    (folder / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    rows = [f"| {x.title} | {x.name} | {x.median:.5g} {x.unit} | {x.least:.5g}-{x.most:.5g} |" for x in FIGURES]
    lines = [caption, "", "| Measure | Of | Median | Range |", "|---|---|---|---|", *rows, ""]
    (folder / "results.md").write_text("\n".join([*lines, *(f"- {verdict}" for verdict in verdicts), ""]))
    (folder / "chart.svg").write_text(chart(FIGURES, caption))
