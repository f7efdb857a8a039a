"""The `--env-file` option, which every command takes."""

import argparse
import io
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path

from guardmw.checkpoints import read_text
from guardmw.cli.terminal import CommandError
from guardmw.settings import values, variable

_DENY_TOOLS = variable("deny_tools")


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-file",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="read variables from FILE; a later file wins, then the real environment; denials add up",
    )


def environment_with(paths: Sequence[Path], real: Mapping[str, str]) -> dict[str, str]:
    """A copy of the `real` environment, filled from the files as they are now."""
    load(paths, environment := dict(real))
    return environment


def load(paths: Sequence[Path], environment: MutableMapping[str, str]) -> dict[str, Path]:
    """Set the variables that the environment leaves unset or empty, and return the file of each."""
    origins: dict[str, Path] = {}
    denials = [value for name, value in environment.items() if name.upper() == _DENY_TOOLS]
    for path in paths:
        for name, value in read(path).items():
            if name.upper() == _DENY_TOOLS:
                name = _DENY_TOOLS
                denials.append(value)
            if name in origins or not environment.get(name, "").strip():
                environment[name] = value
                origins[name] = path
    if len(denials) > 1:
        lists = [text for text in map(values.clean, denials) if text.lower() not in ("", "off")]
        environment[_DENY_TOOLS] = ",".join(lists)
    return origins


def read(path: Path) -> dict[str, str]:
    import dotenv.parser

    try:
        text = read_text(path)
    except ValueError as error:
        raise CommandError(str(error)) from None

    # dotenv skips a line that it cannot parse, and the limit on that line would silently not apply.
    for binding in dotenv.parser.parse_stream(io.StringIO(text)):
        source = binding.original.string
        if binding.error or "\0" in source or (binding.key and (binding.value is None or "=" in binding.key)):
            line = binding.original.line + source.count("\n", 0, len(source) - len(source.lstrip()))
            raise CommandError(f"{path}, line {line}: expected NAME=value")
    return {name: value or "" for name, value in dotenv.dotenv_values(stream=io.StringIO(text)).items()}
