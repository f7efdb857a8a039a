"""The report for people. A name goes into a `Text`, so it is never read as markup."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice

from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn
from rich.table import Table
from rich.text import Text

from guardmw.cli.report.totals import Shares, Totals, shares, worst_first
from guardmw.cli.terminal import counted, new_console
from guardmw.core.calls.tally import ASKED_AGAIN, HANDED_BACK, LOST, REPAIRED

_MAX_ROWS = 12
_MAX_NAME = 80
_HEADINGS = "Right", "Saved", "Lost"
_STYLES = "green", "yellow", "red"


@contextmanager
def progress(size: int | None) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that takes the bytes and the replies that have been read."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda position, replies: None
        return
    columns = "Reading", BarColumn(), TaskProgressColumn(), "{task.fields[replies]:,} replies"
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=size, replies=0)
        yield lambda position, replies: bar.update(task, completed=position, replies=replies)


def show(totals: Totals) -> None:
    console = new_console(widest=100)
    marks = "#+x" if console.options.ascii_only else "█▒░"
    draw = partial(bar, marks, max(4, console.width // 4 - 8))
    sections = [
        summary(totals, marks),
        settings(totals),
        rates("Calls by model", "Calls", totals.models.rows, draw),
        rates("Calls by tool", "Calls", totals.tools.rows, draw),
        rates("Replies by model", "Replies", totals.models.rows, draw, prefix="reply_"),
        faults(totals),
    ]
    for section in sections:
        if not isinstance(section, Table) or section.rows:
            console.print(section)
            console.print()


def summary(totals: Totals, marks: str) -> RenderableType:
    counts = totals.models.sum()
    right, saved, lost = parts = shares(counts)
    text = Text()
    text.append(f"{counted(sum(parts), 'call')} in {counted(totals.replies, 'reply', 'replies')}", "bold")
    ways = ", ".join(
        f"{counts[way]:,} {spell(way)}" for way in (REPAIRED, ASKED_AGAIN, HANDED_BACK) if counts[way]
    )
    meanings = "right at once", f"saved: {ways}" if saved else "saved", "lost"
    for part, mark, style, meaning in zip(parts, marks, _STYLES, meanings, strict=True) if any(parts) else ():
        text.append(f"\n  {mark} {percent(part, sum(parts)):>6}", style)
        text.append(f"  {part:>{len(f'{max(right, saved, lost):,}')},} {meaning}")
    if lost_replies := shares(counts, "reply_")[-1]:
        share = percent(lost_replies, totals.replies)
        text.append(f"\n{counted(lost_replies, 'reply', 'replies')} ({share}) failed or lost a call.", "red")
    if counts["from_text"]:
        text.append(f"\nThe guard read {counted(counts['from_text'], 'call')} from the model's text.")
    if totals.shadowed:
        replies = counted(totals.shadowed, "reply", "replies")
        text.append(
            f"\nIn {replies} under SHADOW=all, the guard only watched: it made no repair that it counts."
        )
    return text


def table(*headings: str) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, expand=True)
    made.border_style = "dim"
    made.add_column(headings[0], overflow="fold", ratio=1)
    for heading in headings[1:]:
        made.add_column(heading, justify="right", no_wrap=True)
    return made


def rates(
    title: str, unit: str, rows: dict[str, Counter[str]], draw: Callable[[Shares], Text], prefix: str = ""
) -> Table:
    made = table(title, f"{unit:>7}", "", *(f"{heading:>6}" for heading in _HEADINGS))
    parts = {name: shares(counts, prefix) for name, counts in rows.items() if any(shares(counts, prefix))}
    # Chosen by number and ordered by rate, or names that failed once in one call would fill the table.
    chosen = sorted(parts, key=lambda name: (-sum(parts[name][1:]), -parts[name][0]))[:_MAX_ROWS]
    for name in worst_first({name: rows[name] for name in chosen}, prefix):
        total = sum(parts[name])
        figures = (
            Text(percent(part, total), style if part else "dim")
            for part, style in zip(parts[name], _STYLES, strict=True)
        )
        made.add_row(Text(name[:_MAX_NAME]), f"{total:,}", draw(parts[name]), *figures)
    if len(parts) > _MAX_ROWS:
        made.add_row(Text(f"and {len(parts) - _MAX_ROWS:,} more in --json", "dim"))
    return made


def bar(marks: str, width: int, parts: Shares) -> Text:
    """Any share above zero shows."""
    widths = [max(1, round(width * part / sum(parts))) if part else 0 for part in parts]
    widths[widths.index(max(widths))] += width - sum(widths)
    return Text.assemble(*zip(map(str.__mul__, marks, widths), _STYLES, strict=True))


def percent(part: int, total: int) -> str:
    if part in (0, total):
        return "100%" if part else "-"
    return "<0.1%" if part < total / 1000 else f"{min(part / total, 0.999):.1%}"


def faults(totals: Totals) -> Table:
    made = table("What went wrong", "Times")
    made.add_column("For example, request", overflow="fold", max_width=40)
    for outcome, group in groupby(totals.faults(), key=lambda fault: fault["outcome"]):
        made.add_row(Text(spell(outcome).capitalize(), "red" if outcome is LOST else "yellow"))
        for fault in islice(group, 4 * _MAX_ROWS):
            made.add_row(Text(f"  {fault['cause']}"), f"{fault['count']:,}", Text(fault["request_id"], "dim"))
    return made


def settings(totals: Totals) -> Table:
    made = table("Setting that could help", "Lost", "Handed back")
    for fix, counts in islice(totals.settings().items(), _MAX_ROWS):
        made.add_row(Text(fix, "cyan"), *(f"{count:,}" if count else "-" for count in counts.values()))
    return made


def spell(outcome: str) -> str:
    return outcome.replace("_", " ")
