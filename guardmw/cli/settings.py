"""Show every setting, and where its value comes from.

It fails as a server would if a value is bad or the tokenizer does not load.
"""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from guardmw.cli.replay.terminal import printable, tolerant_stdout
from guardmw.settings import NAMES, Settings, SettingsError, find_variables, tokenizer_for, variable
from guardmw.settings.spelling import spell


@dataclass
class Row:
    """A setting's value, and where it came from."""

    value: str
    source: str  # default, environment or file
    file: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    variables = find_variables(os.environ)
    given: dict[str, Any] = {name: os.environ[key] for name, key in variables.items()}
    settings = Settings(**given)
    tokenizer_for(settings)
    if settings.metrics and not find_spec("prometheus_client"):
        raise SettingsError(f"{variable('metrics')} needs the metrics extra: pip install 'guardmw[metrics]'")
    rows = dict(describe(settings, variables, args.from_env_file))
    with tolerant_stdout():
        if args.json:
            print(json.dumps({name: vars(row) for name, row in rows.items()}, indent=2))
        else:
            show(rows)
    return 0


def describe(
    settings: Settings, variables: Mapping[str, str], files: Mapping[str, Path]
) -> Iterator[tuple[str, Row]]:
    for name in NAMES:
        value, key = spell(name, getattr(settings, name)), variables.get(name)
        if key and key in files:
            yield variable(name), Row(value, "file", str(files[key]))
        else:
            yield variable(name), Row(value, "environment" if key else "default")


def show(rows: Mapping[str, Row]) -> None:
    """Plain columns that never wrap, so that a value can be copied and a line can be found with grep."""
    lines = [("SETTING", "VALUE", "FROM")]
    lines += [(name, printable(row.value), printable(row.file or row.source)) for name, row in rows.items()]
    name_width = max(len(name) for name, _, _ in lines)
    value_width = max(len(value) for _, value, _ in lines if len(value) <= 40)
    for name, value, source in lines:
        print(f"{name:{name_width}}  {value:{value_width}}  {source}")
