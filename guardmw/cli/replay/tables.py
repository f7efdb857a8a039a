"""Results for people. Whatever came from a file goes through `plain`, and is never read as markup."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from guardmw.cli.replay.result import LIMITS, NO_ENDING, Nearness, Result, Tripped
from guardmw.cli.terminal import counted, new_console
from guardmw.core.actions import SentCall
from guardmw.violations import Reason, printable

_MAX_CALLS = 40
_PREVIEW = 160
_BAR = 10
_NEAR = 0.8
_FAR = 0.25  # a limit that is used less than this is left out
_STATES = "clean", "with findings", "tripped"
_UNREADABLE = "unreadable"
_ENDINGS = {"soft": "a soft ending", "error": "an error", "refusal": "an HTTP error"}


def show(results: Iterable[Result], in_brief: bool) -> None:
    console = new_console(widest=120)
    summary, ascii_only = Summary(), console.options.ascii_only
    for result in results:
        summary.add(result)
        if in_brief and not result.error:
            console.print(line(result), soft_wrap=True)
        elif not result.error:
            console.print(*sections(result, ascii_only), sep="\n")
    if summary.files.total() > summary.files[_UNREADABLE]:
        if in_brief:
            console.print("", *summary.sections(ascii_only), sep="\n")
        console.print("\nNot judged, as a file has no timing: first-token, idle, total and send timeouts.")


class Summary:
    """What several files have in common. It keeps none of their calls."""

    def __init__(self) -> None:
        self.files: Counter[str] = Counter()
        self._calls = 0
        self._findings: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._limits: dict[Reason, Nearness] = {}

    def add(self, result: Result) -> None:
        found = findings(result)
        self.files[_UNREADABLE if result.error else _STATES[bool(found) + result.status]] += 1
        self._calls += len(result.calls)
        for finding in found:
            self._findings[finding] += 1
            self._examples.setdefault(finding, result.file)
        for reason, near in result.limits.items():
            self._limits[reason] = max(self._limits.get(reason, near), near, key=_reach)

    def sections(self, ascii_only: bool) -> Iterator[RenderableType]:
        states = [f"{self.files[state]:,} {state}" for state in (*_STATES, _UNREADABLE) if self.files[state]]
        total = f"{counted(self.files.total(), 'file')}, {counted(self._calls, 'call')}"
        yield Text(f"{total}: {', '.join(states)}", "bold")
        if self._findings:
            made = table("Found", "Files", "First in", numbers=("Files",))
            for finding, count in self._findings.most_common():
                made.add_row(plain(finding), f"{count:,}", plain(self._examples[finding], most=1024))
            yield made
        yield from limits(self._limits, ascii_only)
        yield Text("Replay one file alone to see its calls and trips in full.")


def _reach(near: Nearness) -> tuple[float, float]:
    return near.seen / near.limit if near.limit else 0, near.seen


def findings(result: Result) -> list[str]:
    found = [trip.reason + ("" if trip.enforced else " (shadowed)") for trip in result.trips]
    found += [f"{repair.kind} repaired" for repair in result.repairs]
    found += ["malformed call"] if result.malformed else []
    found += [f"needs FORMAT={result.looks_like}"] if result.looks_like else []
    found += ["no ending"] if NO_ENDING in result.notes else []
    return list(dict.fromkeys(found))


def line(result: Result) -> Text:
    names = ", ".join(dict.fromkeys(call.name for call in result.calls))
    calls = plain(counted(len(result.calls), "call") + (f" ({names})" if names else ""), most=64)
    found = Text(
        "".join(f", {finding}" for finding in findings(result)), "red" if result.status else "yellow"
    )
    kind = Text(" in raw text" if result.kind == "raw" else "", "dim")  # as any unknown file is read
    return Text.assemble(plain(result.file, "bold", most=1024), ": ", calls, kind, found)


def plain(text: str | None, style: str = "", most: int = _PREVIEW) -> Text:
    text = text or ""
    return Text(printable(text if len(text) <= most else text[:most] + "..."), style)


def table(*headings: str, numbers: tuple[str, ...] = ()) -> Table:
    made = Table(box=box.ROUNDED, border_style="dim")
    for heading in headings:
        made.add_column(heading, justify="right" if heading in numbers else "left", overflow="fold")
    return made


def sections(result: Result, ascii_only: bool) -> Iterator[RenderableType]:
    yield Text.assemble(plain(result.file, "bold", most=1024), ": ", verdict(result))
    yield plain(description(result), "dim", most=1024)
    if result.request:
        yield plain(f"{counted(len(result.tools), 'tool')} in {result.request}", "dim", most=1024)
    if result.calls:
        yield calls(result.calls, "Call", "green")
    if result.stand_ins:
        yield calls(result.stand_ins, "Stand-in", "yellow")
    if result.repairs:
        yield repairs(result)
    if result.trips:
        yield trips(result)
    if result.malformed:
        yield malformed(result)
    yield from limits(result.limits, ascii_only)
    for note in result.notes:
        yield plain(note, most=1024)


def verdict(result: Result) -> Text:
    facts = [counted(len(result.calls), "call"), counted(len(result.trips), "trip")]
    if result.repairs:
        facts.append(counted(len(result.repairs), "repair"))
    if result.malformed:
        facts.append(counted(len(result.malformed), "malformed call"))
    outcomes = [counted(len(result.stand_ins), "stand-in")] if result.stand_ins else []
    outcomes += [_ENDINGS[result.ending]] if result.ending else []
    ending = f"; the client gets {' and '.join(outcomes)}" if outcomes else ""
    style = "red" if result.status else "yellow" if result.trips or result.malformed else "green"
    return Text(", ".join(facts) + ending, style)


def description(result: Result) -> str:
    kinds = {"raw": "raw model text", "stream": f"{result.dialect} stream"}
    facts = [kinds.get(result.kind, f"{result.dialect} reply"), f"format {result.format or 'none'}"]
    facts += [f"which matched {result.matched_format}"] if result.matched_format else []
    if result.model:
        facts.append(f"model {result.model[:_PREVIEW]}")
    return ", ".join(facts)


def calls(sent: list[SentCall], heading: str, style: str) -> Table:
    made = table(heading, "Arguments")
    for call in islice(sent, _MAX_CALLS):
        name = plain(call.name, style, most=64)
        if call.choice:
            name.append(f" (choice {call.choice})", "dim")
        made.add_row(name, plain(call.arguments))
    if len(sent) > _MAX_CALLS:
        made.add_row("", Text(f"and {len(sent) - _MAX_CALLS:,} more; --json has all", "dim"))
    return made


def repairs(result: Result) -> Table:
    made = table("Repaired call", "Kind", "Times", numbers=("Times",))
    counts = Counter((repair.tool, repair.kind) for repair in result.repairs)
    for (tool, kind), count in islice(counts.items(), _MAX_CALLS):
        made.add_row(plain(tool, "cyan", 64), kind, f"{count:,}")
    return made


def trips(result: Result) -> Table:
    made = table("Trip", "Action", "What happened")
    made.columns[0].no_wrap = made.columns[1].no_wrap = True
    for trip in result.trips:
        action, style = ("enforced", "red") if trip.enforced else ("shadowed", "yellow")
        made.add_row(Text(trip.reason, style), action, Text("\n").join(map(plain, story(trip))))
    return made


def story(trip: Tripped) -> Iterator[str]:
    facts = [] if trip.seen is None or trip.limit is None else [f"{trip.seen:,} is over {trip.limit:,}"]
    facts += [f"in {trip.tool}"] if trip.tool else []
    facts += [f"at event {trip.event:,}"] if trip.event else []
    if facts:
        yield ", ".join(facts)
    if trip.traceback:
        *_, error = trip.traceback.splitlines()
        yield f"{error}: {trip.detail}"
    elif trip.detail:
        yield trip.detail
    if trip.withheld:
        yield f"withheld: {', '.join(trip.withheld)}"
    if trip.arguments:
        yield f"arguments: {trip.arguments}"


def malformed(result: Result) -> Table:
    made = table("Malformed call", "Bytes", "Why it stays text", numbers=("Bytes",))
    for call in result.malformed:
        made.add_row(plain(call.tool or "(no name)", "yellow", 64), f"{call.size or 0:,}", plain(call.detail))
    return made


def limits(nearest: dict[Reason, Nearness], ascii_only: bool) -> Iterator[Table]:
    """A limit that is off is listed, since that is how to learn how far a reply goes."""
    made = table("Limit", "Seen", "Allowed", "Used", numbers=("Seen", "Allowed"))
    for reason, near in nearest.items():
        if not near.seen or near.seen < _FAR * (near.limit or 0):
            continue
        allowed = "off" if near.limit is None else amount(reason, near.limit)
        used = bar(near.seen / near.limit, ascii_only) if near.limit else Text()
        made.add_row(LIMITS[reason].upper(), amount(reason, near.seen), allowed, used)
    if made.rows:
        yield made


def amount(reason: Reason, value: float) -> str:
    if not LIMITS[reason].endswith("_bytes"):
        return f"{value:,}"
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if value >= size:
            return f"{round(value / size, 1):g} {unit}"
    return f"{value:,} B"


def bar(share: float, ascii_only: bool) -> Text:
    full, empty = ("#", ".") if ascii_only else ("█", "·")
    style = "red" if share > 1 else "yellow" if share >= _NEAR else "green"
    filled = round(min(share, 1) * _BAR)
    return Text.assemble((full * filled, style), (empty * (_BAR - filled), "dim"), f" {share:>4,.0%}")
