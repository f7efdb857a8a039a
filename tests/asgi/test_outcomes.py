"""The `guardmw.reply` record, and the metrics by model."""

import json

import pytest
from prometheus_client import REGISTRY

from guardmw.telemetry.metrics import MAX_MODELS, ModelLabels
from guardmw.testing import Call, Crash, OutOfTokens, ScriptedModel, Sleep, Think
from tests.conversations import Server, request_with
from tests.harness import Exchange, chat_request, chunk, guard, hermes, piece, sending, sending_json, tool
from tests.recovering import ask, attempts, every_dialect
from tests.servers import serve
from tests.transport.ways import WAYS

LS, BROKEN = Call("ls", {"path": "/secret"}), Call("rm", '{"path": "/secret" "a": }')
MALFORMED = '<tool_call>{"name": "rm", "arguments": /secret}</tool_call>'
RIGHT = ("ls", "right", None, None, 1)


@pytest.fixture
def reply(records, caplog):
    """A function that gives the one record."""
    caplog.set_level("INFO", "guardmw")

    def the_record():
        [record] = records("guardmw.reply")
        assert "secret" not in repr(vars(record))
        assert record.calls == sum(row["calls"] for row in record.tally)
        return record

    return the_record


def rows(record):
    return [tuple(row.values()) for row in record.tally]


@every_dialect
def test_a_healthy_reply_has_a_record(dialect, reply):
    headers = (b"user-agent", b"codex/1.0"), (b"session-id", b"s1"), (b"content-type", b"application/json")
    ask(dialect, ScriptedModel(LS, hermes("rm", {"path": "/secret"})), client={"request_headers": headers})
    facts = {"levelname": "INFO", "dialect": dialect, "outcome": "right", "tools": ["ls", "rm"], "calls": 2}
    facts |= {"from_text": 1, "attempts": 1, "trips": 0, "user_agent": "codex/1.0", "conversation_id": "s1"}
    assert facts.items() <= vars(reply()).items()


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_the_transport_writes_it_too(way, reply):
    with serve(ScriptedModel(LS, BROKEN)) as url, way.connect(url) as connection:
        connection.post()
    assert (reply().calls, reply().handed_back, reply().client_left) == (2, 1, False)
    assert reply().user_agent.startswith("python-httpx")


