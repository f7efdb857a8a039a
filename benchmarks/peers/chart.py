"""A log-log chart of CPU time against size, as a small SVG.

It has no background, and its colours are mid-tones that read on both white and near-black.
"""

import math
from dataclasses import dataclass
from xml.sax.saxutils import escape

WIDTH, HEIGHT = 800, 430
LEFT, RIGHT, TOP, BOTTOM = 64, 540, 64, 380
LABEL_HEIGHT = 17
GREY = "#747c87"
COLOURS = {"guardmw": "#1a9150", "vLLM": "#2f7de1", "SGLang": "#cf5f16"}


@dataclass(frozen=True)
class Line:
    project: str
    format: str
    dashed: bool
    seconds: dict[int, float]  # by size in KiB, ascending


def duration(seconds):
    value, unit = (seconds, "s") if seconds >= 1 else (seconds * 1000, "ms")
    return f"{value:.0f} {unit}" if value >= 10 else f"{value:.2g} {unit}"


def _scale(low, high, start, end):
    return lambda value: round(start + (end - start) * math.log(value / low) / math.log(high / low))


def text(x, y, words, attributes=""):
    return f'<text x="{x}" y="{y}"{attributes and " "}{attributes}>{escape(words)}</text>'


def _axes(sizes, decades, x, y):
    rules = "".join(f"M{LEFT} {y(decade)}H{RIGHT}" for decade in decades)
    yield f'<path d="{rules}" stroke="{GREY}" opacity=".25"/>'
    for decade in decades:
        yield text(LEFT - 10, y(decade) + 4, duration(decade), 'text-anchor="end"')
    for size in sizes:
        yield text(x(size), BOTTOM + 20, str(size), 'text-anchor="middle"')
    yield text((LEFT + RIGHT) // 2, BOTTOM + 41, "Size of the argument, KiB", 'text-anchor="middle"')


def _lines(lines, x, y):
    """Each is labelled at its end. Labels in the margin move down to clear one another."""
    free = 0
    for line in sorted(lines, key=lambda line: line.seconds[max(line.seconds)], reverse=True):
        size, seconds = max(line.seconds.items())
        label = f"{line.project} {line.format}, {duration(seconds)}"
        colour, is_ours = COLOURS[line.project], line.project == "guardmw"
        points = " ".join(f"{x(size)} {y(seconds)}" for size, seconds in line.seconds.items())
        stroke = f'stroke="{colour}" stroke-width="{3 if is_ours else 2}"'
        dashes = ' stroke-dasharray="6 4"' if line.dashed else ""
        yield f'<g fill="{colour}" font-weight="bold">' if is_ours else f'<g fill="{colour}">'
        yield f'<path d="M{points}" fill="none" {stroke}{dashes}/>'
        yield f'<circle cx="{x(size)}" cy="{y(seconds)}" r="3.5"/>'
        if x(size) == RIGHT:
            baseline = max(y(seconds) + 4, free)
            free = baseline + LABEL_HEIGHT
            yield text(RIGHT + 10, baseline, label)
        else:
            yield text(x(size) - 10, y(seconds) - 2, f"{label} at {size} KiB", 'text-anchor="end"')
        yield "</g>"


def render(title, subtitle, lines):
    sizes = sorted({size for line in lines for size in line.seconds})
    times = [seconds for line in lines for seconds in line.seconds.values()]
    low, high = min(times) / 1.5, max(times) * 1.3
    decades = [10**power for power in range(-6, 4) if low <= 10**power <= high]
    x, y = _scale(sizes[0], sizes[-1], LEFT, RIGHT), _scale(low, high, BOTTOM, TOP)
    return document(title, subtitle, HEIGHT, [*_axes(sizes, decades, x, y), *_lines(lines, x, y)])


def document(title, subtitle, height, elements):
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}" role="img"'
        f' font-family="Helvetica,Arial,sans-serif" font-size="13" fill="{GREY}">',
        f"<title>{escape(title)}</title>",
        text(8, 22, title, 'font-size="17" font-weight="bold"'),
        text(8, 43, subtitle),
        *elements,
        "</svg>\n",
    ]
    return "\n".join(parts)
