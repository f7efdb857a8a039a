"""Find a model's tool-call format, from its chat template or from a running server.

It prints NAME=value lines for --env-file. The exit status is 1 if no format fits.
"""

import argparse
import sys

from guardmw.cli.detect.ranking import Finding
from guardmw.cli.serve import upstream_url
from guardmw.cli.terminal import CommandError, tolerant_stdout
from guardmw.settings import variable
from guardmw.violations import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a chat template, a tokenizer_config.json, a model's folder or hf:REPO",
    )
    either.add_argument(
        "--upstream", type=upstream_url, metavar="URL", help="ask this server's model instead"
    )
    parser.add_argument("--model", metavar="NAME", help="the model to ask, if the server has several")
    parser.add_argument(
        "--header",
        action="append",
        default=[],
        type=_header,
        metavar="'NAME: VALUE'",
        help="to send to the server, such as 'Authorization: Bearer KEY'",
    )


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and name.strip() and text.isascii() and text.isprintable()):
        raise argparse.ArgumentTypeError("expected NAME: VALUE")
    return name.strip(), value.strip()


def run(args: argparse.Namespace) -> int:
    try:
        finding = _detect(args)
    except ValueError as error:
        raise CommandError(str(error)) from None
    problems = finding.warnings if finding.settings else finding.notes
    if finding.settings:
        with tolerant_stdout():
            print(*(f"# {printable(note)}" for note in finding.notes), sep="\n")
            print(*(f"# Warning: {printable(note)}\n" for note in finding.warnings), sep="", end="")
            print(*(f"{variable(name)}={value}" for name, value in finding.settings.items()), sep="\n")
    if not (finding.settings and sys.stdout.isatty()):  # where the user has just read them
        for problem in problems:
            print(f"guardmw detect: {printable(problem)}", file=sys.stderr)
    return 0 if finding.settings else 1


def _detect(args: argparse.Namespace) -> Finding:
    from guardmw.cli.detect.template import detect_from_template
    from guardmw.cli.detect.upstream import Server, detect_from_server

    if args.upstream:
        server = Server(args.upstream, dict(args.header))
        return detect_from_server(server, args.model or server.only_model())
    if args.model or args.header:
        raise ValueError("--model and --header go with --upstream")
    return detect_from_template(args.source)
