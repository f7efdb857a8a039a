"""Watch a scripted model misbehave, without the guard and with it.

It needs no key, model or network.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options of its own."""


def run(args: argparse.Namespace) -> int:
    from guardmw.cli.demo import show

    show.show()
    return 0
