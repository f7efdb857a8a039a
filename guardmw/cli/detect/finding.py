"""What `guardmw detect` has found."""

from dataclasses import dataclass, field


@dataclass
class Finding:
    """Without settings, nothing fits, and the notes say why."""

    settings: dict[str, str] = field(default_factory=dict)  # by the names of their fields
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
