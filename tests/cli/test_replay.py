import gzip
import io
import json
import os
import random
import subprocess
import sys
import threading
import tracemalloc
import unicodedata
from pathlib import Path

import anyio
import pytest
from starlette.testclient import TestClient

from guardmw import Arguments, CallEnd, CallStart
from guardmw.cli import main
from guardmw.cli.replay import saved
from guardmw.testing import Call, Drop, OutOfTokens, ScriptedModel
from tests.reliability.streams import OF_FRONT_ENDS, WITH_WHOLE_CALLS, perform, request_in

CAPTURES = Path(__file__).parents[1] / "data" / "captures"
PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
WEATHER = [("get_weather", {"city": "Zürich"})]
TOOLS = [{"name": "write", "input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}]
TAGGED = (
    "Here.\n<tool_call>\n<function=write>\n<parameter=text>\none\n\ntwö\n</parameter>\n"
    "<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>\n"
)


def hermes(name, arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def record(dialect, *steps, stream=True, token_size=4):
    """What the scripted model sends, with no guard."""
    model = ScriptedModel(*steps, token_size=token_size)
    request = {"model": "Qwen3", "stream": stream}
    if not stream:
        with TestClient(model) as client:
            return client.post(PATHS.get(dialect, "/completions"), json=request).content

    async def collect():
        return b"".join([event async for event in model.events(request, PATHS.get(dialect, "/completions"))])

    return anyio.run(collect)


def calls(result):
    return [(call["name"], json.loads(call["arguments"])) for call in result["calls"]]


def trips(result):
    return [(trip["reason"], trip["enforced"]) for trip in result["trips"]]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `guardmw replay` in an empty directory. Keywords are settings; FORMAT defaults to `auto`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    inherited = dict(os.environ)

    def run(*argv, **settings):
        variables = {f"GUARDMW_{name.upper()}": str(value) for name, value in settings.items()}
        monkeypatch.setattr(
            os, "environ", inherited | {"COLUMNS": "120", "GUARDMW_FORMAT": "auto"} | variables
        )
        return main(["replay", *map(str, argv)]), *capsys.readouterr()

    return run


@pytest.fixture
def replay(command):
    def run(content, *argv, request=None, status=0, **settings):
        Path("reply").write_bytes(content if isinstance(content, bytes) else content.encode())
        if request is not None:
            Path("request").write_text(json.dumps(request))
            argv += ("--request", "request")
        code, out, err = command("reply", "--json", *argv, **settings)
        assert code == status, out + err
        (result,) = json.loads(out)
        return result

    return run


# A fault that is handed back

TWO_TOOLS = [*TOOLS, {"name": "read", "input_schema": {"type": "object"}}]
UNFINISHED = '<tool_call>{"name": "write", "arguments": {"n": 1'


@pytest.mark.parametrize("dialect", PATHS)
@pytest.mark.parametrize(
    ("steps", "reason", "advice", "ending"),
    [
        ([Call("write", '{"n": ]')], "invalid_arguments", "invalid_syntax", None),
        (['<tool_call>{"name": "write", "arguments": {]}</tool_call>'], "invalid_arguments", "invalid", None),
        ([UNFINISHED], "incomplete_call", "call_was_unfinished", None),
        ([UNFINISHED, OutOfTokens()], "incomplete_call", "too_long", "soft"),
        ([Call("write", {"n": "x" * 200})], "tool_call_bytes", "too_long", "soft"),
    ],
)
def test_a_stand_in_is_not_among_the_models_calls(replay, dialect, steps, reason, advice, ending):
    content = record(dialect, hermes("read", {}), *steps)
    result = replay(content, request=TWO_TOOLS, status=1, max_tool_call_bytes=100)
    assert (calls(result), trips(result), result["ending"]) == ([("read", {})], [(reason, True)], ending)
    (stand_in,) = result["stand_ins"]
    assert stand_in["name"].startswith(f"guardmw_error_{advice}")
    assert json.loads(stand_in["arguments"])["tool"] == "write"


@pytest.mark.parametrize(
    ("last", "outcome"), [([], "1 stand-in\n"), ([OutOfTokens()], "1 stand-in and a soft ending\n")]
)
def test_the_table_shows_a_stand_in_apart(command, last, outcome):
    Path("reply.sse").write_bytes(record("chat", UNFINISHED, *last))
    status, out, _ = command("reply.sse")
    assert status == 1 and "the client gets a soft ending" in out and "Give --request" in out
    Path("reply.json").write_text(json.dumps(TWO_TOOLS))
    status, out, _ = command("reply.sse")
    assert status == 1 and out.startswith(f"reply.sse: no calls, 1 trip; the client gets {outcome}")
    assert "│ Stand-in" in out and "│ Call" not in out and "--request" not in out


def test_the_servers_own_error_is_no_ending_of_the_guards(replay):
    content = record("chat", UNFINISHED, Drop()) + b'data: {"error": {"message": "overloaded"}}\n\n'
    result = replay(content, request=TWO_TOOLS, status=1)
    assert (trips(result), result["ending"], result["stand_ins"]) == ([("incomplete_call", True)], None, [])


def test_gemini_with_a_bare_list_of_tools_and_an_error_that_is_sent_twice(replay):
    tools = [{"functionDeclarations": [{"name": "rm"}, {"name": "ls"}]}]
    reply = {"candidates": [{"content": {"parts": [{"functionCall": {"name": "rm", "args": {}}}]}}]}
    result = replay(f"data: {json.dumps(reply)}\n\n", request=tools, status=1, deny_tools="rm")
    assert (result["dialect"], result["tools"], result["ending"]) == ("gemini", ["rm", "ls"], "error")


# What a file holds


def test_the_captures_are_told_apart_and_find_their_requests(command):
    status, out, _ = command(*sorted(CAPTURES.iterdir()), "--json")
    results = {Path(result["file"]).name: result for result in json.loads(out)}
    assert status == 0
    assert set(results) == {path.name for path in CAPTURES.glob("*.sse")}
    for name, result in results.items():
        assert (result["kind"], result["dialect"]) == ("stream", name.partition("-")[0])
        assert Path(result["request"]).name == name.replace(".sse", ".json")
    assert calls(results["chat-hermes-call.sse"]) == [("get_weather", {"city": "Paris"})]
    assert "declares no tools" in results["chat-hermes-call.sse"]["notes"][0]


@pytest.mark.parametrize("release", ["call", "reply", "stream"])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", PATHS)
def test_calls_are_found_in_text_and_in_structure(replay, dialect, stream, release):
    content = record(dialect, "Let me see.", hermes(*WEATHER[0]), Call("ls", {"a": [1]}), stream=stream)
    result = replay(content, release=release)
    assert (result["dialect"], result["kind"]) == (dialect, "stream" if stream else "document")
    assert sorted(calls(result)) == [*WEATHER, ("ls", {"a": [1]})]
    assert result["limits"]["depth"] == {"seen": 2, "limit": 128}
    assert (result["trips"], result["ending"], result["model"]) == ([], None, "Qwen3")


@pytest.mark.parametrize("stream", [True, False])
def test_completions_have_no_calls(replay, stream):
    result = replay(record("completions", hermes(*WEATHER[0]), stream=stream))
    assert (result["dialect"], result["calls"]) == ("completions", [])


def test_bare_tokens_keep_their_spaces(replay):
    tokens = ["<tool_call>", '{"name', '":"say","arguments":{"a":"x ', " y", '"}}', "</tool_call>", "[DONE]"]
    result = replay("".join(f"data: {token}\n\n" for token in tokens))
    assert (result["dialect"], calls(result)) == ("text", [("say", {"a": "x  y"})])


def test_the_dialect_can_be_forced(replay):
    text = "data: is how an event begins.\n" + hermes(*WEATHER[0])
    assert replay(text)["dialect"] == "text"
    assert calls(replay(text, "--dialect", "raw")) == WEATHER
    error = replay(record("chat", "Hello"), "--dialect", "messages", status=2)["error"]
    assert error == "nothing in it is in the messages dialect"


def test_the_reply_names_the_model_unless_the_request_does(replay):
    content = record("chat", hermes(*WEATHER[0]))
    assert calls(replay(content, format="qwen*=hermes")) == WEATHER
    other = replay(content, format="qwen*=hermes", request={"model": "llama"})
    assert (other["format"], other["calls"]) == (None, [])
    assert "GUARDMW_FORMAT" in other["notes"][0]


def test_standard_input(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(hermes(*WEATHER[0]).encode("utf-16"))))
    assert calls(json.loads(command("-", "--json")[1])[0]) == WEATHER
    assert command("-", "--request", "-") == (2, "", "guardmw replay: standard input can be read only once\n")


# Tools


@pytest.mark.parametrize(
    "request_",
    [
        TOOLS,
        {"tools": TOOLS},
        {"model": "m", "input": "Hi", "tools": TOOLS},
        {"request": {"messages": [], "tools": TOOLS}},
        [{"type": "function", "function": {"name": "write", "parameters": TOOLS[0]["input_schema"]}}],
    ],
)
def test_tools_type_raw_values(replay, request_):
    assert calls(replay(TAGGED))[0][1]["n"] == "12"
    assert calls(replay(TAGGED, request=request_))[0][1]["n"] == 12


def test_a_call_without_a_marker_needs_its_tool(replay):
    text = '{"name": "write", "parameters": {"n": 1}}'
    assert replay(text, format="llama3_json")["calls"] == []
    Path("reply.json").write_bytes(json.dumps(TOOLS).encode("utf-16"))
    assert calls(replay(text, format="llama3_json")) == [("write", {"n": 1})]


def test_tool_choice_none_is_obeyed(replay):
    result = replay(TAGGED, request={"messages": [], "tools": TOOLS, "tool_choice": "none"})
    assert result["calls"] == []
    assert "turns tools off" in result["notes"][0]


def test_a_reply_of_the_same_name_is_not_a_request(command):
    Path("a.sse").write_bytes(record("responses", "Hi"))
    Path("a.json").write_bytes(record("responses", "Hi", stream=False))
    results = json.loads(command("a.json", "a.sse", "--json")[1])
    assert [(result["kind"], result["request"]) for result in results] == [
        ("document", None),
        ("stream", None),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not JSON: line 1, column 2"),
        ("[1]", "a list of tools"),
        ("7", "a list of tools"),
        ("[" * 10**5, "deep"),
    ],
    ids=["cut", "list", "number", "deep"],
)
def test_a_bad_request_is_named(command, content, message):
    Path("tools").write_text(content)
    status, out, err = command(CAPTURES / "chat-plain.sse", "--request", "tools")
    assert (status, out) == (2, "")
    assert err.startswith("guardmw replay: tools: ")
    assert message in err


# Trips and limits


@pytest.mark.parametrize("release", ["call", "stream"])
@pytest.mark.parametrize("dialect", PATHS)
def test_a_cut_call_is_not_listed_as_a_call(replay, dialect, release):
    content = record(dialect, Call("ls", {"a": 1}), Call("rm", '{"path": "/srv'), Drop())
    result = replay(content, status=1, release=release, ending="finish")
    assert calls(result) == [("ls", {"a": 1})]
    (trip,) = result["trips"]
    assert (trip["reason"], trip["withheld"], trip["arguments"]) == (
        "incomplete_call",
        ["rm"],
        '{"path": "/srv',
    )
    assert result["ending"] == ("soft" if release == "call" else "error")
    result = replay(content, status=1, release=release, request=TWO_TOOLS)
    assert (calls(result), result["stand_ins"], result["ending"]) == ([("ls", {"a": 1})], [], "error")


def test_the_token_limit_inside_a_call_is_a_trip(replay):
    result = replay(record("chat", hermes(*WEATHER[0])[:45], OutOfTokens()), status=1)
    assert (trips(result), result["ending"]) == ([("incomplete_call", True)], "soft")


def test_a_limit_is_reached_and_then_passed(replay):
    content = record("chat", Call("write", {"t": "é" * 20}))
    size = len(replay(content)["calls"][0]["arguments"].encode())
    near = replay(content, max_tool_call_bytes=f"1KiB,write={size}")["limits"]["tool_call_bytes"]
    assert near == {"seen": size, "limit": size}
    result = replay(content, max_tool_call_bytes=size - 1, status=1)
    assert (trips(result), result["calls"]) == ([("tool_call_bytes", True)], [])


@pytest.mark.parametrize(
    ("shadow", "enforced", "names"), [("none", True, []), ("tool_denied", False, ["rm"]), ("all", False, [])]
)
def test_shadowed_trips_are_told_from_enforced_ones(replay, shadow, enforced, names):
    result = replay(hermes("rm", {}), deny_tools="rm", shadow=shadow, status=int(enforced))
    assert trips(result) == [("tool_denied", enforced)]
    assert result["ending"] == ("error" if enforced else None)
    assert shadow == "all" or [name for name, _ in calls(result)] == names


def test_a_loop_trips_repetition(replay):
    content = (CAPTURES / "chat-loop.sse").read_bytes()
    assert trips(replay(content, max_repetition_bytes=256, shadow="repetition")) == [("repetition", False)]
    assert trips(replay(content, max_repetition_bytes=256, status=1)) == [("repetition", True)]


@pytest.mark.parametrize("stream", [True, False])
def test_an_oversized_event_or_reply(replay, stream):
    result = replay(record("messages", "Hello", stream=stream), max_event_bytes=100, status=1)
    assert (result["dialect"], trips(result)) == ("messages", [("event_bytes", True)])


def test_the_request_and_held_bytes_are_judged(replay):
    result = replay(TAGGED, request={"messages": [{"content": "x" * 99}]}, max_request_bytes=99, status=1)
    assert (trips(result), result["ending"]) == ([("request_bytes", True)], "refusal")
    content = record("chat", Call("a", {"text": "some words " * 9}))
    assert trips(replay(content, max_held_bytes=50, status=1)) == [("held_bytes", True)]


def test_tokens_are_counted(replay):
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    Path("tokenizer.json").write_text(json.dumps(tokenizer))
    options = {"tokenizer": "tokenizer.json", "request": {"messages": [{"content": "one two three"}]}}
    limits = replay(record("chat", "a b c d e", Drop()), max_completion_tokens=9, **options)["limits"]
    assert limits["prompt_tokens"] == {"seen": 3, "limit": None}
    assert limits["completion_tokens"] == {"seen": 5, "limit": 9}
    assert trips(replay("a", max_prompt_tokens=2, status=1, **options)) == [("prompt_tokens", True)]


def test_schemas_are_checked(replay):
    result = replay(hermes("write", {"n": "x"}), request=TOOLS, validate_arguments=True, status=1)
    assert trips(result) == [("schema", True)]


def test_malformed_calls_are_listed(replay):
    result = replay('<tool_call>{"name": "a", "arguments": {oops}}</tool_call>' + hermes(*WEATHER[0]))
    assert [call["tool"] for call in result["malformed"]] == ["a"]
    assert calls(result) == WEATHER


# Custom parsers

RELEASE_HUNG = threading.Event()


class Shouting:
    """All of the text is the name of a tool."""

    def __init__(self, tools):
        self.text = ""

    def feed(self, text):
        print("chatter")
        self.text += text
        if "boom" in self.text:
            raise KeyError(self.text)
        if "hang" in self.text:
            RELEASE_HUNG.wait(30)
        return []

    def close(self):
        return [CallStart(self.text.upper()), Arguments("{}"), CallEnd()]


@pytest.mark.parametrize("offload", ["auto", "thread"])
def test_a_custom_parser_runs(replay, offload):
    result = replay("list_files", format=f"{__name__}:Shouting", offload=offload)
    assert (calls(result), result["format"]) == ([("LIST_FILES", {})], f"{__name__}:Shouting")


def test_a_custom_parser_that_fails_or_hangs(replay):
    (trip,) = replay("boom", format=f"{__name__}:Shouting", status=1)["trips"]
    assert (trip["reason"], trip["detail"]) == ("parser_error", "'boom'")
    assert trip["traceback"].endswith("KeyError")
    try:
        result = replay("hang", format=f"{__name__}:Shouting", parse_timeout="50ms", status=1)
    finally:
        RELEASE_HUNG.set()
    assert trips(result) == [("parse_timeout", True)]


def test_a_parser_beside_the_user_runs_in_a_process(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import re\n"
        "class Parser:\n"
        "    def __init__(self, tools): pass\n"
        "    def feed(self, text): re.match('(a+)+b', text * 20)\n"
        "    def close(self): return []\n"
    )
    (tmp_path / ".env").write_text(
        "GUARDMW_FORMAT=mine:Parser\nGUARDMW_OFFLOAD=process\nGUARDMW_PARSE_TIMEOUT=.1"
    )
    argv = [sys.executable, "-m", "guardmw.cli", "replay", "-", "--json", "--env-file", ".env"]
    done = subprocess.run(argv, input=b"aaaa", cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (1, b"")
    assert trips(json.loads(done.stdout)[0]) == [("parse_timeout", True)]


# Files as people save them

HEADERS = (
    "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 307 Temporary Redirect\r\nLocation: /v1\r\n\r\n"
    "HTTP/2 200 \r\ncontent-type: text/event-stream\r\ncontent-encoding: gzip\r\n\r\n"
)
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "headers": lambda text: (HEADERS + text).encode(),
    "headers-lf": lambda text: (HEADERS.replace("\r", "") + text).encode(),
    "powershell": lambda text: (HEADERS.replace("\r", "") + text).replace("\n", "\r\n").encode("utf-16"),
    "headers-converted-twice": lambda text: (HEADERS + text).replace("\n", "\r\n").encode(),
    "no-last-lines": lambda text: text.rstrip().encode(),
    "cut-character": lambda text: (text + "語").encode()[:-1],
}
STREAM_SAVINGS = {
    "indented": lambda text: "    " + text.replace("\n", "\n    "),
    "command-on-top": lambda text: "$ curl -N localhost:8000/v1\n\n" + text,
    "long-wait": lambda text: ": keep-alive\n\n" * 9000 + text,
}


@pytest.mark.parametrize("kind", ["chat", "messages", "document", "raw"])
def test_how_a_file_was_saved_does_not_matter(replay, kind):
    clean = TAGGED
    if kind == "document":
        clean = json.dumps(json.loads(record("chat", TAGGED, stream=False)), indent=1) + "\n"
    elif kind != "raw":
        clean = record(kind, TAGGED).decode()
    expected = replay(clean, request=TOOLS)
    assert calls(expected) == [("write", {"text": "one\n\ntwö", "n": 12})]
    for name, save in (SAVINGS | (STREAM_SAVINGS if kind in PATHS else {})).items():
        assert replay(save(clean), request=TOOLS) == expected, name


def test_a_models_own_crlf_survives(replay):
    text = TAGGED.replace("one\n\n", "one\r\nand\r")
    for content in (text, text.replace("\n", "\r\n"), HEADERS + text):
        assert calls(replay(content))[0][1]["text"] == "one\r\nand\rtwö"


@pytest.mark.parametrize("shift", range(-2, 2))
def test_a_crlf_may_straddle_two_blocks(replay, shift):
    before = len(TAGGED[: TAGGED.index("one")].replace("\n", "\r\n"))
    value = "x" * (saved.BLOCK - before + shift) + "\ny"
    content = TAGGED.replace("one\n\ntwö", value).replace("\n", "\r\n")
    assert calls(replay(content, shadow="repetition"))[0][1]["text"] == value


DOCUMENT = '{"object": "chat.completion", "choices": [{"message": {"content": "Hi"}}]}'
UNREADABLE = {
    "it is empty": [b"", b" \r\n", b"\xff\xfe", b"\xef\xbb\xbf\n"],
    "unpack it": [gzip.compress(b"data: x\n\n"), HEADERS.encode() + gzip.compress(b"data: x\n\n")],
    "is not UTF-8": [random.Random(1).randbytes(5000), "今天下雨 rain".encode("utf-16-be")],
    "binary": [bytes(500)],
    "no blank lines": [b'data: {"choices": []}\ndata: {"choices": []}\n'],
    "line 2 is not UTF-8": ["a\ncafé au lait".encode("cp1252")],
    "status 429": [b'HTTP/1.1 429 Too Many Requests\r\n\r\n{"error": {}}'],
    "no body": [HEADERS.encode()],
    "it is an error": [b'{"error": {"message": "no such model"}}'],
    "a request, not a reply": [b'{"model": "m", "messages": []}'],
    "no known dialect": [b'data: {"piece": "a"}\n\ndata: [DONE]\n\n'],
    "one JSON": [
        text.encode()
        for text in (DOCUMENT[:-5], f"```json\n{DOCUMENT}\n```", f"// saved\n{DOCUMENT}", f"[{DOCUMENT}]")
    ],
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_a_file_that_cannot_be_replayed_says_why(replay, message):
    for content in UNREADABLE[message]:
        assert message in replay(content, status=2)["error"]


def test_a_bad_file_does_not_stop_the_others(command):
    status, out, err = command("absent", ".", CAPTURES / "chat-hermes-call.sse")
    assert status == 2
    assert err.splitlines() == [
        "guardmw replay: absent: cannot read it: No such file or directory",
        "guardmw replay: .: cannot read it: Is a directory",
    ]
    assert "get_weather" in out


def test_events_that_were_not_judged_are_counted(replay):
    content = record("chat", "Hello there", Drop()) + b'data: {"choices": [{"del'
    assert replay(content)["notes"][-2:] == [
        "Events that are cut short or in another dialect, and pass unguarded: 1.",
        "The stream stops without an ending.",
    ]


# Output


def test_the_table(command):
    Path("a").write_text(hermes("ls", {"path": "[bold]x[/]"}) * 4)
    status, out, _ = command("a", max_identical_calls=3, max_tool_calls=8)
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in out.splitlines()]
    assert status == 1
    assert out.startswith("a: 3 calls, 1 trip; the client gets an error\n")
    assert rows.count(["ls", '{"path": "[bold]x[/]"}']) == 3
    assert ["identical_calls", "enforced", "4 is over 3, in ls"] in rows
    assert ["MAX_TOOL_CALLS", "4", "8", "█████·····  50%"] in rows
    assert "no timing" in out and "MAX_DEPTH" not in out


def test_several_files_get_a_line_each_and_a_summary(command):
    texts = {"a": hermes("ls", {}) * 2, "b": hermes("rm", "{}")[:-20], "c": "<tool_call>{'name': 'ls'}"}
    for name, text in (texts | {"d": texts["b"]}).items():
        Path(name).write_text(text)
    status, out, _ = command("a", "b", "c", "d", "absent", max_tool_calls=4)
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in out.splitlines() if "│" in line]
    assert status == 2
    assert out.splitlines()[:6] == [
        "a: 2 calls (ls) in raw text",
        "b: no calls in raw text, incomplete_call",
        "c: 1 call (ls) in raw text, syntax repaired",
        "d: no calls in raw text, incomplete_call",
        "",
        "5 files, 3 calls: 1 clean, 1 with findings, 2 tripped, 1 unreadable",
    ]
    assert rows[1:3] == [["incomplete_call", "2", "b"], ["syntax repaired", "1", "c"]]
    assert rows[4:] == [["MAX_TOOL_CALLS", "2", "4", "█████·····  50%"]]


