"""The folder of captures. Its methods block, and several processes may share one."""

import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from guardmw.checkpoints import local_path
from guardmw.settings import or_infinity

# Every capture's JSON begins so, which tells ours from other files in the folder.
OPENING = b'{"guardmw":'

_MOST_MEMORY = 64 << 20  # for all the replies that are being recorded
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")  # clients choose request ids
_NAME_CHARACTERS = 128


class CaptureFolder:
    """Makes room for a new capture by deleting the oldest. It deletes no other file."""

    def __init__(self, path: str, limit: int | None) -> None:
        self.path = local_path(path).absolute()
        self.memory_left = _MOST_MEMORY
        self._limit = or_infinity(limit)
        self._lock = threading.Lock()

    def save(self, request_id: str, request: bytes, reply: Iterable[bytes], reply_size: int) -> Path:
        """Return the path of the reply. Raises OSError, and then leaves nothing of the capture."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            self._make_room(len(request) + reply_size)
            path = self._unused_path(
                _NOT_IN_A_NAME.sub("_", request_id)[:_NAME_CHARACTERS].lstrip("-") or "_"
            )
            with ExitStack() as undo:
                _write(path.with_suffix(".json"), [request], undo)
                _write(path, reply, undo)
                undo.pop_all()
        return path

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock, ExitStack() as stack:
            if sys.platform != "win32":
                import fcntl

                stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def _unused_path(self, name: str) -> Path:
        paths = (self.path / (f"{name}.{number}.sse" if number > 1 else f"{name}.sse") for number in count(1))
        return next(
            path for path in paths if not any(map(os.path.lexists, (path, path.with_suffix(".json"))))
        )

    def _make_room(self, needed: int) -> None:
        with os.scandir(self.path) as entries:
            files = {entry.name: entry.stat() for entry in entries if entry.is_file()}
        surplus, oldest = sum(file.st_size for file in files.values()) + needed - self._limit, []
        for name in sorted(files, key=lambda name: files[name].st_mtime_ns) if surplus > 0 else ():
            if name.endswith(".json") and _is_a_capture(self.path / name):
                pair = [one for one in (name.removesuffix("json") + "sse", name) if one in files]
                oldest += pair
                if (surplus := surplus - sum(files[one].st_size for one in pair)) <= 0:
                    break
        if surplus > 0:
            raise OSError(0, "it does not fit in MAX_CAPTURE_BYTES")
        for name in oldest:
            (self.path / name).unlink(missing_ok=True)


def _is_a_capture(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(OPENING)) == OPENING
    return False


def _write(path: Path, pieces: Iterable[bytes], undo: ExitStack) -> None:
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        undo.callback(path.unlink, missing_ok=True)
        file.writelines(pieces)
