"""Guard another server from outside, as a reverse proxy.

Settings come from GUARDMW_* variables, and from the file that GUARDMW_CONFIG names.
SIGHUP reads the files again.
"""

import argparse
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from guardmw.cli import env_file
from guardmw.settings import values

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--upstream",
        type=upstream_url,
        metavar="URL",
        help="the server to guard, such as http://127.0.0.1:8000; each request's path is appended to it "
        "(default: GUARDMW_UPSTREAM)",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument(
        "--port", default=8400, type=port, help="the port to listen on (default: %(default)s)"
    )
    parser.add_argument(
        "--workers", default=1, type=count, metavar="N", help="processes (default: %(default)s)"
    )
    parser.add_argument(
        "--drain-timeout",
        type=_drain_timeout,
        metavar="TIME",
        help="after SIGTERM, end the streams that are still open after this long, such as 25s (default: off)",
    )


def run(args: argparse.Namespace) -> int:
    # Until there is a handler, SIGHUP would kill the process. So it is kept waiting, also in new workers.
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from guardmw.sidecar.app import SidecarSources
    from guardmw.sidecar.logs import log_as_json
    from guardmw.sidecar.server import serve

    log_as_json()
    environment = partial(env_file.environment_with, args.env_file, args.real_environment)
    sources = SidecarSources.read(environment, args.upstream)
    return serve(sources, args.host, args.port, args.workers, args.drain_timeout)


def _option(read: Callable[[str], T]) -> Callable[[str], T]:
    def read_option(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read_option


upstream_url = _option(values.upstream)
_drain_timeout = _option(lambda text: 0.0 if text.strip() in ("0", "0s") else values.duration(text))


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)
