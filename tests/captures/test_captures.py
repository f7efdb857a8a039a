"""CAPTURE_DIR: what is saved, that it replays, and that saving never harms a reply."""

import errno
import json
import os
import stat

import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider

from guardmw import GuardMiddleware, SettingsError
from guardmw.cli import main
from guardmw.testing import Arguments, Call, OutOfTokens, RunAway, ScriptedModel, Stall
from tests.harness import DATA, DONE, Exchange, chat_request, chunk, guard, hermes, piece, sending, tool
from tests.servers import serve, wait_until

RM = ScriptedModel(Call("rm", {}))
PROMPT = [{"role": "user", "content": "a secret"}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
REQUESTS = {
    "/v1/chat/completions": {"messages": PROMPT, "tools": [tool("rm", **SCHEMA)]},
    "/v1/responses": {"input": PROMPT, "tools": [{"type": "function", "name": "rm", "parameters": SCHEMA}]},
    "/v1/messages": {
        "messages": PROMPT,
        "system": "a secret",
        "tools": [{"name": "rm", "input_schema": SCHEMA}],
    },
    "/api/chat": {"messages": PROMPT, "tools": [tool("rm", **SCHEMA)]},
    "/models/m:streamGenerateContent": {
        "contents": [{"parts": [{"text": "a secret"}]}],
        "tools": [{"functionDeclarations": [{"name": "rm", "parametersJsonSchema": SCHEMA}]}],
    },
}
TRIPS = {
    "tool_denied": ([Call("ls", {})], {"allow_tools": "declared"}),
    "schema": ([Call("rm", {"n": "x"})], {"validate_arguments": "true"}),
    "tool_call_bytes": ([hermes("rm", {"n": "x" * 99})], {"format": "hermes", "max_tool_call_bytes": "50"}),
    "incomplete_call": (['<tool_call>{"name": "rm", "arguments": {', OutOfTokens()], {"format": "hermes"}),
}


@pytest.fixture
def replay(capsys):
    def replay(*paths):
        capsys.readouterr()
        main(["replay", "--json", *map(str, paths)])
        return json.loads(capsys.readouterr().out)

    return replay


@pytest.fixture
def set_variables(monkeypatch):
    def set_variables(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"GUARDMW_{name.upper()}", str(value))

    return set_variables


@pytest.fixture
def tracer(monkeypatch):
    """It has no exporter, so nothing leaves the process."""
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    return TracerProvider(shutdown_on_exit=False).get_tracer("test")


def facts(trip):
    trip = trip if isinstance(trip, dict) else vars(trip)
    return [trip[name] for name in ("reason", "limit", "seen", "tool")]


def with_id(request_id):
    headers = ((b"content-type", b"application/json"), (b"x-request-id", request_id.encode()))
    return Exchange(request_headers=(*headers, (b"authorization", b"Bearer a secret")))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("reason", TRIPS)
def test_a_captured_trip_replays_to_the_same_trip(reason, path, stream, tmp_path, replay, set_variables):
    steps, settings = TRIPS[reason]
    set_variables(**settings, capture_dir=tmp_path)
    request = {"model": "m", "stream": stream, **REQUESTS[path]}
    exchange = Exchange(request, path if stream else path.replace("streamG", "g"))
    (trip,) = guard(ScriptedModel(*steps), exchange).trips
    assert names(tmp_path) == [f"{trip.request_id}.json", f"{trip.request_id}.sse"]
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())
    (result,) = replay(*tmp_path.iterdir())
    assert trip.reason == reason
    assert [facts(replayed) for replayed in result["trips"]] == [facts(trip)]


RESPONSES_TOOL = {"type": "function", "name": "rm", "parameters": SCHEMA}
ADDITION = {"type": "tool_addition", "tool": {"definition": {"name": "rm", "input_schema": SCHEMA}}}
MCP = {"type": "mcp", "server_label": "wiki", "authorization": "a secret", "headers": {"key": "a secret"}}


