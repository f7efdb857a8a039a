"""Every setting, in one dataclass. The environment reader and the settings page derive from it."""

import math
import os
import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from importlib import import_module
from typing import Any, Self, TypeVar, cast

from guardmw import checkpoints
from guardmw.parsers.events import RepairKind
from guardmw.parsers.prompting import PROMPTERS
from guardmw.parsers.registry import find_format
from guardmw.settings import values
from guardmw.settings.file import ConfigFile, parse_config
from guardmw.settings.formats import OF_THE_TOKENIZER, format_of_checkpoint
from guardmw.settings.values import ParserSpec, Reader, count, duration, flag, one_of, size
from guardmw.telemetry import logs
from guardmw.tokens import Tokenizer, TokenizerSpec, load_tokenizer
from guardmw.violations import Reason

PREFIX = "GUARDMW_"
_REASON_COUNT = len(Reason)
# Kubernetes gives each pod such variables for a Service named guardmw, or guardmw-something.
_OF_A_SERVICE = re.compile(r"_(SERVICE_(HOST|PORT\w*)=|PORT_\d+_(TCP|UDP|SCTP)\w*=|PORT=(tcp|udp|sctp)://)")

T = TypeVar("T")


class SettingsError(ValueError):
    """A setting is wrong. The message names the variable and what it accepts."""

    def __init__(self, message: str) -> None:
        super().__init__(values.without_secrets(message))


class _DefaultRepair(frozenset[RepairKind]):
    """REPAIR while nobody has set it. Repair holds calls, so the default follows RELEASE, also in a copy."""


_DEFAULT_REPAIR = _DefaultRepair({RepairKind.SYNTAX, RepairKind.TYPES, RepairKind.NAMES})


def _setting(read: Reader[T], default: object, doc: str) -> T:
    return cast(T, field(default=default, metadata={"read": read, "doc": doc}))


def variable(name: str) -> str:
    return PREFIX + name.upper()


