"""The headers of formats that are runs of messages. The prompt may have written the start of the first."""

from guardmw.parsers.lookahead import SPACE, WORD, Lookahead, Steps, literally
from guardmw.parsers.rows import Header, MessageKind

THINKING, PROSE, CALLS = MessageKind

_BODY_BEGINS = "()"  # what follows is only looked at
_ANY_WORD = WORD.replace("{1,", "{0,")


def _header(kind: MessageKind, start: str, *steps: str) -> Header:
    return Header(Lookahead((*literally(start), *steps), steps), kind)


INKLING_START, INKLING_CALL = "<|message_model|>", "<|content_invoke_tool_json|>"
INKLING = (
    _header(THINKING, INKLING_START, _ANY_WORD, *literally("<|content_thinking|>")),
    _header(PROSE, INKLING_START, _ANY_WORD, *literally("<|content_text|>")),
    _header(CALLS, INKLING_START, _ANY_WORD, _BODY_BEGINS, *literally(INKLING_CALL)),
)

MUSE_START = "<|start|>assistant"
_TO, _MESSAGE = literally("to="), literally("<|message|>")


def _muse(unaddressed: MessageKind, **by_recipient: MessageKind) -> tuple[Header, ...]:
    recipients: list[tuple[MessageKind, Steps]] = [
        *((kind, (*_TO, *literally(name))) for name, kind in by_recipient.items()),
        (CALLS, (*_TO, WORD)),
        (unaddressed, ()),
    ]
    return tuple(_header(kind, MUSE_START, SPACE, *steps, SPACE, *_MESSAGE) for kind, steps in recipients)


# What is for the developer is not for the user, and counts as thinking so that it is not lost.
MUSE = _muse(THINKING, self=THINKING, developer=THINKING, user=PROSE, commentary=PROSE)
MUSE_GLIMMER = _muse(PROSE, self=THINKING, user=PROSE)

FUNCTIONARY_START = ">>>"
FUNCTIONARY = (_header(CALLS, FUNCTIONARY_START, *literally("all\n")),)

# How `auto` tells these from the start of a reply.
OPENS_INKLING = Lookahead(literally(INKLING_START), literally("<|content_t"), literally(INKLING_CALL))
_SPACED_TO = (" ?+", *_TO)
OPENS_MUSE = Lookahead((*_SPACED_TO, WORD, *_MESSAGE), (*literally(MUSE_START), SPACE, *_TO, WORD, *_MESSAGE))
OPENS_HARMONY = Lookahead(
    *map(literally, ("<|start|>", "<|channel|>")),
    (*_SPACED_TO, *literally("functions.")),
    (*_SPACED_TO, WORD, *literally("<|channel|>")),
)
OPENS_SOLAR = Lookahead(*map(literally, ("<|think|>", "<|content|>", "<|begin|>assistant")))
