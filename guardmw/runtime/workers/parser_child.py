"""What a child process does to run a custom parser."""

import pickle
from collections.abc import Callable
from typing import Any

from guardmw.violations import Reason, violation_from


def answerer() -> Callable[..., object]:
    parsers: Any = None

    def answer(choice: int | None, text: Any) -> object:
        """With no `choice`, `text` is the pickled parsers of the next attempt."""
        nonlocal parsers
        try:
            if choice is not None:
                return parsers.run(choice, text)
            parsers = pickle.loads(text)
        except Exception as error:
            return violation_from(Reason.PARSER_ERROR, error)
        return None

    return answer
