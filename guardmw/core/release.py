"""When a reply's calls may go to the client."""

from enum import Enum, auto

from guardmw.dialects.base import Dialect
from guardmw.settings import Settings


class Release(Enum):
    """RELEASE, as it applies to one attempt."""

    PIECES = auto()  # of a named call, as they pass
    EACH_CALL = auto()  # once it is approved
    AT_FINISH = auto()  # the approved calls, when their choice ends
    ALL_OR_NONE = auto()  # then too, but only if the choice is whole


PIECES, EACH_CALL, AT_FINISH, ALL_OR_NONE = Release


def release_for(settings: Settings, dialect: Dialect, streamed: bool, may_be_voided: bool) -> Release:
    """`may_be_voided`: a retry or a fallback model may yet replace the attempt's calls."""
    asked = settings.release if settings.release in dialect.releases else "call"
    if asked == "reply":
        return ALL_OR_NONE
    if may_be_voided:
        return AT_FINISH
    may_change = settings.repair or settings.on_call is not None
    return PIECES if asked == "stream" and streamed and not may_change else EACH_CALL
