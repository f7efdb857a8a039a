"""Fits BACKEND to the vLLM that has loaded the middleware.

`BACKEND=vllm` sends `tool_choice: "none"`, so that calls stay in the text for the guard to parse. Under some
of vLLM's flags this loses the calls, or their grammar. The flags are read from the app's state, so vLLM is
never imported. Anywhere else, the sidecar included, a request is rewritten once vLLM has refused it.
"""

import re
from typing import Any

from starlette.types import Scope

from guardmw.dialects.body import RequestBody
from guardmw.settings import Settings, SettingsError, shadows_all
from guardmw.telemetry import logs

# This may also match inside a schema. Such a request is left to vLLM's parser, which does it no harm.
_STRICT = re.compile(rb'"strict"\s*:\s*true')
_HIDES_TOOLS = "--exclude-tools-when-tool-choice-none hides the tools from the model"


def check_start_up(scope: Scope, settings: Settings) -> None:
    """Warn if vLLM's parser has to stay in charge. Raise a SettingsError if nobody would see the calls."""
    state = _vllm_state(scope)
    if not (state and _rewrites_requests(settings)):
        return
    if settings.backend == "prompt":
        if _has_tool_parser(state) and not _leaves_calls_in_text(state):
            raise SettingsError(
                "with GUARDMW_BACKEND=prompt, vLLM's parser would remove the calls from the text. "
                "Remove --tool-call-parser and --enable-auto-tool-choice"
            )
    elif _has_tool_parser(state):
        if obstacle := _obstacle_to_bypass(state):
            logs.warning(
                "guardmw.backend_ignored",
                detail=f"vLLM goes on parsing, and the guard checks its calls: {obstacle}",
            )
    elif state.args.exclude_tools_when_tool_choice_none:
        raise SettingsError(f"with GUARDMW_BACKEND=vllm, {_HIDES_TOOLS}. Remove that flag")
    elif state.vllm_config.model_config.hf_config.model_type == "gpt_oss":
        raise SettingsError(
            "GUARDMW_BACKEND=vllm cannot get the calls of gpt-oss as text. Unset it, and start vLLM with "
            "--enable-auto-tool-choice --tool-call-parser openai"
        )


def keeps_parsing(scope: Scope, body: RequestBody) -> bool | None:
    """Whether this request must reach vLLM's own parser as the client sent it. None outside vLLM."""
    if not (state := _vllm_state(scope)):
        return None
    if not _has_tool_parser(state):
        return False
    if _obstacle_to_bypass(state):
        return True
    has_grammar = getattr(_parser(state).tool_parser_cls, "structural_tag_model", True)
    return bool(has_grammar and _STRICT.search(body.json("tools")))


def _rewrites_requests(settings: Settings) -> bool:
    parses = settings.backend == "prompt" or any(parser for _, parser in settings.format)
    return bool(settings.enabled and settings.backend and parses and not shadows_all(settings))


def _vllm_state(scope: Scope) -> Any:
    state = getattr(scope.get("app"), "state", None)
    return state if hasattr(state, "vllm_config") and hasattr(state, "args") else None


def _has_tool_parser(state: Any) -> bool:
    return bool(state.args.enable_auto_tool_choice and state.args.tool_call_parser)


def _parser(state: Any) -> Any:
    """The class that joins vLLM's tool and reasoning parsers. None in a release that keeps it elsewhere."""
    return getattr(getattr(state, "online_renderer", None), "parser", None)


def _leaves_calls_in_text(state: Any) -> bool:
    """Some families, such as gpt-oss, have a class of their own, with its own reading of "none"."""
    parser = _parser(state)
    is_plain = getattr(parser, "__name__", None) == "_Parser"
    return is_plain and not getattr(parser.tool_parser_cls, "engine_based_streaming", True)


def _obstacle_to_bypass(state: Any) -> str | None:
    """Why no request may be taken from vLLM's tool parser. One that we cannot tell about stays in charge."""
    if not _leaves_calls_in_text(state):
        return (
            f"--tool-call-parser {state.args.tool_call_parser} cannot be relied on to leave calls in the "
            "text. For the guard to parse, remove that flag and --enable-auto-tool-choice"
        )
    if state.args.exclude_tools_when_tool_choice_none:
        return f"{_HIDES_TOOLS} in a rewritten request. For the guard to parse, remove that flag"
    if getattr(_parser(state), "tool_strict_level", None):
        return "--tool-strict-level needs vLLM's parser. For the guard to parse, remove that flag"
    return None
