"""Finds the chat template in whatever the user has named."""

from dataclasses import dataclass
from typing import Any

from guardmw import checkpoints

# Where a checkpoint may keep it, best first.
_FILES = ("additional_chat_templates/tool_use.jinja", "chat_template.jinja", "chat_template.json")


@dataclass
class ChatTemplate:
    """Its source, and the special tokens that it may use."""

    source: str
    tokens: dict[str, str]


def load_template(source: str) -> ChatTemplate:
    """`source` is a template, a config, a model's folder or `hf:REPO`. Raises ValueError."""
    path = checkpoints.local_path(source)
    if not path.is_file():
        return _from_checkpoint(source)
    text = checkpoints.read_text(path)
    if path.suffix.lower() != ".json" and not text.lstrip().removeprefix("{").lstrip().startswith('"'):
        return ChatTemplate(text, {})
    config = checkpoints.read_json(path)
    if template := _in_config(config):
        return ChatTemplate(template, _special_tokens(config))
    return _from_checkpoint(str(path.parent), named=source)  # newer ones keep it beside the config


def _from_checkpoint(checkpoint: str, named: str | None = None) -> ChatTemplate:
    config_file = checkpoints.find_file(checkpoint, checkpoints.CONFIG)
    config = checkpoints.read_json(config_file) if config_file else {}
    file = next(filter(None, (checkpoints.find_file(checkpoint, name) for name in _FILES)), None)
    if file and file.suffix == ".jinja":
        return ChatTemplate(checkpoints.read_text(file), _special_tokens(config))
    if template := _in_config(checkpoints.read_json(file) if file else config):
        return ChatTemplate(template, _special_tokens(config))
    raise ValueError(f"{named or checkpoint} has no chat template")


def _in_config(config: dict[str, Any]) -> str | None:
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {str(one.get("name")): one.get("template") for one in template if isinstance(one, dict)}
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default")
    return template if isinstance(template, str) else None


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}
