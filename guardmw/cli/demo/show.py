"""The demo's scenes, and the table that compares their outcomes."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from guardmw import GuardMiddleware, Trip
from guardmw.cli.demo.naive import NaiveServer, near_miss
from guardmw.cli.demo.trial import Outcome, attempt
from guardmw.testing import ScriptedModel, Stall, Step

TOKEN_SIZE = 16
NOTICEABLE_FREEZE = 0.25


@dataclass
class Scene:
    """One script, to be played without and with the guard."""

    title: str
    description: str
    script: list[Step]
    settings: dict[str, Any] = field(default_factory=dict)
    patience: float = 30.0
    second_script: list[Step] | None = None  # for once the model has been told of its mistake

    def model(self) -> ScriptedModel:
        def choose(request: Mapping[str, Any]) -> list[Step]:
            was_told = len(request["messages"]) > 1
            return self.second_script if was_told and self.second_script else self.script

        return ScriptedModel(choose, token_size=TOKEN_SIZE)


def scenes() -> Iterator[Scene]:
    yield Scene("Healthy call", "The model asks for the weather.", ['[get_weather(city="Paris")]'])
    yield Scene(
        "Sloppy call",
        "It puts a prefix before the tool's name.",
        ['[functions.get_weather(city="Paris")]'],
    )
    yield Scene(
        "Broken call",
        "It leaves out the argument's name, until it is told.",
        ['[get_weather("Paris")]'],
        second_script=['[get_weather(city="Paris")]'],
    )
    numbers = " ".join(map(str, range(45_000)))
    yield Scene(
        "Oversized call",
        "One argument runs far past the cap of 8 KiB.",
        [f'[write_file(text="{numbers}")]'],
        {"max_tool_call_bytes": "8KiB"},
        second_script=['[write_file(text="0 to 44999")]'],
    )
    yield Scene(
        "Stall",
        "It falls silent in a call. The idle limit is 0.25 s.",
        ['[write_file(text="Dear', Stall()],
        {"idle_timeout": "250ms"},
        patience=1.5,
    )
    yield Scene(
        "Backtracking",
        "Its text is almost a call, which sets a regex off.",
        [near_miss(seconds=1.1)],
        second_script=["[plot(y0=0)]"],
    )


def without_guard(scene: Scene) -> Text:
    model = scene.model()
    return describe(asyncio.run(attempt(NaiveServer(model), scene.patience)), model, [])


def with_guard(scene: Scene) -> Text:
    model = scene.model()
    trips: list[Trip] = []
    app = GuardMiddleware(model, format="pythonic", on_trip=trips.append, **scene.settings)
    return describe(asyncio.run(attempt(app, scene.patience)), model, trips)


def describe(outcome: Outcome, model: ScriptedModel, trips: list[Trip]) -> Text:
    events = sum(reply.pulled for reply in model.replies)
    lines = [Text.assemble((duration(outcome.seconds), "bold"), (f", {events:,} events", "dim"))]
    if outcome.ending is None:
        lines.append(Text("no ending: the agent gave up", "red"))
    elif outcome.ending == "error":
        lines.append(Text("the agent gets an error to retry"))
    elif len(outcome.arguments) > 1024:
        lines.append(Text(f"a call of {len(outcome.arguments) // 1024} KiB got through", "red"))
    elif outcome.tool:
        lines.append(Text(f"{outcome.tool} {outcome.arguments}", "green"))
    elif outcome.text:
        lines.append(Text(f"{len(outcome.text):,} characters of text: the agent stops"))
    else:
        lines.append(Text(f'no call, ends as "{outcome.ending}"'))
    if len(model.replies) > 1:
        lines.append(Text("handed back: the agent went on", "bold green"))
    lines += [Text(f"trip: {trip.reason}", "bold green") for trip in trips]
    if outcome.frozen > NOTICEABLE_FREEZE:
        lines.append(Text(f"all streams froze {duration(outcome.frozen)}", "red"))
    return Text("\n").join(lines)


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def show() -> None:
    logging.getLogger("guardmw").addHandler(logging.NullHandler())  # the table has the trips
    with_guard(Scene("", "", ["Hello"]))  # pays for first imports, and raises if a setting is bad
    console = Console(highlight=False)
    table = Table(box=box.ROUNDED, show_lines=True, border_style="dim", width=min(console.width, 110))
    for heading, ratio in (("The model", 3), ("Without guardmw", 4), ("With guardmw", 4)):
        table.add_column(heading, ratio=ratio, overflow="fold")

    console.print("\nAn agent and a scripted model on loopback: a regex parser, and then the guard.\n")
    with Live(table, console=console, auto_refresh=False) as live:
        for scene in scenes():
            about = Text.assemble((scene.title, "bold"), "\n", (scene.description, "dim"))
            table.add_row(about, without_guard(scene), with_guard(scene))
            live.refresh()
    console.print("\nTo guard your app:    [bold]app.add_middleware(GuardMiddleware)")
    console.print("To guard any server:  [bold]guardmw serve --upstream http://127.0.0.1:8000\n")
