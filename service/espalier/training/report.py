"""An evaluation for people: tables for the terminal, and one HTML page that needs no other file."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from espalier.arrays import Ints
from espalier.training.metrics import CUTOFFS

Figures = Mapping[str, Any]  # From `evaluate`, and whether the model is a `copy`.

TESTED = {  # By split.
    "last": "each user's last event",
    "time": "the newest tenth of all events",
    "basket": "each user's last order",
}
_TABLES = {"seen_filtered": "Seen items filtered", "seen_kept": "Seen items not filtered"}
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 420, 240, 56, 400, 16, 196
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #dde3df }
tr > :first-child { text-align: left }
figure { display: inline-block; margin: 0 1em 1em 0; width: 420px; max-width: 100% }
figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: #55605a }
svg line { stroke: #dde3df }
svg polyline { fill: none; stroke: #26734d; stroke-width: 2 }
svg circle { fill: #26734d }
.warning { background: #fff3d6; padding: .5em 1em }
"""


def summary(result: Figures) -> list[str]:
    tested = TESTED[result["split"]] + (f", of type {result['goal']}" if result["goal"] else "")
    lines = [
        f"Tested on {tested}: {result['events']:,} events of {result['users']:,} users, "
        f"ranking {result['items']:,} {'cold ' if result['cold'] else ''}items.",
        f"{result['repeats']:.1%} of them repeat an item, and {result['certified']:.1%} of answers were "
        "certified. Margins are 95% intervals.",
    ]
    if result["copy"]:
        lines.append("The figures are those of a copy of the model, trained without these events.")
    if half := result.get("half"):
        lines.append(
            f"Against full precision, {half['same_items']:.2%} of top-10 items are the same, "
            f"and {half['same_order']:.2%} of pages have the same order."
        )
    return lines


def tables(result: Figures) -> Iterator[list[list[str]]]:
    """Each table as rows of text, of which the first is its heading. The leading table comes first."""
    for key, title in sorted(_TABLES.items(), key=lambda table: table[0] != result["leading"]):
        columns = result[key]
        rows = [[title, *(name.replace("_", "-") for name in columns)]]
        for name in (f"{metric}@{k}" for metric in ("recall", "ndcg") for k in CUTOFFS):
            cells = ((each[name], each["intervals"][name][1] - each[name]) for each in columns.values())
            rows.append([name, *(f"{mean:.4f} ±{margin:.4f}" for mean, margin in cells)])
        yield [*rows, ["coverage@10", *(f"{each['coverage@10']:.1%}" for each in columns.values())]]


def page(title: str, result: Figures, curve: Sequence[Mapping[str, float]], sids: Ints) -> str:
    """`result` must have `beams`. `sids` are those of the placed items."""
    parts = [f"<h1>{escape(title)}</h1>"]
    parts += [f'<p class="warning">Warning: {escape(warning)}.</p>' for warning in result["warnings"]]
    parts += [
        f"<p>{escape(' '.join(summary(result)))}</p>",
        "<h2>Quality</h2>",
        "<br>".join(map(_table, tables(result))),
    ]
    if curve:
        parts.append("<h2>Learning</h2>")
        titles = {
            "loss": "Training loss",
            "recall@10": "Validation Recall@10",
            "ndcg@10": "Validation NDCG@10",
        }
        parts += [_chart(text, curve, "epoch", name) for name, text in titles.items() if name in curve[0]]
    parts += [
        "<h2>Beam width</h2>",
        f"<p>One plain pass, with {_TABLES[result['leading']].lower()}, on a sample of the test.</p>",
        _chart("Recall@10", result["beams"], "beam", "recall@10"),
        _chart("Share of answers certified", result["beams"], "beam", "certified"),
        "<h2>Code use</h2><p>The perplexity is the number of codes that, used evenly, would say as much.</p>",
        _table(_code_use(sids)),
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>{escape(title)}</title>"
    return "\n".join(
        ['<!doctype html><html lang="en">', head, f"<style>{_STYLE}</style>", *parts, "</html>\n"]
    )


def _code_use(sids: Ints) -> list[list[str]]:
    rows = [["Level", "Codes in use", "Perplexity", "Prefixes", "Most items under a prefix"]]
    prefixes = np.zeros(len(sids), np.int64)
    for level, codes in enumerate(sids.T, 1):
        _, prefixes, sizes = np.unique(prefixes << 32 | codes + 1, return_inverse=True, return_counts=True)
        uses = np.unique(codes[codes >= 0], return_counts=True)[1]
        perplexity = np.exp(-(uses / uses.sum() * np.log(uses / uses.sum())).sum())
        rows.append(
            [f"{value:,.0f}" for value in (level, len(uses), perplexity, len(sizes), sizes.max(initial=0))]
        )
    return rows


def _table(rows: list[list[str]]) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line("th", rows[0]) + "".join(line("td", row) for row in rows[1:]) + "</table>"


def _chart(title: str, points: Sequence[Mapping[str, float]], across: str, up: str) -> str:
    """A line through evenly spaced points."""
    values = [point[up] for point in points]
    low, high = (min(values), max(values)) if max(values) > min(values) else (0, values[0] or 1)
    xs, ys = np.linspace(_LEFT, _RIGHT, len(points)), np.interp(values, [low, high], [_BOTTOM, _TOP])
    shapes = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>'
        f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{value:.3g}</text>'
        for y, value in zip(np.linspace(_BOTTOM, _TOP, 4), np.linspace(low, high, 4), strict=True)
    ]
    shapes.append(
        '<polyline points="' + " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True)) + '"/>'
    )
    for at, (x, y, point) in enumerate(zip(xs, ys, points, strict=True)):
        shapes.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3"><title>{point[up]:.4f}</title></circle>')
        if at % (1 + len(points) // 12) == 0:
            shapes.append(
                f'<text x="{x:.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{point[across]:g}</text>'
            )
    shapes.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{across}</text>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{svg}</figure>"
