"""The rarer flags beside `BACKEND=vllm`, on an app that has only the state of vLLM's."""

from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from guardmw import GuardMiddleware, SettingsError

NO_PARSER = {"tool_parser": None}


async def echo_tool_choice(request):
    return JSONResponse({}, headers={"x-tool-choice": (await request.json()).get("tool_choice", "auto")})


def app_like_vllm(
    tool_parser="hermes",
    joined_by="_Parser",
    grammar="hermes",
    strict_level=None,
    excludes_tools=False,
    model_type="llama",
    **settings,
):
    app = Starlette(routes=[Route("/v1/chat/completions", echo_tool_choice, methods=["POST"])])
    app.add_middleware(GuardMiddleware, **{"backend": "vllm", "format": "hermes", **settings})
    app.state.args = SimpleNamespace(
        enable_auto_tool_choice=bool(tool_parser),
        tool_call_parser=tool_parser,
        exclude_tools_when_tool_choice_none=excludes_tools,
    )
    model_config = SimpleNamespace(hf_config=SimpleNamespace(model_type=model_type))
    app.state.vllm_config = SimpleNamespace(model_config=model_config)
    if tool_parser and joined_by:
        members = {
            "tool_parser_cls": SimpleNamespace(engine_based_streaming=False, structural_tag_model=grammar),
            "tool_strict_level": strict_level,
        }
        app.state.online_renderer = SimpleNamespace(parser=type(joined_by, (), members))
    return app


def tool_choice_sent(app, strict=False):
    tools = [{"type": "function", "function": {"name": "tides", "strict": strict}}]
    with TestClient(app) as client:
        reply = client.post("/v1/chat/completions", json={"model": "m", "messages": [], "tools": tools})
    return reply.headers["x-tool-choice"]


@pytest.mark.parametrize(
    ("state", "flag"),
    [
        ({"tool_parser": "openai", "joined_by": "HarmonyParser"}, "--tool-call-parser openai"),
        ({"joined_by": None}, "--tool-call-parser hermes"),  # another release
        ({"excludes_tools": True}, "--exclude-tools-when-tool-choice-none"),
        ({"strict_level": 1}, "--tool-strict-level"),
    ],
)
def test_vllm_goes_on_parsing(state, flag, records):
    assert tool_choice_sent(app_like_vllm(**state)) == "auto"
    [record] = records("guardmw.backend_ignored")
    assert flag in record.detail


@pytest.mark.parametrize(("state", "sent"), [({}, "auto"), ({"grammar": None}, "none"), (NO_PARSER, "none")])
def test_a_strict_tool_is_left_to_vllm_only_for_a_grammar(state, sent):
    assert tool_choice_sent(app_like_vllm(**state), strict=True) == sent


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({**NO_PARSER, "model_type": "gpt_oss"}, "--tool-call-parser openai"),
        ({"joined_by": "HarmonyParser", "backend": "prompt", "format": None}, "Remove --tool-call-parser"),
    ],
)
async def test_a_server_that_would_lose_the_calls_does_not_start(state, advice):
    sent = []

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message)

    with pytest.raises(SettingsError):
        await app_like_vllm(**state)({"type": "lifespan"}, receive, send)
    [message] = sent
    assert message["type"] == "lifespan.startup.failed" and advice in message["message"]


@pytest.mark.parametrize(
    "settings", [{"backend": None}, {"format": None}, {"shadow": "all"}, {"enabled": False}]
)
def test_no_flag_matters_if_no_request_is_rewritten(settings):
    assert tool_choice_sent(app_like_vllm(**NO_PARSER, excludes_tools=True, **settings)) == "auto"
