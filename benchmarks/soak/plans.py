"""What each stream of the soak does. Its model's name carries the plan to the server."""

from dataclasses import astuple, dataclass
from itertools import cycle, islice

from guardmw.testing import Arguments, Call, Crash, Drop, RunAway, Stall
from tests.harness import hermes
from tests.reliability.streams import WITH_STRUCTURED_CALLS, request_in

TRIPS = {
    "runaway": "tool_call_bytes",
    "stall": "idle_timeout",
    "crash": "incomplete_call",
    "deaf": "send_timeout",
}
SETTINGS = {
    "runaway": {"max_tool_call_bytes": "2KiB"},
    "stall": {"idle_timeout": "2s"},
    "deaf": {"send_timeout": "1s"},
    "hoard": {"max_tool_call_bytes": "off"},
}
_TOKEN_SIZES = {"runaway": 128, "slow": 8192, "deaf": 8192, "hoard": 1500}
_FILLER = "".join(map(str, range(999)))[:1500]  # too long a period to count as repetition

# Seventeen shares no factor with the other cycles, so that every combination comes up.
_MIX = (*["healthy"] * 8, "whole", "slow", "runaway", "runaway", "stall", "crash", "deaf", "leave", "leave")
_FORMS = (
    *((dialect, calls) for dialect in WITH_STRUCTURED_CALLS for calls in ("raw", "structured")),
    ("text", "raw"),
    ("completions", "none"),
)
_RELEASES = ("call", "reply", "stream")


@dataclass(frozen=True)
class Plan:
    number: int
    kind: str
    dialect: str
    calls: str
    release: str
    size: int = 0  # of a hoarder's call

    @property
    def name(self):
        return "/".join(map(str, astuple(self)))

    @classmethod
    def named(cls, name):
        number, *words, size = name.split("/")
        return cls(int(number), *words, int(size))

    @property
    def request(self):
        return request_in(
            self.dialect, model=self.name, stream=self.kind != "whole" or self.dialect == "text"
        )

    @property
    def token_size(self):
        return _TOKEN_SIZES.get(self.kind, 8)

    @property
    def prose(self):
        """No two streams say the same, so that bytes which strayed would show."""
        more = _FILLER * 100 if self.kind in ("slow", "deaf") else ""
        return f"Stream {self.number} says 1 < 2, é. {more}"

    @property
    def whole_calls(self):
        return [] if self.calls == "none" else [("rm", {"path": f"/srv/{self.number}"}), ("ls", {})]

    @property
    def is_complete(self):
        """A crash breaks the connection, unless an error must take back the part of a call that went out."""
        if self.kind == "crash":
            return self.release == "stream" and self.calls != "none"
        return self.kind not in ("deaf", "leave")

    @property
    def trips(self):
        """The reasons of which exactly one is logged, if there are any."""
        if self.kind == "hoard":
            return ["held_bytes", "incomplete_call"]
        if self.calls == "none" and self.kind == "crash":
            return []
        if self.calls == "none" and self.kind == "runaway":
            return ["repetition"]
        return [TRIPS[self.kind]] if self.kind in TRIPS else []

    @property
    def script(self):
        opening, more = {
            "raw": ([hermes("rm", '{"path": "')[:-13]], str),
            "structured": ([Call("rm", '{"path": "')], Arguments),
            "none": ([], str),
        }[self.calls]
        if self.kind == "runaway":
            return [self.prose, *opening, RunAway(more("/srv/app" * 16))]
        if self.kind == "hoard":
            return [self.prose, *opening, *[more(_FILLER)] * (self.size // len(_FILLER)), Drop()]
        if self.kind == "deaf":
            return [RunAway(self.prose)]
        if self.kind in ("stall", "leave", "crash"):
            return [self.prose, *opening, Crash() if self.kind == "crash" else Stall()]
        step = hermes if self.calls == "raw" else Call
        return [self.prose, *(step(*call) for call in self.whole_calls)]


def mixture(count):
    return _plans(count, _MIX, _FORMS)


def hoarders(count, held_limit):
    """Unfinished calls that no other cap stops, and that add up to four times MAX_HELD_BYTES."""
    forms = [form for form in _FORMS if form[1] != "none"]
    return _plans(count, ["hoard"], forms, size=4 * held_limit // count)


def _plans(count, kinds, forms, size=0):
    choices = islice(zip(cycle(kinds), cycle(forms), cycle(_RELEASES)), count)
    return [Plan(at, kind, *form, release, size) for at, (kind, form, release) in enumerate(choices)]
