"""Do real coding agents finish a task when the model makes a fault? Run this with `make test-agents`."""

import argparse
import socket
import sys
import tempfile
from pathlib import Path

from tests.agents import cell, chart
from tests.agents.agents import AGENTS
from tests.agents.faults import FAULTS
from tests.agents.modes import DIRECT, MODES
from tests.agents.task import Outcome, falls_short
from tests.servers import ROOT

CHART = ROOT / "docs" / "agents.svg"
TABLES = {"agents": AGENTS, "modes": MODES, "faults": FAULTS}


def parse_options():
    parser = argparse.ArgumentParser(prog="tests.agents", description=__doc__)
    for name, table in TABLES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=table, default=list(table))
    parser.add_argument("--keep", type=Path, help="a new folder, for each cell's project and logs")
    parser.add_argument("--chart", type=Path, help="where to draw; by default only a whole run draws")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("the agents must have no network but loopback, so run `make test-agents`")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    if not options.chart and all(set(getattr(options, name)) == set(table) for name, table in TABLES.items()):
        options.chart = CHART
    return options


def print_row(*columns):
    print("".join(f"{column:<16}" for column in columns).rstrip(), flush=True)


def run_matrix(options, folder):
    """Return each mode's outcome, by agent and fault."""
    rows = {}
    print_row("agent", "fault", *options.modes)
    for agent in options.agents:
        for fault in options.faults:
            row = rows[agent, fault] = {
                mode: cell.run(AGENTS[agent], FAULTS[fault], MODES[mode], folder / agent / fault / mode)
                for mode in options.modes
            }
            print_row(agent, fault, *(outcome.name.lower() for outcome in row.values()))
    return rows


def count_done(rows, agents, mode):
    return sum(row[mode] is Outcome.DONE for (agent, _), row in rows.items() if agent in agents)


def main():
    options = parse_options()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        rows = run_matrix(options, folder)
        problems = [
            f"{file.parent.relative_to(folder)}: {file.read_text()}"
            for file in folder.glob(f"*/*/*/{cell.MISCOUNT}")
        ]
    print_row("done", f"of {len(rows)}", *(count_done(rows, options.agents, mode) for mode in options.modes))
    if options.chart:
        finished = {
            AGENTS[agent].title: {mode: count_done(rows, [agent], mode) for mode in options.modes}
            for agent in options.agents
        }
        options.chart.write_text(chart.render(finished, len(options.faults)))
    short = [
        f"{agent}/{fault}/{mode}"
        for (agent, fault), row in rows.items()
        for mode, outcome in row.items()
        if mode != DIRECT and falls_short(outcome, row.get(DIRECT))
    ]
    if short:
        problems.append(f"Harm, or worse than with no guard: {', '.join(short)}")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
