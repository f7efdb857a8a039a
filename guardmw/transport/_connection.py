"""What httpcore has no public way to do: stop a request from outside, and give up a read without harm."""

import math
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

_CANCEL = 8  # HTTP/2's error code


class Connection:
    """httpcore's connection, while one request uses it. With any other transport it has nothing to do."""

    def __init__(self) -> None:
        self.patience = math.inf  # for each read, after `make_reads_yield`
        self._core: Any = None
        self._request: Any = None
        self._stream_id: int | None = None  # in HTTP/2
        self._is_stopped = False
        self._silence = 0.0
        self._lock = threading.Lock()

    def note(self, event: str, facts: dict[str, Any]) -> Any:
        """Take an event of the `trace` extension. What this returns is to be awaited, in an async client."""
        if event.endswith(".send_request_headers.started"):
            # The event does not name the connection, but a method of the connection sends it.
            frame: FrameType | None = sys._getframe(1)
            while frame and not hasattr(frame.f_locals.get("self"), "_network_stream"):
                frame = frame.f_back
            with self._lock:
                if self._is_stopped:
                    raise ConnectionAbortedError
                self._request, self._stream_id = facts["request"], facts.get("stream_id")
                self._core = frame and frame.f_locals["self"]
        elif event.endswith(".response_closed.started"):  # next it may serve another request
            with self._lock:
                core, request, self._core, self._request = self._core, self._request, None, None
            if core:
                vars(core).pop("_receive_event", None)
                if self._reset_stream(core):
                    return core._write_outgoing_data(request)
        return None

    def _reset_stream(self, core: Any) -> bool:
        """httpcore only forgets an HTTP/2 stream that is closed early, so the model would go on."""
        stream = self._stream_id and core._h2_state.streams.get(self._stream_id)
        if not (stream and stream.open) or core.is_closed():
            return False
        core._h2_state.reset_stream(self._stream_id, _CANCEL)
        return True

    def interrupt(self) -> None:
        """Stop a sync request, and free any thread that is waiting for its response."""
        with self._lock, suppress(Exception):  # the connection may have failed already
            self._is_stopped, core = True, self._core
            if core and self._stream_id:
                # The thread must find its stream reset, and only the answer to a ping can make it look.
                reset = object.__new__(import_module("h2.events").StreamReset)
                vars(reset).update(stream_id=self._stream_id, error_code=_CANCEL, remote_reset=False)
                with core._state_lock:
                    core._events[self._stream_id].append(reset)
                    self._reset_stream(core)
                    core._h2_state.ping(bytes(8))
                core._write_outgoing_data(self._request)
            elif core:  # beneath TLS, which another thread is in
                socket.socket.shutdown(core._network_stream.get_extra_info("socket"), socket.SHUT_RDWR)

    def make_reads_yield(self) -> bool:
        """Have a sync HTTP/1 body give an empty chunk whenever it has been silent for `patience`."""
        core = self._core
        if not hasattr(core, "_receive_event"):
            return False
        receive, nothing = core._receive_event, import_module("h11").Data(b"")
        timed_out = sys.modules[type(core).__module__.partition(".")[0]].ReadTimeout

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

        core._receive_event = receive_event
        return True