@pytest.mark.parametrize(
    ("path", "members"),
    [
        (
            "/responses",
            {"prompt": {"id": "p", "variables": {"q": "a secret"}}, "tools": [MCP, RESPONSES_TOOL]},
        ),
        ("/responses", {"input": [*PROMPT, {"type": "additional_tools", "tools": [MCP, RESPONSES_TOOL]}]}),
        (
            "/responses",
            {"input": [{"type": "configuration_update", "tools": {"add": [MCP, RESPONSES_TOOL]}}]},
        ),
        ("/messages", {"messages": [*PROMPT, {"role": "system", "content": [ADDITION]}]}),
        (
            "/models/m:streamGenerateContent",
            {
                "contents": [],
                "generationConfig": {"responseSchema": {"description": "a secret"}},
                "tools": [{"mcpServers": [MCP]}, *REQUESTS["/models/m:streamGenerateContent"]["tools"]],
            },
        ),
    ],
)
def test_a_saved_request_has_all_its_tools_and_no_secret(path, members, tmp_path, replay, set_variables):
    set_variables(validate_arguments="true", capture_dir=tmp_path)
    request = {"model": "m", "stream": True, **members}
    assert guard(ScriptedModel(Call("rm", {"n": "x"})), Exchange(request, path)).reasons == ["schema"]
    assert b"secret" not in next(tmp_path.glob("*.json")).read_bytes()
    assert [trip["reason"] for trip in replay(*tmp_path.iterdir())[0]["trips"]] == ["schema"]


@pytest.mark.parametrize(
    ("app", "reason"),
    [
        (ScriptedModel(hermes("rm", {}), RunAway("la ")), "repetition"),
        (sending(b'data: {"other": 1}\n\n'), "unknown_reply"),
    ],
)
def test_a_replay_guesses_nothing_that_the_capture_says(app, reason, tmp_path, replay, set_variables):
    set_variables(format="hermes", deny_tools="rm", shadow="none", on_unknown="refuse", capture_dir=tmp_path)
    assert guard(app, chat_request(tools=[])).reasons == [reason]
    assert [trip["reason"] for trip in replay(*tmp_path.iterdir())[0]["trips"]] == [reason]


@pytest.mark.parametrize("path", list(REQUESTS)[:3])
@pytest.mark.parametrize("call", [Call, hermes])
@pytest.mark.parametrize(("name", "quote", "kind"), [("rm", "'", "syntax"), ("RM", '"', "names")])
def test_a_capture_shows_what_repair_would_have_done(
    path, call, name, quote, kind, tmp_path, replay, set_variables
):
    """The fault shows at the call's start, and the rest of the call is still recorded."""
    arguments = {"path": "/srv/app/cache/of/last/week", "n": 12}
    set_variables(format="hermes", allow_tools="declared", repair="off", capture_dir=tmp_path)
    tools = [
        *REQUESTS[path]["tools"],
        json.loads(json.dumps(REQUESTS[path]["tools"][0]).replace('"rm"', '"ls"')),
    ]
    request = {"model": "m", "stream": True, **REQUESTS[path], "tools": tools}
    model = ScriptedModel(call(name, json.dumps(arguments).replace('"', quote)))
    (trip,) = guard(model, Exchange(request, path)).trips
    (as_it_was,) = replay(*tmp_path.iterdir())
    assert [facts(replayed) for replayed in as_it_was["trips"]] == [facts(trip)]
    assert (as_it_was["calls"], len(as_it_was["stand_ins"])) == ([], 1)
    set_variables(repair="on")
    (result,) = replay(*tmp_path.iterdir())
    assert [(call["name"], json.loads(call["arguments"])) for call in result["calls"]] == [("rm", arguments)]
    assert (result["repairs"], result["trips"]) == ([{"tool": "rm", "kind": kind}], [])


@pytest.mark.parametrize(
    "members", [{}, {"tool_choice": {"type": "function", "function": {"name": "rm"}}}, {"n": 2}]
)
def test_a_replay_hands_back_only_what_the_server_did(members, tmp_path, replay):
    app = sending(piece('{"n": ]', "rm"), chunk("tool_calls"), DONE)
    live = guard(app, chat_request(**members), capture_dir=tmp_path).chat.calls
    (result,) = replay(*tmp_path.iterdir())
    assert [call["name"] for call in result["stand_ins"]] == [name for name, _ in live]
    assert len(live) == (not members)


