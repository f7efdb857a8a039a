"""The file that CONFIG names: settings at the top, and a table of them for each family of models."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from guardmw.settings import values

_MODELS = "models"
# These are needed before a request's model is known, or hold for all requests together.
_NOT_BY_MODEL = frozenset(
    {"routes", "max_held_bytes", "max_workers", "metrics", "upstream", "on_trip", "settings_for"}
    | {"capture_dir", "max_capture_bytes"}
)
_OPTIONS_OF_SERVE = ("host", "port", "workers", "drain_timeout")

Table = dict[str, Any]
Readers = Mapping[str, Callable[[Any], object]]  # by each setting's name


@dataclass
class ConfigFile:
    """Values as the file gives them, each already checked."""

    top: Table = field(default_factory=dict)
    models: dict[str, Table] = field(default_factory=dict)  # by glob, in the file's order


def parse_config(text: str, readers: Readers) -> ConfigFile:
    """Raises ValueError, which names the key and what it accepts."""
    try:
        return _read_document(tomllib.loads(text), readers)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_syntax_error(text, error)) from None
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None


def _read_document(document: Table, readers: Readers) -> ConfigFile:
    keys = [key for key in document if key.lower() == _MODELS]
    models = document.pop(keys[0]) if keys else {}
    if not (isinstance(models, dict) and all(isinstance(table, dict) for table in models.values())):
        raise ValueError(f'{_MODELS} may hold only tables, each headed as [{_MODELS}."qwen*"] is')
    return ConfigFile(
        _read_table(document, readers, None),
        {glob: _read_table(table, readers, glob) for glob, table in models.items()},
    )


def _syntax_error(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Shows the character at fault, which may be invisible, but not its line, which may hold a secret."""
    lines, place = text.split("\n"), re.search(r"at line (\d+), column (\d+)", str(error))
    line = lines[int(place[1]) - 1] if place else lines[-1]
    character = line[int(place[2]) - 1 :][:1] if place else ""
    at = f", at {character!r}" if character else ""
    return f"it is not TOML: {error}{at}. {_syntax_advice(line.strip())}"


def _syntax_advice(line: str) -> str:
    if line.startswith("["):
        return f"Head each table once, with its glob in quotes: {heading('qwen*')}"
    if "\\" in line:
        return "Put text that has backslashes in single quotes"
    return 'Write each setting once, on a line of its own, with text in quotes: idle_timeout = "90s"'


def heading(glob: str) -> str:
    return f'[{_MODELS}."{glob}"]'


def _read_table(table: Table, readers: Readers, glob: str | None) -> Table:
    read: Table = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_").removeprefix("guardmw_")
        place = key if glob is None else f"{heading(glob)} {key}"
        if name not in readers or name == "config":
            raise ValueError(f"{place} is not a setting{_advice(name, value, readers, glob)}")
        if name in read:
            raise ValueError(f"{place} is set twice")
        if glob is not None and name in _NOT_BY_MODEL:
            raise ValueError(f"{place} cannot vary by model; move it above the first table")
        if isinstance(value, str) and not values.clean(value):
            continue  # unset, as an empty variable is
        try:
            readers[name](value)
        except ValueError as error:
            raise ValueError(f"{place} = {values.quoted(name, value)}: {error}") from None
        read[name] = value
    return read


def _advice(name: str, value: object, readers: Readers, glob: str | None) -> str:
    if name == "config":
        return " of the file, which cannot name another"
    if name in _OPTIONS_OF_SERVE:
        return f", but an option of the command: guardmw serve --{name.replace('_', '-')}"
    if not isinstance(value, dict):
        return values.did_you_mean(name, readers)
    if glob is None:
        return f"; the only tables are those headed as {heading('qwen*')} is"
    return f"; put a name that has dots in quotes, as in {heading(f'{glob}.{name}')}"