def test_a_stream_with_no_ending_is_not_clean(command):
    for name in "ab":
        Path(name).write_text('data: {"choices": [{"delta": {"content": "Hello"}}]}\n\n')
    assert "a: no calls, no ending" in command("a", "b")[1]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_nothing_in_a_file_reaches_the_terminal_as_a_control(command, flags):
    nasty = "\x1b]0;x\x07\x9b2J\x7f\r\u202e\u2066\u2028\udc9b"
    cut = Call(f"cut{nasty}", f'{{"a": "{nasty}')
    events = [{"index": n, "function": {"name": c.name, "arguments": c.arguments}} for n, c in enumerate(
        [Call(f"whole{nasty}", f'{{"a": "{nasty}"}}'), cut]
    )]  # fmt: skip
    chunks = [{"model": nasty, "choices": [{"delta": {"tool_calls": [event]}}]} for event in events]
    Path(f"{nasty}.sse").write_text("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))
    Path(f"{nasty}.json").write_text("[]")
    _, out, err = command(f"{nasty}.sse", f"absent{nasty}", *flags)
    out += command(f"{nasty}.sse", *flags)[1]
    assert "whole" in out and "cut" in out and "absent" in err
    assert "\\u202e" in out
    assert {c for c in out + err if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl")} == {"\n"}


def test_a_terminal_that_has_only_ascii(tmp_path):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "GUARDMW_FORMAT": "hermes"}
    argv = [sys.executable, "-m", "guardmw.cli", "replay", "-"]
    done = subprocess.run(argv, input=hermes(*WEATHER[0]).encode(), env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"Z\\xfcrich" in done.stdout
    assert b"\\u" not in done.stdout


def test_deep_nesting_is_one_line(command):
    Path("deep").write_text('data: {"type": ' + "[" * 9000 + "]" * 9000 + "}\n\n")
    status, out, err = command("deep")
    assert (status, out, len(err.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("dialect", ["raw", "chat"])
def test_memory_does_not_follow_the_size_of_the_file(command, dialect, monkeypatch):
    def peak(count, start_tracing=tracemalloc.start):
        text = "".join("xy" * 4000 + hermes("a", {"n": n}) for n in range(count))
        Path("big").write_bytes(text.encode() if dialect == "raw" else record(dialect, text, token_size=900))
        start_tracing()
        try:
            status, out, _ = command("big", max_tool_calls="off", max_repetition_bytes="off")
            assert (status, out.splitlines()[0]) == (0, f"big: {count} calls, no trips")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(saved, "BLOCK", 8192)
    peak(2, start_tracing=lambda: None)  # pays for first imports and patterns, which is slow when traced
    assert peak(46) - peak(6) < 160_000  # half of what the file has grown


def test_repairs_are_shown(command):
    Path("reply.txt").write_text("<tool_call>{'name': 'write', 'arguments': {'n': '2'}}</tool_call>")
    Path("reply.json").write_text(json.dumps(TOOLS))
    _, table, _ = command("reply.txt", "--request", "reply.json", repair="on")
    assert "2 repairs" in table and "Repaired call" in table
    [result] = json.loads(command("reply.txt", "--request", "reply.json", "--json", repair="on")[1])
    assert calls(result) == [("write", {"n": 2})]
    assert result["repairs"] == [{"tool": "write", "kind": "syntax"}, {"tool": "write", "kind": "types"}]


@pytest.mark.parametrize("dialect", [*WITH_WHOLE_CALLS, *OF_FRONT_ENDS])
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("has_request", [True, False])
def test_the_content_tells_the_newer_dialects(dialect, stream, has_request, tmp_path, capsys, monkeypatch):
    request = request_in(dialect, stream=stream or dialect in OF_FRONT_ENDS)
    steps = ["On it.", Call("ls", {"path": "é"}), Call("rm", {})]
    (tmp_path / "reply.sse").write_bytes(b"".join(perform(dialect, request, steps, 4)))
    if has_request:
        (tmp_path / "reply.json").write_text(json.dumps(request))
    monkeypatch.setenv("GUARDMW_DENY_TOOLS", "rm")
    assert main(["replay", "--json", str(tmp_path / "reply.sse")]) == 1
    [result] = json.loads(capsys.readouterr().out)
    assert (result["dialect"], result["kind"]) == (dialect, "stream" if request["stream"] else "document")
    assert (calls(result), trips(result)) == ([("ls", {"path": "é"})], [("tool_denied", True)])
    assert result["tools"] == (["rm", "ls"] if has_request and dialect != "vercel" else [])
