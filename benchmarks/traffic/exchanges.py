"""Recorded exchanges, and the files that hold them."""

import gzip
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.traffic import wire

CAPTURES = Path(__file__).parents[2] / "tests" / "data" / "captures"
GZIP_MAGIC = b"\x1f\x8b"
LINE_END = re.compile(r"\r\n|\r|\n")  # `str.splitlines` also splits at characters that a JSON string may hold


class BadFile(Exception):
    """The message names the file, the line and the cause."""


@dataclass(frozen=True)
class Exchange:
    """One request and the reply that it got. An empty `content_type` means that there was no such header."""

    name: str
    provider: str
    path: str
    request: bytes
    status: int
    content_type: str
    response: bytes


def load(file):
    exchanges = []
    for number, line in enumerate(LINE_END.split(_text_of(file)), 1):
        line = line.lstrip("\ufeff")  # files that were joined keep their byte order marks
        if not line.strip():
            continue
        try:
            exchanges.append(parse(json.loads(line), f"{file.name}:{number}", file.name))
        except json.JSONDecodeError as error:
            cause = f"not JSON at column {error.colno} ({error.msg}) in {line!r:.40}"
            advice = "each line must be one whole JSON object, with no array, fence or comment around it"
            raise BadFile(f"{file}, line {number}: {cause}; {advice}") from None
        except (ValueError, RecursionError) as error:
            raise BadFile(f"{file}, line {number}: {error}") from None
    if not exchanges:
        raise BadFile(f"{file}: there are no exchanges in it")
    return exchanges


def captures():
    """The project's own recordings, each a pair of files."""
    exchanges = []
    for file in sorted(CAPTURES.glob("*.sse")):
        row = json.loads(file.with_suffix(".json").read_bytes())
        exchanges.append(parse(row | {"response": file.read_bytes().decode()}, file.name, "captures"))
    return exchanges


def parse(row, place, default_provider):
    if not isinstance(row, dict):
        raise ValueError(f"expected one JSON object for each line, not {row!r:.40}")
    row = {key: value for key, value in row.items() if value is not None}
    if missing := [key for key in ("path", "request", "response") if key not in row]:
        raise ValueError(f"no {' or '.join(map(repr, missing))} among the keys {list(row)!r:.200}")
    for key in ("path", "content_type"):
        if not isinstance(row.get(key, ""), str):
            raise ValueError(f"{key!r} must be a string, not {row[key]!r:.40}")
    status = str(row.get("status", 200)).strip()
    if not re.fullmatch(r"[2-5]\d\d(\.0)?", status):  # data frames write 200.0 in a column with gaps
        raise ValueError(f"'status' must be an HTTP status such as 200, not {row['status']!r:.40}")
    request, response = _body(row, "request"), _body(row, "response")
    try:
        if not isinstance(json.loads(request), dict):
            raise ValueError(f"it is {row['request']!r:.40}")
    except ValueError as error:
        raise ValueError(f"'request' is a string that does not hold a JSON object: {error}") from None
    likely_type = "text/event-stream" if wire.is_stream(response) else "application/json"
    return Exchange(
        name=f"{place} {row['id']}" if "id" in row else place,
        provider=str(row.get("provider") or default_provider),
        path=urlsplit(row["path"].strip()).path,
        request=request,
        status=int(status[:3]),
        content_type=row.get("content_type", likely_type),
        response=response,
    )


def _body(row, key):
    value = row[key]
    if not isinstance(value, str | dict):
        raise ValueError(f"{key!r} must be the body as one string, or a JSON object, not {value!r:.40}")
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def _text_of(file):
    try:
        data = file.read_bytes()
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
        return data.decode(json.detect_encoding(data))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(f"{file}: damaged gzip ({error})") from None
    except OSError as error:
        raise BadFile(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BadFile(f"{file}, line {number}: not {error.encoding} text; save the file as UTF-8") from None
