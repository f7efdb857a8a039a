"""The headers of formats that are runs of messages. The prompt may have written the start of the first."""

from guardmw.parsers.lookahead import SPACE, WORD, Atoms, Lookahead, literally
from guardmw.parsers.rows import Header, MessageKind

THINKING, PROSE, PROSE_AND_CALLS, CALLS = MessageKind

_ANY_WORD = WORD.replace("{1,", "{0,")


def _header(kind: MessageKind, start: str, *atoms: str, body_opener: str = "") -> Header:
    atoms += literally(body_opener)
    return Header(Lookahead((*literally(start), *atoms), atoms), kind, body_opener)


_INKLING_START, INKLING_CALL = "<|message_model|>", "<|content_invoke_tool_json|>"
_INKLING_KINDS = {
    "<|content_thinking|>": THINKING,
    "<|content_text|>": PROSE,
    "<|content_tool_error|>": PROSE,
    "<|content_invoke_tool_text|>": CALLS,  # in free text, which no client can run
}
INKLING_STARTS = (_INKLING_START, *_INKLING_KINDS)
INKLING = (
    *(
        _header(kind, _INKLING_START, SPACE, _ANY_WORD, *literally(marker))
        for marker, kind in _INKLING_KINDS.items()
    ),
    _header(CALLS, _INKLING_START, SPACE, _ANY_WORD, body_opener=INKLING_CALL),
)

RECIPIENT = "to="
ASSISTANT_START = "<|start|>assistant"
_TO, _MESSAGE = literally(RECIPIENT), literally("<|message|>")


def _muse(unaddressed: MessageKind, **by_recipient: MessageKind) -> tuple[Header, ...]:
    recipients: list[tuple[MessageKind, Atoms]] = [
        *((kind, (*_TO, *literally(name))) for name, kind in by_recipient.items()),
        (CALLS, (*_TO, WORD)),
        (unaddressed, ()),
    ]
    return tuple(
        _header(kind, ASSISTANT_START, SPACE, *atoms, SPACE, *_MESSAGE) for kind, atoms in recipients
    )


# What is for the developer is not for the user, and counts as thinking so that it is not lost.
MUSE = _muse(THINKING, self=THINKING, developer=THINKING, user=PROSE, commentary=PROSE)
MUSE_GLIMMER = _muse(PROSE, self=THINKING, user=PROSE)

_HEADER_WORDS = r"[^<\n]{0,300}+"
_TO_CHANNEL = (*literally(ASSISTANT_START), _HEADER_WORDS, *literally("<|channel|>"), _HEADER_WORDS)
# Any header of Muse or Beam but the first.
WHOLE_HEADER = Lookahead(
    (*literally(ASSISTANT_START), _HEADER_WORDS, *_MESSAGE),
    (*_TO_CHANNEL, *_MESSAGE),
    (*_TO_CHANNEL, *literally("<|constrain|>"), _HEADER_WORDS, *_MESSAGE),
)

FUNCTIONARY_START = ">>>"
FUNCTIONARY = (_header(PROSE_AND_CALLS, FUNCTIONARY_START, *literally("all\n")),)

# How `auto` tells these from the start of a reply.
OPENS_INKLING = Lookahead(*map(literally, (*INKLING_STARTS, INKLING_CALL)))
_SPACED_TO = (" ?+", *_TO)
_FUNCTIONS = literally("functions.")
OPENS_HARMONY_CALL = Lookahead(
    (*_SPACED_TO, *_FUNCTIONS), (*literally(ASSISTANT_START), SPACE, *_TO, *_FUNCTIONS)
)
OPENS_MUSE = Lookahead(
    (*_SPACED_TO, WORD, *_MESSAGE), (*literally(ASSISTANT_START), SPACE, *_TO, WORD, *_MESSAGE)
)
OPENS_HARMONY = Lookahead(
    *map(literally, ("<|start|>", "<|channel|>")),
    (*_SPACED_TO, WORD, *literally("<|channel|>")),
)
OPENS_K3 = Lookahead(*(literally(f"<|open|>{tag}<|sep|>") for tag in ("think", "response", "tools")))
OPENS_SOLAR = Lookahead(*map(literally, ("<|think|>", "<|content|>", "<|begin|>assistant")))
# Two of Kimi K3's markers in a row, which prose that only mentions one does not have.
K3_SIGN = Lookahead(
    *(
        (*literally(f"<|close|>{tag}<|sep|>"), SPACE, *literally(following))
        for tag in ("think", "response", "message")
        for following in ("<|open|>", "<|close|>", "<|end_of_msg|>")
    )
)
