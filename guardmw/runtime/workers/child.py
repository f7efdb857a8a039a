"""The main loop of every child process: `python -P child.py SCRIPT`.

SCRIPT's `answerer()` gives the function that answers. Both questions and answers are pickled.
"""

import faulthandler
import importlib.util
import os
import pickle
import sys
from contextlib import suppress
from time import monotonic

_LONGEST_TIMEOUT = 86400  # the watchdog cannot wait for ever


def main() -> None:
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)  # so that a parser may print
    spec = importlib.util.spec_from_file_location("guardmw_child", sys.argv[1])
    assert spec and spec.loader
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    answer = script.answerer()
    reply = b"ready\n"
    with suppress(EOFError):  # the server has gone
        while True:
            answers.write(reply)
            answers.flush()
            question, timeout = pickle.load(questions)
            # This watchdog needs neither the GIL nor the server, which may itself have been killed.
            faulthandler.dump_traceback_later(
                min(max(timeout, 1e-6), _LONGEST_TIMEOUT), file=nowhere, exit=True
            )
            began = monotonic()
            reply = pickle.dumps((answer(*question), monotonic() - began))
            faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