def matches(name: str, pattern: str) -> bool:
    return pattern == "*" or fnmatchcase(name.lower(), pattern.lower())


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a middleware, or one request, is guarded.

    A field takes what its variable would, or the same as a Python value, with None for `off`.
    `Settings()` ignores the environment; `Settings.from_env()` reads it.
    """

    enabled: bool = _setting(flag, "true", "With `false`, everything passes untouched.")
    routes: tuple[tuple[str, str], ...] = _setting(
        values.routes,
        None,
        "Paths to guard or exempt, beyond the standard routes.",
    )
    format: tuple[tuple[str, ParserSpec], ...] = _setting(
        values.parsers_by_model,
        "none",
        "How the model writes calls: a format, `auto`, `package.module:Class`, or a map by model such as "
        "`Qwen*=hermes,*llama*=llama3_json`. `none` guards only calls that the app already structured.",
    )
    reasoning: str = _setting(
        one_of("keep", "split"),
        "keep",
        "`keep` leaves a think block in the text; `split` moves it to the dialect's reasoning field.",
    )
    starts_in_reasoning: bool = _setting(flag, "false", "The prompt already opened the think block.")
    backend: str | None = _setting(
        values.backend,
        None,
        "`prompt` writes the tools into the prompt. `vllm` makes vLLM take tools without its parser.",
    )
    release: str = _setting(
        one_of("call", "reply", "stream"),
        "call",
        "When calls go out: `call`, `reply` or `stream`.",
    )
    ending: str = _setting(
        one_of("auto", "finish", "error"),
        "auto",
        "How a failed reply ends: `auto`, `finish` or `error`.",
    )
    on_unknown: str = _setting(
        one_of("pass", "refuse"),
        "pass",
        "`refuse` ends a reply that the guard cannot read.",
    )
    shadow: frozenset[Reason] = _setting(
        values.reasons, "none", "Trip reasons to log without enforcing them: a list, `none` or `all`."
    )

    # The defaults leave room for healthy replies. Real calls reach 86,000 characters and come in batches of
    # 15, while runaways had 3,451 calls, or 43 identical ones. A reply of 10,000 tokens with
    # `top_logprobs=20` can pass 16 MiB.
    max_tool_call_bytes: tuple[tuple[str, int | None], ...] = _setting(
        values.sizes_by_tool(2**20),
        "1MiB",
        "One call's text in UTF-8. Takes a map by tool.",
    )
    max_tool_calls: int | None = _setting(count, "128", "Calls in one choice.")
    max_depth: int | None = _setting(count, "128", "Nesting in a call's arguments. `{}` is 1.")
    max_event_bytes: int | None = _setting(size, "64MiB", "One SSE event, or one reply that is not streamed.")
    max_request_bytes: int | None = _setting(size, "64MiB", "A JSON request on a guarded route.")
    max_request_tools: int | None = _setting(count, "10000", "Tools that one request declares.")
    max_held_bytes: int | None = _setting(
        size, "256MiB", "The memory that all requests and replies hold together. The largest holder trips."
    )
    max_whitespace_run: int | None = _setting(
        count, "1024", "Whitespace characters in a row in a call, outside its values."
    )
    max_identical_calls: int | None = _setting(count, "16", "Calls in a row with one name and arguments.")
    max_repetition_bytes: int | None = _setting(
        size, "16KiB", "Exactly periodic text, reasoning or arguments: four or more periods of up to 1 KiB."
    )

    # A healthy prefill took 562 s, and a healthy server was silent for 330 s while it buffered a call.
    first_token_timeout: float | None = _setting(duration, "900s", "From the request to the first token.")
    idle_timeout: float | None = _setting(
        duration,
        "600s",
        "Between tokens. A ping is no token, and waiting for the client does not count.",
    )
    total_timeout: float | None = _setting(
        duration, "1h", "The whole reply. The only timer on an app that does not stream."
    )
    send_timeout: float | None = _setting(
        duration, "120s", "One write to a client that stopped reading. The response is aborted."
    )
    parse_timeout: float | None = _setting(
        duration,
        "1s",
        "One parser feed or schema check in a worker.",
    )
    parse_budget: float | None = _setting(duration, "30s", "The time that parsers spend on one reply.")
    heartbeat: float | None = _setting(duration, "15s", "Silence toward the client before a keep-alive.")
    stop_grace: float | None = _setting(
        duration, "10s", "From a trip or a failed write to cancelling the app, background tasks included."
    )

    allow_tools: tuple[str, ...] | None = _setting(values.globs, None, "Only these tools may be called.")
    deny_tools: tuple[str, ...] | None = _setting(values.globs, None, "These tools may never be called.")
    validate_arguments: bool = _setting(flag, "false", "Check each call against its tool's JSON Schema.")
    max_repeated_turns: int | None = _setting(
        count,
        "off",
        "Stop a call that has had the same result this many times running.",
    )
    on_call: Callable[..., Any] | None = _setting(
        values.function, None, "A hook that may allow, deny or change each call: `package.module:function`."
    )
    on_call_timeout: float | None = _setting(
        duration, "30s", "One run of the hook. A timeout denies the call."
    )

    repair: frozenset[RepairKind] = _setting(
        values.repair_kinds,
        _DEFAULT_REPAIR,
        "The kinds of repair, `on` or `off`. Under `RELEASE=stream` the default is `off`.",
    )
    retries: int | None = _setting(
        values.retries,
        "off",
        "How often to ask the model again within one reply.",
    )

    tokenizer: TokenizerSpec | None = _setting(values.tokenizer, None, "The tokenizer for the two budgets.")
    max_prompt_tokens: int | None = _setting(count, "off", "The text of a request's messages and tools.")
    max_completion_tokens: int | None = _setting(count, "off", "Text, reasoning and arguments of one reply.")

    offload: str = _setting(
        one_of("auto", "thread", "process"),
        "auto",
        "`auto` parses single tokens on the event loop and larger pieces in threads. `thread` always uses "
        "threads. `process` moves custom parsers to processes.",
    )
    max_workers: int = _setting(
        values.workers, "4", "The most threads for each kind of work, and parser processes."
    )
    log_arguments: bool = _setting(flag, "false", "Let argument values and error messages into the log.")
    metrics: bool = _setting(flag, "false", "Keep Prometheus metrics. Needs the `metrics` extra.")

    config: str | None = _setting(
        values.path, None, "A TOML file of settings, with a table for each family of models."
    )
    upstream: str | None = _setting(values.upstream, None, "The sidecar's server, as `serve --upstream`.")
    capture_dir: str | None = _setting(values.path, None, "Where to save replies that went wrong.")
    max_capture_bytes: int | None = _setting(
        size, "256MiB", "That folder's size. The oldest captures are deleted first."
    )
    on_trip: Callable[..., Any] | None = _setting(
        values.function, None, "Called for each trip: `package.module:function`."
    )
    settings_for: Callable[..., Any] | None = _setting(
        values.function, None, "Chooses a request's settings: `package.module:function`."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            given = getattr(self, setting.name)
            if isinstance(given, str):
                given = values.clean(given) or setting.default
            if isinstance(given, _DefaultRepair):
                default = _DefaultRepair() if self.release == "stream" else _DEFAULT_REPAIR
                object.__setattr__(self, setting.name, default)
                continue
            try:
                object.__setattr__(self, setting.name, setting.metadata["read"](given))
            except ValueError as error:
                message = f"{variable(setting.name)}={values.quoted(setting.name, given)}: {error}"
                has_secrets = values.without_secrets(message) != message
                raise SettingsError(message) from None if has_secrets else error.__cause__
        if any(parser is OF_THE_TOKENIZER for _, parser in self.format):
            own = _format_of(self.tokenizer)
            rules = tuple(
                (glob, own if parser is OF_THE_TOKENIZER else parser) for glob, parser in self.format
            )
            object.__setattr__(self, "format", rules)
        for budget in ("max_prompt_tokens", "max_completion_tokens"):
            if getattr(self, budget) and not self.tokenizer:
                raise SettingsError(f"{variable(budget)} needs {variable('tokenizer')} to count with")
        for _, parser in self.format:
            if self.backend == "prompt" and parser and parser not in PROMPTERS:
                names = ", ".join(prompter.name for prompter in PROMPTERS.values())
                raise SettingsError(
                    f"{variable('backend')}=prompt needs {variable('format')} to be one of {names}"
                )
            if self.offload == "process" and isinstance(parser, type) and not _is_importable(parser):
                raise SettingsError(
                    f"{variable('offload')}=process needs {parser.__qualname__} at the top level of a module "
                    "that another process can import"
                )
        if self.validate_arguments:
            try:
                import_module("jsonschema_rs")
            except ImportError:
                advice = "validating arguments needs the schema extra: pip install 'guardmw[schema]'"
                raise SettingsError(f"{variable('validate_arguments')}: {advice}") from None

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """Read the `GUARDMW_` variables, and the top of the file that CONFIG names.

        A keyword wins over its variable, and that over the file. Denied tools add up.
        """
        return cls(**Sources.read(os.environ, overrides).merged(overrides))


NAMES = tuple(setting.name for setting in fields(Settings))
_READERS = {setting.name: setting.metadata["read"] for setting in fields(Settings)}


def spell(name: str, value: Any) -> str:
    return values.spell(_READERS[name], value)


@dataclass(frozen=True)
class Sources:
    """What the environment and the file say, as plain values."""

    variables: dict[str, str]  # by the names of their fields
    path: str | None
    file: ConfigFile

    @classmethod
    def read(cls, environment: Mapping[str, str], keywords: Mapping[str, Any] | None = None) -> Self:
        """Of the `keywords`, only `config` matters here. Raises SettingsError."""
        variables = {name: environment[key] for name, key in find_variables(environment).items()}
        try:
            path = values.path((variables | _without_empty(keywords or {})).get("config"))
            text = checkpoints.read_text(checkpoints.local_path(path)) if path else ""
        except ValueError as error:
            raise SettingsError(f"{variable('config')}: {error}") from None
        try:
            return cls(variables, path, parse_config(text, _READERS))
        except ValueError as error:
            raise SettingsError(f"{path}: {error}") from None

    def merged(self, keywords: Mapping[str, Any], profile: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The strongest source of each setting wins, but no source lifts another's denials."""
        for name in keywords.keys() - NAMES:
            raise SettingsError(f"there is no setting {name}{values.did_you_mean(name, NAMES)}")
        layers: list[Mapping[str, Any]]
        layers = [self.file.top, self.variables, _without_empty(keywords), profile or {}]
        denials = [Settings(deny_tools=layer["deny_tools"]) for layer in layers if "deny_tools" in layer]
        merged = {name: value for layer in layers for name, value in layer.items()}
        return merged | {"deny_tools": _denied_by_any(*denials)}


