"""Small text files as people save them, and those of a checkpoint in a folder or on the Hugging Face Hub."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CONFIG = "tokenizer_config.json"
HUB_PREFIX = "hf:"
_MAX_BYTES = 16 << 20  # some configs list 100,000 special tokens


def local_path(name: str | Path) -> Path:
    """A path that can be asked what it is, though it need not exist. Raises ValueError, which names it."""
    try:
        path = Path(name).expanduser()
    except (RuntimeError, ValueError):
        raise ValueError(f"cannot read {name}: there is no such home folder") from None
    try:
        path.exists()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    return path


def decode_text(blocks: Iterator[bytes], may_be_cut: bool = False, errors: str = "strict") -> Iterator[str]:
    """Decode a file in UTF-8, -16 or -32. No block of the result ends between a CR and its LF.

    With `may_be_cut`, half a character at the end is dropped. Raises ValueError, which names the line.
    """
    block, line = next(blocks, b""), 1
    characters = codecs.getincrementaldecoder(json.detect_encoding(block))(errors)
    decoder = io.IncrementalNewlineDecoder(characters, translate=False)
    try:
        while block:
            following = next(blocks, b"")
            yield (text := decoder.decode(block, final=not (following or may_be_cut)))
            block, line = following, line + text.count("\n")
    except UnicodeError as error:
        line += error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
        raise ValueError(f"line {line} is not UTF-8 or UTF-16 text") from None


def read_text(path: Path, max_bytes: int = _MAX_BYTES) -> str:
    """The text, with LF for every line end. Raises ValueError, which names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise ValueError(f"it is too large: over {max_bytes >> 20} MiB")
        return io.StringIO("".join(decode_text(iter([data]))), newline=None).read()
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    except ValueError:
        raise ValueError(f"{path} has a number with too many digits") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is not a JSON object")
    return value


def find_file(checkpoint: str, name: str) -> Path | None:
    """`checkpoint` is a folder, or `hf:REPO`. Raises ValueError if that itself cannot be had."""
    if checkpoint.startswith(HUB_PREFIX):
        return _download(checkpoint.removeprefix(HUB_PREFIX).strip(), name)
    folder = local_path(checkpoint)
    if not folder.is_dir():
        raise ValueError(f"there is no file or folder {checkpoint}")
    return folder / name if local_path(folder / name).is_file() else None


def _download(repository: str, name: str) -> Path | None:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ValueError("the Hub needs the detect extra: pip install 'guardmw[detect]'") from None
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # anything from a bad name to a lost connection
        # The Hub says what is missing. A mirror may answer with a bare 404, which the library may wrap.
        responses = (getattr(one, "response", None) for one in (error, error.__cause__))
        is_404 = any(response is not None and response.status_code == 404 for response in responses)
        if is_404 and not isinstance(error, errors.RepositoryNotFoundError):
            return None
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_offline:
            return None  # as the cache remembers
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot get {name} of {repository} from the Hub: {cause}") from None
