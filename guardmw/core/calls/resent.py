"""Takes out of a structured call's arguments what a server adds or sends again.

    placeholder   {}            then  {"a": 1}       `null` is one too; alone, both mean no arguments
    cumulative    {"a           then  {"a": 1}       each fragment has all the text so far
    replay        {"a": 1}      then  {"a": 1}       whole or in pieces, after the object has closed

Fragments that are valid JSON when joined always keep that meaning.
"""

from copy import deepcopy

from guardmw.core.calls.held import COMPLETE, HeldCall
from guardmw.core.steps import SLICE
from guardmw.parsers.fingerprint import fingerprint
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner
from guardmw.wire.jsonio import is_placeholder, load_text

_NO_SPACES = str.maketrans("", "", " \t\r\n")


class ResendFilter:
    """Says what is new in each fragment, by comparing it with what `held` has taken so far."""

    __slots__ = ("_held", "_is_cumulative", "_replay", "_replayed", "_undecided", "saw_placeholder")

    def __init__(self, held: HeldCall) -> None:
        self._held = held
        self.saw_placeholder = False
        self._is_cumulative = False
        self._undecided = ""  # text that only the next fragment can explain
        self._replay = ""  # what a replay in pieces has to spell, without spaces
        self._replayed = 0

    @property
    def is_undecided(self) -> bool:
        return bool(self._undecided)

    def new_part(self, fragment: str) -> str:
        scanner = self._held.scanner
        if scanner is None:
            return fragment
        if not scanner.started:
            return self._before_the_object(fragment)
        if scanner.done:
            return self._after_the_object(fragment)
        if self._undecided or ("{" in fragment and fragment.lstrip().startswith("{")):
            return self._inside_the_object(fragment, scanner)
        return fragment

    def flush(self, stopped_normally: bool) -> str:
        """No more fragments come. Return what is new in the one that was kept back, if any."""
        fragment, self._undecided = self._undecided, ""
        if self._replayed < len(self._replay):
            return self._replay[: self._replayed] if stopped_normally else ""  # it was junk after all
        if self._held.is_blank:
            return fragment if stopped_normally else ""
        is_whole = stopped_normally and fragment.rstrip().endswith("}") and load_text(fragment) is not None
        return fragment.removeprefix(self._held.arguments.read()) if is_whole else fragment

    def _before_the_object(self, fragment: str) -> str:
        text, self._undecided = self._undecided + fragment, ""
        if is_placeholder(text):
            self.saw_placeholder = True
            return ""
        if text.strip():
            if self.saw_placeholder and text.lstrip()[0] not in "{n":
                text = "{}" + text  # so it was no placeholder, and the scanner refuses what follows it
            self.saw_placeholder = False
            if "null".startswith(text.lstrip()):
                self._undecided, text = text, ""
        return text

    def _inside_the_object(self, fragment: str, scanner: ObjectScanner) -> str:
        arguments, earlier, self._undecided = self._held.arguments, self._undecided, ""
        if earlier and not fragment.startswith(earlier):
            return earlier + fragment
        if 4 * len(fragment) < arguments.size or not fragment.startswith(so_far := arguments.read()):
            return fragment
        # After `{"a": ` the text `{"a": 1}` may be all the arguments so far, or the value of "a".
        # After `{` it may be all the arguments so far, or the rest of a call with doubled braces.
        if not (earlier or self._is_cumulative):
            trial = _continued(scanner, fragment)
            if trial and (trial.done or len(fragment) == len(so_far)):
                return fragment
            if trial or so_far.strip() == "{":
                self._undecided = fragment
                return ""
        self._is_cumulative = True
        return fragment[len(so_far) :]

    def _after_the_object(self, fragment: str) -> str:
        held, name = self._held, self._held.call.name
        if self._replayed == len(self._replay):
            if not fragment.lstrip().startswith("{"):
                return fragment
            text = held.arguments.read()  # empty if the call has gone out
            if fingerprint(name, fragment) == (held.fingerprint or fingerprint(name, text)):
                return ""
            self._replay, self._replayed = text.translate(_NO_SPACES), 0
            if self._replay == "{}" and held.call.state is COMPLETE and not held.partly_sent:
                self._replay = ""
                held.reset_arguments()
                return fragment
        piece = fragment.translate(_NO_SPACES)
        if not self._replay.startswith(piece, self._replayed):
            return fragment  # for the scanner to refuse
        self._replayed += len(piece)
        return ""


def _continued(scanner: ObjectScanner, fragment: str) -> ObjectScanner | None:
    """A copy of the scanner after the start of `fragment`. None if that cannot follow."""
    trial = deepcopy(scanner)
    try:
        trial.feed(fragment[:SLICE])
    except InvalidJSON:
        return None
    return trial