def _denied_by_any(*settings: Settings) -> tuple[str, ...] | None:
    return tuple(dict.fromkeys(glob for one in settings for glob in one.deny_tools or ())) or None


def _without_empty(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if not _is_empty(value)}


def _format_of(tokenizer: object) -> ParserSpec:
    try:
        if not isinstance(tokenizer, str) or tokenizer.startswith("tiktoken:"):
            raise ValueError(
                f"name the checkpoint, as in hf:FOLDER or hf:REPO, or in {variable('tokenizer')}"
            )
        return format_of_checkpoint(tokenizer)
    except ValueError as error:
        raise SettingsError(f"{variable('format')}=hf: {error}") from None


def _is_importable(parser: type) -> bool:
    return parser.__module__ != "__main__" and "<locals>" not in parser.__qualname__


def _is_empty(value: object) -> bool:
    return isinstance(value, str) and not values.clean(value)


def find_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variable of each field that has one set. An unknown `GUARDMW_` name gets a warning."""
    found = {}
    for key in sorted(environment, reverse=True):  # so that the upper-case spelling wins
        if key.upper().startswith(PREFIX) and not _OF_A_SERVICE.search(f"{key}={environment[key]}"):
            name = key[len(PREFIX) :].strip().lower()
            if name not in NAMES:
                hint = values.did_you_mean(key.upper(), map(variable, NAMES))
                logs.warning("guardmw.unknown_setting", detail=f"{key} is not a setting{hint}")
            elif not _is_empty(environment[key]):
                found[name] = key
    return found


def format_given(settings: Settings, model: str | None) -> ParserSpec:
    return next((parser for pattern, parser in settings.format if matches(model or "", pattern)), None)


def parser_for(settings: Settings, model: str | None) -> ParserSpec:
    return format_given(settings, model) or (find_format("hermes") if settings.backend == "prompt" else None)


def tokenizer_for(settings: Settings) -> Tokenizer | None:
    """Load the tokenizer, which blocks the first time."""
    try:
        return load_tokenizer(settings.tokenizer) if settings.tokenizer else None
    except ValueError as error:
        raise SettingsError(f"{variable('tokenizer')}: {error}") from None


def with_hook(settings: Settings, on_call: Callable[..., Any] | None) -> Settings:
    return _replace(settings, on_call=on_call)


def with_policy_of(base: Settings, chosen: Settings) -> Settings:
    """What `settings_for` chose, with the denials of `base`, and its allowed tools and hook unless replaced.

    Otherwise a `Settings(...)` that was built to change one limit would switch the policy off.
    """
    return _replace(
        chosen,
        deny_tools=_denied_by_any(base, chosen),
        allow_tools=base.allow_tools if chosen.allow_tools is None else chosen.allow_tools,
        on_call=base.on_call if chosen.on_call is None else chosen.on_call,
    )


def with_denials_of(other: Settings, settings: Settings) -> Settings:
    return _replace(settings, deny_tools=_denied_by_any(settings, other))


def _replace(settings: Settings, **changes: Any) -> Settings:
    """As `dataclasses.replace`, without reading every value again."""
    changed = copy(settings)
    vars(changed).update(changes)
    return changed


def or_infinity(limit: float | None) -> float:
    return math.inf if limit is None else limit


def shadows_all(settings: Settings) -> bool:
    return len(settings.shadow) == _REASON_COUNT