def test_a_call_that_was_lost_without_a_trip_is_captured(tmp_path, replay):
    guard(ScriptedModel(hermes("rm", {})), capture_dir=tmp_path)
    [request] = tmp_path.glob("*.json")
    assert json.loads(request.read_text())["guardmw"]["reason"] == "unparsed_call"
    assert replay(request.with_suffix(".sse"))[0]["looks_like"] == "hermes"


def test_a_timeout_replays_as_it_was_recorded(tmp_path, replay):
    (trip,) = guard(ScriptedModel("Hi", Stall()), idle_timeout="50ms", capture_dir=tmp_path).trips
    (result,) = replay(*tmp_path.iterdir())
    assert [facts(replayed) for replayed in result["trips"]] == [facts(trip)]


def test_a_replay_gets_the_profile_of_the_requests_model(tmp_path, replay, set_variables):
    (config := tmp_path / "guardmw.toml").write_text('[models."alias"]\ndeny_tools = "rm"')
    set_variables(config=config, capture_dir=tmp_path / "captures")
    guard(sending(piece("{}", "rm"), chunk("tool_calls"), DONE), chat_request(model="alias"))
    assert replay(*tmp_path.glob("captures/*"))[0]["trips"][0]["reason"] == "tool_denied"


def test_a_stored_capture_still_opens(replay, set_variables):
    """Users keep such files. Never edit these: add others."""
    set_variables(format="hermes")
    (result,) = replay(DATA / "stored" / "capture-1.sse")
    assert (result["model"], result["tools"], result["calls"][0]["name"]) == ("m", ["rm", "ls"], "ls")
    assert [(trip["reason"], trip["limit"], trip["tool"]) for trip in result["trips"]] == [
        ("idle_timeout", 0.05, "rm")
    ]
    assert [json.loads(call["arguments"]) for call in result["calls"]] == [{"path": "/srv"}]
    assert result["trips"][0]["arguments"] == '{"path": "/srv/a'  # the file's last event
    assert (result["ending"], result["stand_ins"]) == ("error", [])


def test_one_id_joins_the_error_the_log_the_span_and_the_capture(tmp_path, records, tracer):
    guarded, spans = GuardMiddleware(RM, deny_tools="rm", capture_dir=tmp_path), []

    async def traced(scope, receive, send):
        with tracer.start_as_current_span("request") as span:
            await guarded(scope, receive, send)
        spans.append(span)

    with (
        serve(traced, lifespan="off") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        with pytest.raises(openai.APIError) as caught:
            list(client.chat.completions.create(model="m", messages=PROMPT, stream=True))
        (event,) = wait_until(lambda: spans)[0].events
    request_id = records()[0].request_id
    assert request_id in str(caught.value)
    assert (event.name, event.attributes["request_id"]) == ("guardmw.trip", request_id)
    assert names(tmp_path) == [f"{request_id}.json", f"{request_id}.sse"]


def test_repairs_and_retries_are_events_on_the_span(tracer):
    attempts = iter([Call("rm", {}), Call("ls", "{'a': 1}")])
    with tracer.start_as_current_span("request") as span:
        guard(ScriptedModel(lambda _: [next(attempts)]), deny_tools="rm", retries=1, repair="on")
    assert [event.name for event in span.events] == ["guardmw.retry", "guardmw.repaired"]


def test_the_id_is_the_servers_own_if_the_client_gave_none(tmp_path):
    app = sending(piece("{}", "rm"), chunk("tool_calls"), DONE, headers=[(b"x-request-id", b"servers")])
    assert guard(app, deny_tools="rm", capture_dir=tmp_path).trips[0].request_id == "servers"
    assert guard(app, with_id("clients"), deny_tools="rm").trips[0].request_id == "clients"
    assert names(tmp_path) == ["servers.json", "servers.sse"]


def test_it_holds_the_apps_own_bytes_for_the_owner_alone(tmp_path):
    chunks = [chunk(content=f"{number} ") for number in range(2000)] + [piece("{}", "rm")]
    guard(sending(*chunks), with_id("a"), deny_tools="rm", capture_dir=(folder := tmp_path / "new"))
    assert (folder / "a.sse").read_bytes() == b"".join(chunks)
    assert b"secret" not in (folder / "a.json").read_bytes()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600, 0o600]


