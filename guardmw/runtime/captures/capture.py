"""What is captured of one request: its body, and a recording of each attempt."""

import json
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from guardmw.runtime.captures.credentials import blank, blank_reply
from guardmw.runtime.captures.folder import OPENING, CaptureFolder
from guardmw.runtime.workers.threads import Threads, Work
from guardmw.telemetry import logs
from guardmw.wire.jsonio import dumps

VERSION = 1  # of the `guardmw` member in a capture's JSON

# Bytes are compressed in batches of this size, which takes a fraction of a millisecond.
_BATCH_BYTES = 32 * 1024
# A larger chunk is kept as it is, since compressing it would stall the event loop.
_LARGEST_BATCH = 8 * _BATCH_BYTES


class Recording:
    """One run of the app. Events are much alike, so a long stream shrinks to about a tenth."""

    def __init__(self, folder: CaptureFolder, attempt: int) -> None:
        self.attempt = attempt
        self.fault: dict[str, Any] | None = None  # what went wrong, if anything has
        self.size = 0  # of the app's bytes
        self.is_whole = True  # false once it has run out of room
        self._folder = folder
        self._kept = 0
        self._batch = bytearray()
        self._pieces: list[tuple[bytes, bool]] = []  # and whether each is compressed

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.is_whole:
            self._batch += data
            if len(self._batch) >= _BATCH_BYTES:
                self._keep_batch()

    def _keep_batch(self) -> None:
        batch, self._batch = self._batch, bytearray()
        is_compressed = len(batch) <= _LARGEST_BATCH
        piece = zlib.compress(batch, 1) if is_compressed else bytes(batch)
        if len(piece) > self._folder.memory_left:
            self.is_whole = False
            self.free()
            return
        self._pieces.append((piece, is_compressed))
        self._kept += len(piece)
        self._folder.memory_left -= len(piece)

    def pieces(self) -> Iterator[bytes]:
        for piece, is_compressed in self._pieces:
            yield zlib.decompress(piece) if is_compressed else piece
        yield bytes(self._batch)

    def free(self) -> None:
        self._folder.memory_left += self._kept
        self._pieces, self._batch, self._kept = [], bytearray(), 0


class Capture:
    """Records every attempt, and saves those that went wrong."""

    def __init__(self, folder: CaptureFolder, request: bytes) -> None:
        self._folder = folder
        self._request = request
        self._recordings: list[Recording] = []

    def next_recording(self) -> Recording:
        """For the next attempt. The shell adds the body of a response whose status is 2xx."""
        self._recordings.append(recording := Recording(self._folder, len(self._recordings) + 1))
        return recording

    def forget(self, attempt: int) -> None:
        """Drop this attempt's recording, if it has one: its request was refused, and is sent again."""
        del self._recordings[attempt - 1 :]

    def note(self, attempt: int, fault: dict[str, Any]) -> None:
        """Something went wrong in an attempt. The last such thing is what ended it."""
        if 0 < attempt <= len(self._recordings):
            self._recordings[attempt - 1].fault = fault

    def note_unless_explained(self, fault: dict[str, Any]) -> None:
        """For a loss that was no trip, no retry and no malformed call."""
        if not any(recording.fault for recording in self._recordings):
            self.note(len(self._recordings), fault)

    async def save(self, threads: Threads, context: dict[str, Any]) -> None:
        """`context` has the fields that the request's log records have."""
        for recording in self._recordings:
            if recording.fault and recording.size:
                facts = {"version": VERSION, **context, "attempt": recording.attempt, **recording.fault}
                try:
                    await threads.run(Work.CAPTURE, partial(self._write, recording, facts))
                except Exception as error:
                    detail = getattr(error, "strerror", None) or type(error).__name__
                    logs.error("guardmw.capture_failed", **context, detail=detail)

    def _write(self, recording: Recording, facts: dict[str, Any]) -> None:
        if not recording.is_whole:
            raise OSError(0, "there was too little memory to keep the reply")
        body = self._request.decode(json.detect_encoding(self._request), "replace").encode()
        members = blank(body).strip().removeprefix(b"{").lstrip()
        request = OPENING + dumps(facts) + (b"" if members == b"}" else b",") + members
        self._folder.save(facts["request_id"], request, blank_reply(recording.pieces()), recording.size)

    def free(self) -> None:
        for recording in self._recordings:
            recording.free()
