"""Show every setting, and where its value comes from.

It fails as a server would if a value is bad or the tokenizer does not load.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from guardmw.cli.terminal import tolerant_stdout
from guardmw.settings import NAMES, SettingsError, Sources, spell, variable
from guardmw.settings.file import heading
from guardmw.settings.profiles import Profile, Profiles
from guardmw.settings.values import without_secrets
from guardmw.violations import printable


@dataclass
class Row:
    """A setting's value, and where it came from."""

    value: str
    source: str  # default, config, environment, file or profile
    file: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="show what a request for this model gets")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    sources = Sources.read(os.environ)
    profiles = Profiles.load(sources, {})
    if profiles.default.settings.metrics and not find_spec("prometheus_client"):
        raise SettingsError(f"{variable('metrics')} needs the metrics extra: pip install 'guardmw[metrics]'")
    profile = profiles.default if args.model is None else profiles.for_model(args.model)
    if args.model is not None and profiles.by_model and profile is profiles.default:
        note = f"No profile matches {args.model}. A glob must match the whole name."
        print(printable(note), file=sys.stderr)
    rows = dict(describe(profile, sources, args.from_env_file))
    with tolerant_stdout():
        if args.json:
            print(json.dumps({name: vars(row) for name, row in rows.items()}, indent=2))
        else:
            show(rows)
    return 0


def describe(profile: Profile, sources: Sources, env_files: Mapping[str, Path]) -> Iterator[tuple[str, Row]]:
    files = {key.upper(): str(path) for key, path in env_files.items()}
    for name in NAMES:
        key, value = variable(name), without_secrets(spell(name, getattr(profile.settings, name)))
        if name in sources.file.models.get(profile.name, ()):
            yield key, Row(value, "profile", f"{sources.path} {heading(profile.name)}")
        elif name in sources.variables:
            yield key, Row(value, "file", files[key]) if key in files else Row(value, "environment")
        elif name in sources.file.top:
            yield key, Row(value, "config", sources.path)
        else:
            yield key, Row(value, "default")


def show(rows: Mapping[str, Row]) -> None:
    """Plain columns that never wrap, so that a value can be copied and a line can be found with grep."""
    lines = [("SETTING", "VALUE", "FROM")]
    lines += [(name, printable(row.value), printable(row.file or row.source)) for name, row in rows.items()]
    name_width = max(len(name) for name, _, _ in lines)
    value_width = max(len(value) for _, value, _ in lines if len(value) <= 40)
    for name, value, source in lines:
        print(f"{name:{name_width}}  {value:{value_width}}  {source}")
