"""Other ways to tell a model of its fault. Each rewrites the messages of an attempt after the first."""

from guardmw.core.retry.notes import OPENING


def _split(messages):
    """The messages as the client sent them, and the guard's words about the fault."""
    *earlier, last = messages
    question, _, fault = last["content"].rpartition(OPENING)
    return [*earlier, last | {"content": question.removesuffix("\n\n")}], fault.strip()


def as_the_guard_does(messages):
    return messages


def in_a_new_turn(messages):
    asked, fault = _split(messages)
    return [*asked, {"role": "user", "content": f"{OPENING} {fault}"}]


def with_no_note(messages):
    return _split(messages)[0]
