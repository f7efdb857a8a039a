"""A bar chart of the tasks that each agent finishes, in the style of the chart of accuracy."""

from benchmarks.peers.chart import COLOURS, GREY, document, text
from tests.agents.modes import DIRECT, MODES

LEFT, RIGHT, TOP = 110, 720, 92
BAR, GAP = 14, 14
LETTER = 7  # roughly, in the legend


def _fills(modes):
    """Grey without the guard, and then ever deeper greens."""
    guarded = [mode for mode in modes if mode != DIRECT]
    greens = {
        mode: f'fill="{COLOURS["guardmw"]}" fill-opacity="{place / len(guarded):.2f}"'
        for place, mode in enumerate(guarded, 1)
    }
    return greens | {DIRECT: f'fill="{GREY}"'}


def _bar(x, y, width, fill):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{BAR - 2}" {fill}/>'


def _legend(modes, fills):
    x = LEFT
    for mode in modes:
        yield _bar(x, 62, 18, fills[mode])
        yield text(x + 24, 72, MODES[mode].title)
        x += 60 + LETTER * len(MODES[mode].title)


def _group(top, title, counts, tasks, fills):
    yield text(LEFT - 10, top + len(counts) * BAR // 2 + 4, title, 'text-anchor="end"')
    for place, (mode, count) in enumerate(counts.items()):
        y, width = top + place * BAR, round(count / tasks * (RIGHT - LEFT))
        yield _bar(LEFT, y, max(width, 2), fills[mode])
        yield text(LEFT + width + 7, y + 10, f"{count} of {tasks}", 'font-size="11"')


def render(finished, tasks):
    """`finished` has a count for each mode, by the agent's title. Every count is out of `tasks`."""
    modes = list(next(iter(finished.values())))
    fills, step = _fills(modes), len(modes) * BAR + GAP
    bottom = TOP + len(finished) * step - GAP
    elements = [
        *_legend(modes, fills),
        f'<path d="M{LEFT} {TOP - 4}V{bottom + 2}" stroke="{GREY}" opacity=".5"/>',
    ]
    for place, (title, counts) in enumerate(finished.items()):
        elements += _group(TOP + place * step, title, counts, tasks, fills)
    subtitle = "Real agents, and a scripted model with at most one fault in each task. Longer is better."
    return document("Tasks that coding agents finish", subtitle, bottom + GAP, elements)