CASES = {
    "no call": ([["Hello"]], {}, []),
    "two slips are one repair": (
        [[Call("LS", "{'a': 1}"), LS]],
        {},
        [("ls", "repaired", "names", None, 1), RIGHT],
    ),
    "a copy": ([[Call("ls", {}, "a"), Call("ls", {}, "a")]], {}, [RIGHT]),
    "broken": ([[LS, BROKEN]], {}, [RIGHT, ("rm", "handed_back", "invalid_arguments", "RETRIES=2", 1)]),
    "broken twice": (
        [[BROKEN, Call("rm", "{]")]],
        {},
        [("rm", "handed_back", "invalid_arguments", "RETRIES=2", 2)],
    ),
    "no repair": (
        [[Call("rm", "{'a': 1}")]],
        {"repair": "off", "ending": "finish"},
        [("rm", "lost", "invalid_arguments", "REPAIR=syntax", 1)],
    ),
    "shadowed": ([[BROKEN]], {"shadow": "all"}, [("rm", "lost", "invalid_arguments", "RETRIES=2", 1)]),
    "too large": (
        [[Call("rm", {"a": "b" * 99})]],
        {"max_tool_call_bytes": 50},
        [("rm", "handed_back", "tool_call_bytes", "a higher MAX_TOOL_CALL_BYTES", 1)],
    ),
    "cut before its name": (
        [['<tool_call>{"arguments": {"a": "b', OutOfTokens()]],
        {"format": "hermes", "ending": "finish"},
        [(None, "lost", "incomplete_call", "RETRIES=2", 1)],
    ),
    "malformed": (
        [[MALFORMED]],
        {"format": "hermes"},
        [("rm", "handed_back", "malformed_call", "RETRIES=2", 1)],
    ),
    "left in the text": ([[hermes("ls", {})]], {}, [(None, "lost", "unparsed_call", "FORMAT=hermes", 1)]),
    "undeclared": ([[Call("fly", {})]], {}, [("fly", "lost", "undeclared_tool", "RETRIES=2", 1)]),
    "asked again": (
        [[LS, BROKEN], [LS]],
        {"retries": 1},
        [RIGHT, ("rm", "asked_again", "invalid_arguments", None, 1)],
    ),
    "asked in vain": (
        [[BROKEN]],
        {"retries": 1, "ending": "finish"},
        [("rm", "lost", "invalid_arguments", None, 2)],
    ),
    "a stall": (
        [["Hm", Sleep(9)]],
        {"idle_timeout": 0.05},
        [(None, "lost", "idle_timeout", "a longer IDLE_TIMEOUT", 0)],
    ),
    "only reasoning": ([[Think("Hm")]], {}, [(None, "lost", "only_reasoning", "RETRIES=2", 0)]),
    "only reasoning twice": ([[Think("Hm")]], {"retries": 1}, [(None, "lost", "only_reasoning", None, 0)]),
    "reasoning and an answer": ([[Think("Hm"), "Hello"]], {}, []),
    "a crash": ([["Hm", Crash()]], {}, [(None, "lost", "upstream_lost", "RETRIES=2", 0)]),
    "empty": ([[]], {}, [(None, "lost", "empty_reply", "RETRIES=2", 0)]),
    "values in a name": (
        [[Call("ls\npath: /secret", {}), Call("rm:/secret", {})]],
        {},
        [(name, "lost", "undeclared_tool", "RETRIES=2", 1) for name in ("ls…", "rm…")],
    ),
    "refused": (
        [[LS]],
        {"max_request_bytes": 20},
        [(None, "lost", "request_bytes", "a higher MAX_REQUEST_BYTES", 0)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_call_has_one_outcome(case, reply):
    scripts, settings, expected = CASES[case]
    model = attempts(*scripts)
    trips = guard(model, **settings).trips
    assert rows(reply()) == expected
    assert (reply().trips, reply().attempts) == (sum(one.enforced for one in trips), len(model.replies) or 1)


@pytest.mark.parametrize("release", ["call", "reply"])
@pytest.mark.parametrize("step", [hermes("ls", {}).replace("}}", "}}}"), Call("ls", '{"a": 1}}')])
def test_a_slip_after_the_arguments_counts(step, release, reply):
    guard(ScriptedModel(step, token_size=1), format="hermes", release=release)
    assert rows(reply()) == [("ls", "repaired", "syntax", None, 1)]


def test_a_brace_that_comes_after_its_call_was_sent_counts(reply):
    guard(sending(piece('{"a": 1}', "ls"), chunk(content="Done."), piece("}"), chunk("tool_calls")))
    assert rows(reply()) == [("ls", "repaired", "syntax", None, 1)]


def test_a_call_that_stays_faulty_after_the_last_retry_is_lost(reply):
    ask("chat", ScriptedModel(Call("ls", {"depth": 1})), retries=1)
    assert rows(reply()) == [("ls", "lost", "missing_member", None, 2)]


def test_a_call_counts_once_if_its_retry_cannot_start(reply):
    apps = [ScriptedModel(Call("rm", '{"a": '), OutOfTokens()), sending_json({}, status=503)]
    guard(lambda *arguments: apps.pop(0)(*arguments), retries=1)
    assert (apps, rows(reply())) == ([], [("rm", "handed_back", "incomplete_call", None, 1)])


def test_the_apps_own_error_is_a_lost_reply(reply):
    guard(sending_json({"error": {"message": "no such model"}}, status=404))
    assert (reply().outcome, rows(reply())) == ("lost", [(None, "lost", "http_404", None, 0)])


@pytest.mark.parametrize(
    ("retries", "expected"),
    [(1, [RIGHT, (None, "repaired", "history", None, 0)]), (0, [(None, "lost", "history", "RETRIES=2", 0)])],
)
def test_a_refused_history_is_the_cause(retries, expected, reply):
    guard(
        Server(),
        request_with("chat", [("user", "Look."), ("call", "a", "{}"), ("user", "No.")]),
        retries=retries,
    )
    assert rows(reply()) == expected


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (LS, ("ls", "lost", "other_tool", "RETRIES=2", 1)),
        (hermes("ls", {}), (None, "lost", "missing_call", "RETRIES=2", 0)),
    ],
)
def test_a_call_against_the_tool_choice_is_not_right(step, expected, reply):
    request = chat_request(tool_choice={"type": "function", "function": {"name": "rm"}})
    guard(ScriptedModel(step), request, format="hermes")
    assert rows(reply()) == [expected]


def test_a_declared_name_is_logged_whole(reply):
    guard(ScriptedModel(Call("web search", {})), chat_request(tools=[tool("web search")]))
    assert reply().tools == ["web search"]


@pytest.mark.parametrize("shadow", ["none", "all"])
def test_a_client_that_leaves_loses_nothing(shadow, reply):
    guard(ScriptedModel("Hm", Call("ls", '{"a": '), Sleep(9)), Exchange(leave_after=1), shadow=shadow)
    assert (reply().client_left, rows(reply())) == (True, [])


def test_the_record_is_bounded_and_still_counts_every_call(reply):
    names = [f"{n}{'n' * 200}" for n in range(300)]
    steps = [*(Call(name, {}) for name in names), *(MALFORMED.replace("rm", name) for name in names)]
    headers = [(name, b"\x9b" * 9999) for name in (b"user-agent", b"x-session-id")]
    exchange = Exchange(chat_request(model="m" * 2000), request_headers=headers)
    guard(ScriptedModel(*steps, token_size=999), exchange, format="hermes", max_tool_calls=None)
    assert reply().calls == 600 and len(json.dumps(reply().getMessage())) < 16384


def test_outcomes_are_counted_by_model():
    def sample(name, outcome, model="counted"):
        return REGISTRY.get_sample_value(
            f"guardmw_{name}_total", {"profile": "", "model": model, "outcome": outcome}
        )

    guard(ScriptedModel(LS, Call("ls", {}), BROKEN), chat_request(model="counted"), metrics=True)
    guard(sending_json({}, status=404), chat_request(model="unknown"), metrics=True)
    assert [sample("calls", "right"), sample("calls", "handed_back"), sample("replies", "handed_back")] == [
        2,
        1,
        1,
    ]
    assert sample("replies", "lost", "unknown") is None and sample("replies", "lost", "(others)")


def test_junk_names_neither_crowd_out_a_model_nor_grow_without_end():
    labels = ModelLabels()
    given = {labels.label_for("real" if n % 100 == 99 else f"junk{n}", True) for n in range(5000)}
    assert len(given) == 18 and "real" in given
    for n in range(MAX_MODELS):
        labels._candidates[f"busy{n}"] = 10**6
        given.add(labels.label_for(f"busy{n}", True))
    assert len(given - {"(others)"}) == MAX_MODELS