def test_the_prompt_is_kept_with_log_arguments(tmp_path):
    guard(RM, with_id("a"), deny_tools="rm", log_arguments=True, capture_dir=tmp_path)
    saved = json.loads((tmp_path / "a.json").read_text())
    assert saved.pop("guardmw")["reason"] == "tool_denied"
    assert saved == chat_request()


def test_a_healthy_reply_leaves_nothing(tmp_path):
    assert guard(RM, capture_dir=tmp_path).chat.calls == [("rm", {})]
    assert names(tmp_path) == []


def test_a_malformed_call_and_each_failed_attempt_are_saved(tmp_path):
    attempts = iter([Call("rm", {}), hermes("ls", "{]"), Call("ls", {})])
    model = ScriptedModel(lambda _: [next(attempts)])
    result = guard(model, with_id("a"), format="hermes", deny_tools="rm", retries=2, capture_dir=tmp_path)
    assert result.chat.calls == [("ls", {})]
    saved = [json.loads((tmp_path / name).read_text())["guardmw"] for name in ("a.json", "a.2.json")]
    assert [(one["attempt"], one["reason"]) for one in saved] == [(1, "tool_denied"), (2, "malformed_call")]
    assert len(names(tmp_path)) == 4


def test_a_later_attempt_that_never_began_is_not_blamed(tmp_path):
    apps = [RM, sending(b": ping\n\n")]

    async def app(*arguments):
        await apps.pop(0)(*arguments)

    guard(app, with_id("a"), deny_tools="rm", retries=1, capture_dir=tmp_path)
    assert names(tmp_path) == ["a.json", "a.sse"]


@pytest.mark.parametrize("request_id", ["../outside", "..", "-rf", "x" * 999, "a.json"])
def test_no_id_chooses_a_path(request_id, tmp_path):
    for _ in range(2):
        guard(RM, with_id(request_id), deny_tools="rm", capture_dir=tmp_path / "captures")
    assert names(tmp_path) == ["captures"]
    assert [name[0] not in ".-" for name in names(tmp_path / "captures")] == [True] * 4


def test_the_oldest_captures_make_room_and_other_files_stay(tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    guard(RM, with_id("a"), deny_tools="rm", capture_dir=tmp_path)
    limit = sum(path.stat().st_size for path in tmp_path.iterdir()) * 5 // 2
    for age, request_id in enumerate("abc"):
        os.utime(tmp_path / f"{request_id}.json", (age, age))
        guard(
            RM,
            with_id(chr(ord(request_id) + 1)),
            deny_tools="rm",
            capture_dir=tmp_path,
            max_capture_bytes=limit,
        )
    assert names(tmp_path) == ["c.json", "c.sse", "d.json", "d.sse", "notes.json"]


def test_a_capture_that_can_never_fit_deletes_nothing(tmp_path, records):
    guard(RM, with_id("a"), deny_tools="rm", capture_dir=tmp_path)
    model = ScriptedModel(Call("rm", '{"a": "'), RunAway(Arguments("0123")))
    guard(model, max_tool_call_bytes=999, capture_dir=tmp_path, max_capture_bytes=9999)
    assert names(tmp_path) == ["a.json", "a.sse"]
    assert "MAX_CAPTURE_BYTES" in records("guardmw.capture_failed")[0].detail


def test_a_full_disk_harms_no_reply_and_leaves_no_half(tmp_path, records, monkeypatch):
    def pieces_until_full(self):
        yield b"data: "
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("guardmw.runtime.captures.capture.Recording.pieces", pieces_until_full)
    result = guard(RM, deny_tools="rm", capture_dir=tmp_path)
    assert (result.complete, result.error, result.chat.error["code"]) == (True, None, "tool_denied")
    assert names(tmp_path) == []
    assert records("guardmw.capture_failed")[0].detail == os.strerror(errno.ENOSPC)


def test_a_folder_that_cannot_be_made_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=r"GUARDMW_CAPTURE_DIR: .*file is not a folder"):
        GuardMiddleware(RM, capture_dir=tmp_path / "file" / "captures")
