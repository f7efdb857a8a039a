"""A choice's calls, from their first sign until they are released or withheld.

A call is `whole` when its JSON has closed, and `approved` when nothing more can come and it has passed
every check. Only an approved call is released, except that RELEASE=stream sends pieces as they pass.
"""

from hashlib import blake2b

from guardmw.buffer import TextBuffer, utf8_size
from guardmw.guard.jobs import SchemaJob, Steps
from guardmw.guard.limits import Limits
from guardmw.guard.runaways import Watch
from guardmw.parsers.events import CallStats
from guardmw.parsers.scanner import InvalidJSON, ObjectScanner
from guardmw.parts import RECORD_BYTES, Call, Output, Release
from guardmw.trips import Breach, Reason

_SCHEMA_SECONDS = 30.0  # even with PARSE_TIMEOUT off, a client's schema must not keep a worker for good


class HeldCall:
    def __init__(self, call: Call, limits: Limits, scan: bool) -> None:
        self.call = call
        self.arguments = TextBuffer()
        self.measure = CallStats()
        self.size_limit = limits.unnamed_call_bytes
        self.scanner = ObjectScanner(self.measure) if scan and not call.free_text else None
        self.watch: Watch | None = None  # a parsed call is watched as part of the text
        self.cleared_name = ""  # the name that policy has passed
        self.shown = False  # the client has seen part of it
        self.approved = False
        self.withheld = False
        self.invalid = False  # only while invalid_arguments is shadowed
        self._limits = limits

    def scan(self, fragment: str) -> str:
        """Check and keep a fragment that no built-in parser vouches for. Return it fit to send."""
        measure, limits = self.measure, self._limits
        measure.size += len(fragment) if fragment.isascii() else utf8_size(fragment)
        if scanner := self.scanner:
            try:
                fragment = scanner.feed(fragment)
                self.call.whole = scanner.done
            except InvalidJSON as error:
                self.check()  # a limit that was passed first wins, however the text was chunked
                self.refuse(str(error))
        self.arguments.write(fragment)
        if (
            measure.size > self.size_limit
            or measure.depth > limits.depth
            or measure.whitespace > limits.whitespace
        ):
            self.check()
        return fragment

    def check(self) -> None:
        self._limits.check_call(self.measure, self.size_limit, self.call.name)

    def refuse(self, cause: str) -> None:
        self._limits.breach(Breach(Reason.INVALID_ARGUMENTS, tool=self.call.name or None, detail=cause))
        self.scanner, self.invalid = None, True

    @property
    def blank(self) -> bool:
        return self.scanner is not None and not self.scanner.started


class Holding:
    def __init__(self, choice: int, limits: Limits, release: str, outputs: list[Output]) -> None:
        self.choice = choice
        self.limits = limits
        self.outputs = outputs
        self.streams = release == "stream"
        self.all_or_none = release == "reply"
        self.queue: list[HeldCall] = []
        self.sizes: list[int] = []  # of the approved calls
        self._opened = 0
        self._last_digest = b""
        self._identical = 0

    @property
    def held(self) -> int:
        return sum(held.arguments.size for held in self.queue) + RECORD_BYTES * max(self._opened - 1, 0)

    def open(self, call: Call, scan: bool, most: int | None = None) -> HeldCall:
        held = HeldCall(call, self.limits, scan)
        self.queue.append(held)
        self._opened += 1
        self.limits.check(
            Reason.TOOL_CALLS, self._opened, most or self.limits.settings.max_tool_calls, call.name
        )
        return held

    def clear_name(self, held: HeldCall) -> None:
        """Apply the rules that depend on the tool's name."""
        if (name := held.call.name) != held.cleared_name:
            self.limits.check_policy(name)
            held.cleared_name = name
            held.size_limit = self.limits.call_bytes(name)
            if self.streams and not held.shown:
                held.shown = True
                self.outputs.append(Release(held.call, held.arguments.read(), first=True, last=False))

    def show(self, held: HeldCall, fragment: str) -> None:
        """Send a fragment on, if the client is following this call."""
        if held.shown and fragment:
            self.outputs.append(Release(held.call, fragment, first=False, last=False))

    def cancel(self, held: HeldCall) -> None:
        """Forget a call that turned out to be text."""
        if held.shown:
            raise Breach(Reason.INVALID_ARGUMENTS, tool=held.call.name, detail="the call is malformed")
        self.queue.remove(held)
        self._opened -= 1

    def approve(self, held: HeldCall) -> Steps:
        """Make the checks that need all of a call, then release what may go."""
        limits, call = self.limits, held.call
        if not call.name:
            held.refuse("the call has no name")
        self.clear_name(held)
        if held.blank:
            self.show(held, held.scan("{}"))
        held.check()
        if held.watch:
            held.watch.close()
        arguments = held.arguments.read()

        digest = blake2b(f"{call.name}\0{arguments}".encode(errors="surrogatepass")).digest()
        self._identical = self._identical + 1 if digest == self._last_digest else 1
        self._last_digest = digest
        limits.check(Reason.IDENTICAL_CALLS, self._identical, limits.settings.max_identical_calls, call.name)

        tool = limits.tools.get(call.name)
        schema = tool and tool.namespaced.get(call.namespace or "", tool.schema)
        if limits.settings.validate_arguments and schema and not (call.free_text or held.invalid):
            job = SchemaJob(schema, arguments, limits.settings.parse_timeout or _SCHEMA_SECONDS)
            yield job
            if job.fault:
                limits.breach(Breach(Reason.SCHEMA, tool=call.name, detail=job.fault))

        call.whole = held.approved = True
        self.sizes.append(held.measure.size)
        while not self.all_or_none and self.queue and self.queue[0].approved:
            self._release(self.queue.pop(0))

    def drain(self, whole_reply: bool) -> list[HeldCall]:
        """Release what may go now that the choice is over, and return the calls that are withheld."""
        queue, self.queue = self.queue, []
        may_go = not self.all_or_none or (whole_reply and all(held.approved for held in queue))
        for held in queue:
            if held.approved and may_go:
                self._release(held)
            else:
                held.withheld = True
        return [held for held in queue if held.withheld]

    def _release(self, held: HeldCall) -> None:
        arguments = "" if held.shown else held.arguments.read()
        self.outputs.append(Release(held.call, arguments, first=not held.shown, last=True))
        held.arguments.clear()
