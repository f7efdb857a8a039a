"""The `guardmw` command.

A subcommand is a module in `COMMANDS`. Its docstring is its help, `add_arguments(parser)` declares its
options, and `run(args)` returns the exit status. It imports optional packages only inside `run`.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from guardmw import SettingsError
from guardmw.cli import demo, detect, env_file, replay, report, serve, settings
from guardmw.cli.terminal import CommandError
from guardmw.settings.values import without_secrets
from guardmw.violations import printable

COMMANDS = [demo, serve, detect, replay, report, settings]

SERVER_EXTRA = {"aiohttp", "dotenv", "multidict", "rich", "uvicorn", "yarl"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="guardmw",
        description="Repair, check and bound a language model's tool calls.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"guardmw {version('guardmw')}")
    subparsers = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in COMMANDS:
        subparser = subparsers.add_parser(
            command.__name__.rpartition(".")[2],
            help=(command.__doc__ or "").partition("\n")[0],
            description=command.__doc__,
            allow_abbrev=False,
        )
        command.add_arguments(subparser)
        env_file.add_argument(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    sys.path.append(os.getcwd())  # so that GUARDMW_FORMAT can name a parser that lies beside the user
    try:
        args.real_environment = dict(os.environ)
        args.from_env_file = env_file.load(args.env_file, os.environ)
        status: int = args.run(args)
        return status
    except (CommandError, SettingsError) as error:
        problem = str(error)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in SERVER_EXTRA:
            raise
        problem = (
            f"{package} is missing. Install guardmw with its `server` extra: "
            "in a checkout, pip install '.[server]'"
        )
    except KeyboardInterrupt:
        return 130
    print(f"guardmw {args.command}: {printable(without_secrets(problem))}", file=sys.stderr)
    return 2
