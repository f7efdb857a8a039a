"""The traffic benchmark reads files as people save them, and sees each kind of harm."""

import asyncio
import codecs
import gzip
import json
import logging
import re
from contextlib import nullcontext

import pytest

from benchmarks.tables import Tables
from benchmarks.traffic.__main__ import main
from benchmarks.traffic.exchanges import BadFile, load, parse
from benchmarks.traffic.harm import examine
from benchmarks.traffic.player import Player
from guardmw import GuardMiddleware
from guardmw.testing import Call, OutOfTokens, ScriptedModel, Think

CHAT = "/v1/chat/completions"
PATHS = [CHAT, "/v1/messages", "/v1/responses"]
TOOLS = [{"type": "function", "function": {"name": "moor", "parameters": {"type": "object"}}}]
MOOR = Call("moor", {"berth": "seven"})
RAW_MOOR = '<tool_call>{"name": "moor", "arguments": {"berth": "seven"}}</tool_call>'

every_path = pytest.mark.parametrize("path", PATHS)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


def row(*steps, path=CHAT, stream=True):
    """A line of a file, with the scripted model's reply."""
    request = {"model": "m", "stream": stream, "max_tokens": 9, "messages": [], "input": "", "tools": TOOLS}
    asked = parse({"path": path, "request": request, "response": ""}, "", "")
    model = Player(lambda app: ScriptedModel(*steps, token_size=40))
    reply = asyncio.run(model.outcome(asked, []))
    assert reply.status == 200
    return {"path": path, "request": request, "response": reply.body.decode()}


def kinds(line, middleware):
    findings = asyncio.run(examine(Player(middleware), parse(line, "a line", "a provider")))
    return {finding.kind for finding in findings}


def changing(change):
    """A faulty guard that passes each message through `change`."""
    return lambda app: lambda scope, receive, send: app(scope, receive, lambda message: send(change(message)))


def replacing(old, new):
    return changing(lambda message: message | {"body": message.get("body", b"").replace(old, new)})


@pytest.fixture
def command(tmp_path, capsys):
    def run(*lines, flags=()):
        file = tmp_path / "mine.jsonl"
        file.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return main([str(file), *flags]), "".join(capsys.readouterr())

    return run


@every_path
@streamed_or_not
@pytest.mark.parametrize("steps", [["Fair winds."], [Think("Which?"), "Fair winds.", MOOR, MOOR]])
def test_a_healthy_exchange_has_no_findings(path, stream, steps):
    assert kinds(row(*steps, path=path, stream=stream), GuardMiddleware) == set()


@every_path
@streamed_or_not
@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (b"seven", b"eight", "calls"),
        (b'"moor"', b'"sail"', "calls"),
        (b"Fair", b"Foul", "text"),
        (b"Which", b"Where", "text"),
    ],
)
def test_a_change_beside_a_call_is_harm(path, stream, old, new, kind):
    line = row(Think("Which?"), "Fair winds.", MOOR, path=path, stream=stream)
    assert kinds(line, replacing(old, new)) == {kind}


@pytest.mark.parametrize(
    ("path", "old", "new", "kind"),
    [
        (CHAT, b'"id":"call', b'"id":"other', "calls"),
        (CHAT, b'"type":"function",', b"", "calls"),
        (CHAT, b'"finish_reason":"tool_calls"', b'"finish_reason":"length"', "ending"),
        (CHAT, b"[DONE]", b'{"error":{"message":"no"}}', "ending"),
        ("/v1/messages", b'"output_tokens":', b'"output_tokens":9', "ending"),
        ("/v1/messages", b'"type":"text",', b'"type":"other",', "calls"),
    ],
)
def test_a_changed_id_member_order_or_ending_is_harm(path, old, new, kind):
    assert kinds(row("Fair winds.", MOOR, path=path), replacing(old, new)) == {kind}


def test_other_spacing_is_harm_only_without_a_call():
    def respace(message):
        return message | {"body": message.get("body", b"").replace(b'"model":', b'"model": ')}

    def buffered(app):
        async def guard(scope, receive, send):
            messages = []

            async def keep(message):
                messages.append(message)

            await app(scope, receive, keep)
            await send(messages[0])
            await send(respace(messages[-1] | {"body": b"".join(m["body"] for m in messages[1:])}))

        return guard

    assert kinds(row("Fair winds."), buffered) == {"bytes"}
    assert kinds(row(MOOR), buffered) == set()
    assert kinds(row(MOOR), changing(respace)) == {"chunking"}  # it misses a key that a slice divides


def test_a_changed_status_is_harm():
    assert kinds(row("Fair winds."), changing(lambda message: message | {"status": 502})) == {"status"}


def test_a_log_record_alone_is_harm():
    def noisy(message):
        logging.getLogger("guardmw").warning("guardmw.anything")
        return message

    assert kinds(row("Fair winds."), changing(noisy)) == {"record"}


