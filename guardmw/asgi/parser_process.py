"""What runs in a parser's process: pickled questions on stdin, and their answers on stdout."""

import math
import os
import pickle
import signal
import sys
from time import monotonic

from guardmw.guard.jobs import CustomParsers
from guardmw.trips import Reason, breach_from

_ORPHAN_SECONDS = 30


def _arm(seconds: float) -> None:
    """Have the system end this process, should it get stuck after the server has died."""
    if hasattr(signal, "alarm"):
        signal.alarm(0 if seconds == math.inf else math.ceil(seconds) + _ORPHAN_SECONDS)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which may still be draining
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # so that a parser may print
    parsers: CustomParsers
    while True:
        try:
            verb, *arguments = pickle.load(questions)
        except EOFError:
            sys.exit()
        answer: object = None
        try:
            if verb == "begin":
                parsers = pickle.loads(arguments[0])
            else:
                choice, text, timeout = arguments
                _arm(timeout)
                began = monotonic()
                answer = parsers.run(choice, text), monotonic() - began
        except Exception as error:
            answer = breach_from(Reason.PARSER_ERROR, error)
        _arm(math.inf)
        answers.write(pickle.dumps(answer))
        answers.flush()
