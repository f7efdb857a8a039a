"""What httpcore has no public way to do: stop a request from outside, and give up a read without harm.

Only this module touches httpcore's private parts. If one is missing, the request still works: a thread does
the reading, and a stopped request is closed when the server next sends something.
"""

import math
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

from guardmw.transport._library import Request

_CANCEL = 8  # HTTP/2's error code


class Connection:
    """httpcore's connection, while one request uses it. With any other transport it has nothing to do."""

    def __init__(self) -> None:
        self.patience = math.inf  # seconds that the next read may wait, after `make_reads_yield`
        self._core: Any = None
        self._request: Any = None
        self._stream_id: int | None = None  # in HTTP/2
        self._is_stopped = False
        self._silence = 0.0  # seconds since the last data, which count towards the client's own timeout
        self._lock = threading.Lock()

    def trace(self, request: Request) -> Callable[[str, dict[str, Any]], None]:
        """A sync request's `trace` extension, which httpcore calls at each step. It calls any earlier one."""
        callers_trace = request.extensions.get("trace")

        def trace(event: str, facts: dict[str, Any]) -> None:
            self._note(event, facts)
            if callers_trace:
                callers_trace(event, facts)

        return trace

    def async_trace(self, request: Request) -> Callable[[str, dict[str, Any]], Awaitable[None]]:
        callers_trace = request.extensions.get("trace")

        async def trace(event: str, facts: dict[str, Any]) -> None:
            if writing := self._note(event, facts):
                with suppress(Exception):  # the connection may have failed
                    await writing
            if callers_trace:
                await callers_trace(event, facts)

        return trace

    def _note(self, event: str, facts: dict[str, Any]) -> Any:
        """Returns a write that an async client must await, or None."""
        if event.endswith(".send_request_headers.started"):
            with self._lock:
                if self._is_stopped:  # while the request was connecting, or waiting for the pool
                    raise ConnectionAbortedError
                self._request, self._stream_id = facts.get("request"), facts.get("stream_id")
                self._core = _calling_connection()
        elif event.endswith(".response_closed.started"):  # the connection may now serve another request
            with self._lock:
                core, request, self._core, self._request = self._core, self._request, None, None
            with suppress(Exception):  # a private part is missing, or the connection has failed
                vars(core).pop("_receive_event", None)
                if self._reset_stream(core):
                    return core._write_outgoing_data(request)
        return None

    def _reset_stream(self, core: Any) -> bool:
        """Queue a reset if the HTTP/2 stream is open. httpcore sends none, so the model would go on."""
        stream = self._stream_id and core._h2_state.streams.get(self._stream_id)
        if not (stream and stream.open) or core.is_closed():
            return False
        core._h2_state.reset_stream(self._stream_id, _CANCEL)
        return True

    def interrupt(self) -> None:
        """Stop a sync request, and free any thread that is waiting for its response."""
        with self._lock, suppress(Exception):  # a private part is missing, or the connection has failed
            self._is_stopped, core = True, self._core
            if core and self._stream_id:
                # The thread is blocked on a socket that other streams share. So put a reset among its events,
                # and ping the server, whose answer ends the read and makes the thread look at them.
                reset = object.__new__(import_module("h2.events").StreamReset)
                vars(reset).update(stream_id=self._stream_id, error_code=_CANCEL, remote_reset=False)
                with core._state_lock:
                    core._events[self._stream_id].append(reset)
                    self._reset_stream(core)
                    core._h2_state.ping(bytes(8))
                core._write_outgoing_data(self._request)
            elif core:  # the plain socket's method, since another thread may be using the TLS layer
                socket.socket.shutdown(core._network_stream.get_extra_info("socket"), socket.SHUT_RDWR)

    def make_reads_yield(self) -> bool:
        """Have a sync HTTP/1 body give an empty chunk after each silence of `patience`. False if it cannot.

        A timeout that reached httpcore's generator would close the connection, so it is caught below that.
        """
        try:
            core, nothing = self._core, import_module("h11").Data(b"")
            receive, attributes = core._receive_event, vars(core)
            timed_out = sys.modules[type(core).__module__.partition(".")[0]].ReadTimeout
            if receive.__code__.co_varnames[: receive.__code__.co_argcount] != ("self", "timeout"):
                return False
        except (AttributeError, ImportError, KeyError, TypeError):
            return False

        def receive_event(timeout: float | None = None) -> Any:
            left, patience = math.inf if timeout is None else timeout - self._silence, self.patience
            try:
                event = receive(timeout=left if left < patience else patience)
            except timed_out:
                if left <= patience:  # the client's own timeout
                    raise
                self._silence += patience
                return nothing
            self._silence = 0.0
            return event

        attributes["_receive_event"] = receive_event
        return True


def _calling_connection() -> Any:
    """A trace event does not name its connection, but one of the connection's methods is on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not hasattr(frame.f_locals.get("self"), "_network_stream"):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
