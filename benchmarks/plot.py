"""Draws requests per second as an SVG, with a panel of bars for each workload."""

from statistics import median

from benchmarks.servers import ENGINES
from benchmarks.tables import fastest_first, number

LABEL, BAR, FIGURE, ROW, TOP = 156, 120, 56, 22, 36
PANEL = LABEL + BAR + FIGURE
COLUMNS = 3
OURS, THEIRS = "#0969da", "#afb8c1"


def write(comparisons, path):
    # The panels with the most servers come first, so that those in a row are alike in height.
    ordered = sorted(comparisons, key=lambda each: -len(each.trials))
    width, height, panels = PANEL * min(len(ordered), COLUMNS), 0, []
    for first in range(0, len(ordered), COLUMNS):
        for at, comparison in enumerate(ordered[first : first + COLUMNS]):
            panels += _panel(comparison, at * PANEL, height)
        height += TOP + ROW * len(ordered[first].trials) + 6
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12" fill="#1f2328">',
        "<title>Requests per second on one core, by workload and server</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    path.write_text("\n".join([*lines, *panels, "</svg>\n"]))


def _panel(comparison, left, top):
    title = f"{comparison.workload}: requests per second"
    place = f'x="{left + LABEL}" y="{top + 22}"'
    yield f'<text {place} text-anchor="middle" font-weight="bold">{title}</text>'
    rates = {name: median(comparison.figures(name, "rate")) for name in fastest_first(comparison)}
    for row, (name, rate) in enumerate(rates.items()):
        x, y, length = left + LABEL, top + TOP + row * ROW, BAR * rate / max(rates.values())
        colour = OURS if name in ENGINES else THEIRS
        yield f'<text x="{x - 6}" y="{y + 12}" text-anchor="end">{comparison.title(name)}</text>'
        yield f'<rect x="{x}" y="{y}" width="{length:.1f}" height="16" fill="{colour}"/>'
        yield f'<text x="{x + length + 4:.1f}" y="{y + 12}">{number(rate)}</text>'
