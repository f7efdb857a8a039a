"""The values of REPAIR."""

from enum import StrEnum, auto


class RepairKind(StrEnum):
    """What a repair mends."""

    SYNTAX = auto()
    TYPES = auto()
    NAMES = auto()
    UNMARKED = auto()
