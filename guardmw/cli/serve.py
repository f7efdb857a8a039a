"""Guard another server from outside, as a reverse proxy.

Settings come from GUARDMW_* variables.
"""

import argparse
from urllib.parse import urlsplit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--upstream",
        required=True,
        type=upstream_url,
        metavar="URL",
        help="the server to guard, such as http://127.0.0.1:8000; each request's path is appended to it",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", default=8400, type=port, help="the port to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--workers", default=1, type=count, metavar="N", help="processes (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    from guardmw.cli import sidecar

    return sidecar.serve(args.upstream, args.host, args.port, args.workers)


def upstream_url(text: str) -> str:
    try:
        url = urlsplit(text.strip())
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise argparse.ArgumentTypeError("expected an http or https URL, such as http://127.0.0.1:8000")
    if "@" in url.netloc or url.query or url.fragment:
        raise argparse.ArgumentTypeError("leave out credentials and the query: each client sends its own")
    return url.geturl()


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)
