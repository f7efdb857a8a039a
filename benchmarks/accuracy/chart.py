"""A bar chart of the share of replies that give the right calls, in the style of the chart of cost."""

from benchmarks.peers.chart import COLOURS, GREY, document, text

LEFT, RIGHT, TOP = 190, 770, 92
BAR, GAP = 12, 12
LEGEND_STEP = 150
FILLS = {
    "guardmw": f'fill="{COLOURS["guardmw"]}"',
    "with REPAIR=on": f'fill="{COLOURS["guardmw"]}" fill-opacity=".45"',
    "vLLM": f'fill="{COLOURS["vLLM"]}"',
    "SGLang": f'fill="{COLOURS["SGLang"]}"',
}
GROUP = len(FILLS) * BAR + GAP


def _bar(x, y, width, project):
    return f'<rect x="{x}" y="{y}" width="{width}" height="{BAR - 2}" {FILLS[project]}/>'


def _legend():
    for place, project in enumerate(FILLS):
        x = LEFT + place * LEGEND_STEP
        yield _bar(x, 63, 18, project)
        yield text(x + 24, 72, project)


def _group(top, title, shares):
    yield text(LEFT - 10, top + 2 * BAR + 4, title, 'text-anchor="end"')
    for place, project in enumerate(FILLS):
        share, y = shares[project], top + place * BAR
        width = round(share * (RIGHT - LEFT))
        yield _bar(LEFT, y, max(width, 2), project)
        label = f"{share:.1%}" if share else "no parser reads this form"
        yield text(LEFT + width + 7, y + 9, label, 'font-size="11"')


def render(title, subtitle, groups):
    """`groups` gives each project's share, by the group's title."""
    bottom = TOP + len(groups) * GROUP - GAP
    elements = [*_legend(), f'<path d="M{LEFT} {TOP - 4}V{bottom + 2}" stroke="{GREY}" opacity=".5"/>']
    for place, (name, shares) in enumerate(groups.items()):
        elements += _group(TOP + place * GROUP, name, shares)
    return document(title, subtitle, bottom + GAP, elements)
