"""Small text files as people save them, and those of a checkpoint in a folder or on the Hugging Face Hub."""

import json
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


def read_text(path: Path) -> str:
    """Raises ValueError, which names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is over {_MAX_BYTES >> 20} MiB, too large for a template or settings")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16") from None
    return text.replace("\r\n", "\n")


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
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(
            error, errors.LocalEntryNotFoundError
        ):
            return None
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot get {name} of {repository} from the Hub: {cause}") from None
