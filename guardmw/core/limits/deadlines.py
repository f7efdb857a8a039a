"""A reply's timers, as arithmetic on the times that the shell passes in.

A token only stamps the time. It arms and cancels nothing, since that would cost more than parsing it.
"""

import math
from collections.abc import Iterator
from enum import Enum, auto

from guardmw.settings import Settings
from guardmw.violations import STALLS, Reason, Violation

# How long a structured call that looks whole waits for anything more of it.
_SETTLE_SECONDS = 0.25


class Times:
    """When things last happened. The shell stamps its writes here, and the core the app's tokens.

    The time that the app spends waiting for a write or a job is not its idleness, so each of those
    moves `idle_since` forward by its length.
    """

    __slots__ = ("has_token", "holding_since", "idle_since", "job_began", "now", "write_began", "write_ended")

    def __init__(self, now: float) -> None:
        self.now = now  # the latest reading of the clock
        self.idle_since = now
        self.has_token = False
        self.holding_since = 0.0  # when the guard began to hold all tokens; zero while output flows
        self.job_began = 0.0  # zero while there is none
        self.write_began = 0.0  # the same
        self.write_ended = now


class Alarm(Enum):
    """A timer that is not a limit."""

    SETTLE = auto()  # send a call that has been waiting for silence
    STOP_DRAINING = auto()  # a failed attempt has had its time to end
    KEEP_ALIVE_EVENT = auto()  # the app is making progress, and the guard is holding all of it
    KEEP_ALIVE_COMMENT = auto()


class Deadlines:
    """Knows when the next timer runs out, and which."""

    def __init__(self, settings: Settings, began: float, times: Times, expects_tokens: bool) -> None:
        self.expects_tokens = expects_tokens
        self.streaming = False  # the client has the head of a stream
        self.drains_until: float | None = None
        self._settings = settings
        self._began = began
        self._times = times
        self._expired: set[Reason] = set()
        self._keep_alive_at = began

    def take_due(self, now: float, is_open: bool, awaits_silence: bool) -> Violation | Alarm | None:
        """One timer that has run out. Unless the reply `is_open`, only a blocked write is timed."""
        for timer, limit, elapsed in self._running(now, is_open, awaits_silence):
            if elapsed < limit:
                continue
            if isinstance(timer, Reason):
                self._expired.add(timer)
                return Violation(timer, limit, round(elapsed, 3))
            if timer in (Alarm.KEEP_ALIVE_EVENT, Alarm.KEEP_ALIVE_COMMENT):
                self._keep_alive_at = now
            if timer is Alarm.KEEP_ALIVE_EVENT:
                self._times.holding_since = now
            return timer
        return None

    def watch_for_stalls_again(self) -> None:
        self._expired -= STALLS

    def next(self, now: float, is_open: bool, awaits_silence: bool) -> float:
        settings = self._settings
        waits = [limit - elapsed for _, limit, elapsed in self._running(now, is_open, awaits_silence)]
        # Never sleep longer than the shortest limit, so that a timer that starts meanwhile needs no wake-up.
        limits = settings.first_token_timeout, settings.idle_timeout, settings.send_timeout
        return now + min([*waits, *filter(None, (*limits, settings.heartbeat))], default=math.inf)

    def _running(
        self, now: float, is_open: bool, awaits_silence: bool
    ) -> Iterator[tuple[Reason | Alarm, float, float]]:
        """Each timer that applies, with its limit and the time on it."""
        settings, times = self._settings, self._times
        idle = (times.job_began or times.write_began or now) - times.idle_since
        awaits_first = is_open and self.expects_tokens and not times.has_token
        awaits_more = is_open and self.expects_tokens and times.has_token
        timers = [
            (self.streaming, Reason.SEND_TIMEOUT, settings.send_timeout, now - (times.write_began or now)),
            (is_open, Reason.TOTAL_TIMEOUT, settings.total_timeout, now - self._began),
            (awaits_first, Reason.FIRST_TOKEN_TIMEOUT, settings.first_token_timeout, idle),
            (awaits_more, Reason.IDLE_TIMEOUT, settings.idle_timeout, idle),
        ]
        for applies, reason, limit, elapsed in timers:
            if applies and limit is not None and reason not in self._expired:
                yield reason, limit, elapsed
        if is_open and self.drains_until is not None:
            yield Alarm.STOP_DRAINING, self.drains_until, now
        if awaits_silence:
            yield Alarm.SETTLE, _SETTLE_SECONDS, idle
        if is_open and self.streaming and settings.heartbeat and not times.write_began:
            yield from self._keep_alives(now, settings.heartbeat)

    def _keep_alives(self, now: float, heartbeat: float) -> Iterator[tuple[Alarm, float, float]]:
        times = self._times
        silence = now - max(times.write_ended, self._keep_alive_at)
        # Held tokens show progress only if they kept coming. A brief burst, such as a closing tag, does not.
        if times.holding_since and times.idle_since - times.holding_since > heartbeat / 10:
            yield Alarm.KEEP_ALIVE_EVENT, heartbeat, silence
            # The app's own comments keep the line from falling silent, but clients do not count them.
            yield Alarm.KEEP_ALIVE_EVENT, 2 * heartbeat, now - times.holding_since
        else:
            yield Alarm.KEEP_ALIVE_COMMENT, heartbeat, silence
