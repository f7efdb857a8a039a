"""The values of REPAIR."""

from enum import StrEnum, auto


class RepairKind(StrEnum):
    """What a repair puts right."""

    SYNTAX = auto()
    TYPES = auto()
    NAMES = auto()
    UNMARKED = auto()


# These need a call's whole arguments and its schema. The parsers do the others as they read.
OF_ARGUMENTS = frozenset({RepairKind.NAMES, RepairKind.TYPES})