def test_an_exception_is_harm():
    assert kinds(row("Fair winds."), changing(lambda message: 1 / 0)) == {"crash"}


@every_path
@streamed_or_not
def test_a_recording_that_was_cut_inside_a_call_is_listed_apart(path, stream):
    line = row(Call("moor", '{"berth": "sev'), OutOfTokens(), path=path, stream=stream)
    assert kinds(line, GuardMiddleware) == {"cut"}


def test_the_users_own_settings_apply(command, monkeypatch):
    line = row(MOOR) | {"id": "harbour-1"}
    assert command(line, flags=["--no-cost"]) == (0, "Harm: 0 of 1 exchanges\n\n")
    monkeypatch.setenv("GUARDMW_DENY_TOOLS", "moor")
    status, output = command(line)
    assert status == 1
    assert "mine.jsonl:1 harbour-1: guardmw.trip reason='tool_denied'" in output
    monkeypatch.setenv("GUARDMW_MAX_DEPTH", "deep")
    status, output = command(line)
    assert (status, "GUARDMW_MAX_DEPTH" in output) == (2, True)


def test_calls_that_a_format_finds_in_text_are_not_harm(command, monkeypatch):
    monkeypatch.setenv("GUARDMW_FORMAT", "hermes")
    status, output = command(row("Fair winds. ", RAW_MOOR), row(RAW_MOOR[:-20], OutOfTokens()))
    assert status == 0
    assert "mine.jsonl:1: calls to moor" in output
    assert "mine.jsonl:2: guardmw.trip reason='incomplete_call'" in output


def test_a_run_in_which_nothing_is_guarded_fails(command, monkeypatch):
    monkeypatch.setenv("GUARDMW_ENABLED", "false")
    status, output = command(row("Fair winds."))
    assert (status, "No exchange was guarded" in output) == (1, True)


def test_without_a_file_it_plays_the_captures(capsys):
    assert main([]) == 0
    output = capsys.readouterr().out
    assert "the project's own captures" in output
    assert "| captures chat | 5 |" in output


@pytest.mark.parametrize(
    ("figure", "target", "cell", "fails"),
    [
        (0.75, 0.65, "**0.75**", True),
        (0.7, 0.65, "**0.70**", False),
        (0.65, 0.65, "0.65", False),
        (9, None, "9.00", False),
    ],
)
def test_only_a_miss_beyond_noise_fails_a_benchmark(figure, target, cell, fails):
    with pytest.raises(SystemExit, match="missed") if fails else nullcontext(), Tables() as tables:
        assert tables.judged(figure, target)[0] == cell


LINE = {"id": "é", "path": CHAT, "request": {"model": "m"}, "response": 'data: {"a": "\u2028"}\n\n'}
TEXT = json.dumps(LINE, ensure_ascii=False) + "\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode()),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n \r\n").encode(),
        json.dumps(LINE | {"request": '{"model": "m"}'}).encode(),
        json.dumps(
            LINE | {"path": f"http://127.0.0.1{CHAT}?v=1", "status": "200", "provider": None}
        ).encode(),
    ],
    ids=["plain", "gzip", "bom", "utf-16", "crlf and blank lines", "request as a string", "loose values"],
)
def test_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "mine").write_bytes(saved)
    [exchange] = load(tmp_path / "mine")
    assert vars(exchange) == {
        "name": "mine:1 é",
        "provider": "mine",
        "path": CHAT,
        "request": b'{"model": "m"}',
        "status": 200,
        "content_type": "text/event-stream",
        "response": LINE["response"].encode(),
    }


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (TEXT[:30].encode(), "not JSON at column"),
        (b"[]", "expected one JSON object"),
        (b'{"path": "/", "request": {}}', "no 'response'"),
        (json.dumps(LINE | {"request": "{'a': 1}"}).encode(), "'request' is a string that does not hold"),
        (json.dumps(LINE | {"response": ["data: 1"]}).encode(), "'response' must be the body"),
        (json.dumps(LINE | {"status": "OK"}).encode(), "'status' must be"),
        (b'{"id": "\xe9"}', "not utf-8 text"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, bad, cause):
    (tmp_path / "mine").write_bytes(TEXT.encode() + b"\n" + bad)
    with pytest.raises(BadFile, match=f"mine, line 3: {cause}"):
        load(tmp_path / "mine")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [(None, "No such file"), (b"\n", "no exchanges"), (gzip.compress(TEXT.encode())[:-9], "damaged gzip")],
    ids=["missing", "empty", "cut gzip"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, capsys, saved, cause):
    if saved:
        (tmp_path / "mine").write_bytes(saved)
    assert main([str(tmp_path / "mine")]) == 2
    assert re.search(f"mine: .*{cause}", capsys.readouterr().err)
