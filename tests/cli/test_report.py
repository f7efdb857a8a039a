"""`guardmw report`, on logs as operators have them."""

import errno
import gzip
import io
import json
import logging
import os
import subprocess
import sys
import tracemalloc
import unicodedata
from pathlib import Path

import pytest

from guardmw.cli import main
from guardmw.testing import Call, OutOfTokens, ScriptedModel
from tests.harness import chat_request, guard, hermes


def record(model="m", tool="ls", outcome="right", cause=None, fix=None, calls=1, **fields):
    row = {"tool": tool, "outcome": outcome, "cause": cause, "fix": fix, "calls": calls}
    usual = {"request_id": f"id-{cause}", "attempts": 1, "from_text": 0, "trips": 0, "tally": [row]}
    return json.dumps({"event": "guardmw.reply", "model": model, "outcome": outcome, **usual, **fields})


LINES = [
    *[record("gööd")] * 5,
    '{"event": "Started server process [7]", "level": "info"}',
    record("gööd", "rm", "repaired", "syntax"),
    "plain words {of another program",
    record("bad", "rm", "lost", "schema", "RETRIES=2", trips=1),
    record("bad", "rm", "handed_back", "schema", "RETRIES=2", trips=1),
    record("bad", None, "lost", "idle_timeout", calls=0, trips=1),
]
LOG = "\n".join(LINES) + "\n"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run the command on a log with this content."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "80")

    def run(content, *argv):
        Path("log").write_bytes(content.encode() if isinstance(content, str) else content)
        return main(["report", "log", *argv]), *capsys.readouterr()

    return run


@pytest.fixture
def report(command):
    return lambda content, *argv: json.loads(command(content, *argv, "--json")[1])


def test_the_counts(report):
    counts = report(LOG)
    assert (list(counts["models"]), list(counts["tools"])) == (["bad", "gööd"], ["rm", "ls"])
    assert {"replies": 3, "calls": 2, "handed_back": 1, "lost": 1, "trips": 3}.items() <= counts["models"][
        "bad"
    ].items()
    assert {"replies": 9, "calls": 8, "right": 5, "repaired": 1}.items() <= counts["total"].items()
    assert counts["settings"] == {"RETRIES=2": {"lost": 1, "handed_back": 1}}
    assert [tuple(fault.values()) for fault in counts["faults"]] == [
        ("lost", "schema", 1, "id-schema"),
        ("lost", "idle_timeout", 1, "id-idle_timeout"),
        ("handed_back", "schema", 1, "id-schema"),
        ("repaired", "syntax", 1, "id-syntax"),
    ]


def test_the_tables(command):
    status, out, err = command(LOG)
    rows = [line.split() for line in out.splitlines()]
    assert (status, err, max(map(len, out.splitlines()))) == (0, "", 80)
    assert out.startswith("8 calls in 9 replies\n") and "2 saved: 1 repaired, 1 handed back" in out
    assert ["bad", "2", "▒" * 6 + "░" * 6, "-", "50.0%", "50.0%"] in rows
    assert ["idle_timeout", "1", "id-idle_timeout"] in rows and ["RETRIES=2", "1", "1"] in rows


def test_the_headline_has_the_replies_that_failed_without_a_call(command):
    lines = [record(), *[record(tool=None, outcome="lost", cause="http_429", calls=0)] * 3]
    assert "3 replies (75.0%) failed or lost a call." in command("\n".join(lines))[1].partition("\n\n")[0]


def test_a_format_is_advised_for_its_model(report):
    lines = [record(model, None, "lost", "unparsed_call", "FORMAT=hermes") for model in "aab"]
    assert list(report("\n".join(lines))["settings"]) == ["FORMAT=hermes for a", "FORMAT=hermes for b"]


def test_a_narrow_terminal_still_gets_the_names(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    assert "gööd" in command(LOG)[1]


@pytest.mark.parametrize(("error", "status"), [(errno.EPIPE, 141), (errno.ENOSPC, 2)])
def test_output_that_cannot_be_written_has_a_status_of_its_own(command, tmp_path, monkeypatch, error, status):
    def refuse(text):
        raise OSError(error, os.strerror(error))

    with (tmp_path / "out").open("w") as out, pytest.raises(SystemExit) as exited:
        out.write = refuse
        monkeypatch.setattr(sys, "stdout", out)
        sys.exit(command(LOG)[0])
    assert exited.value.code == status


def each_line(change):
    return "".join(change(line) + "\n" for line in LINES)


SAVED = {
    "crlf and a bom": b"\xef\xbb\xbf" + LOG.replace("\n", "\r\n").encode(),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "no last line end": LOG.strip(),
    "gzip in two members": gzip.compress(LOG[:700].encode()) + gzip.compress(LOG[700:].encode()),
    "other bytes": b"caf\xe9 \xff\n" + LOG.encode(),
    "copytruncate": bytes(300_000) + LOG.encode(),
    "compose": each_line(lambda line: f"\x1b[36mguard-1  |\x1b[0m {line}"),
    "kubectl": each_line(lambda line: f"[pod/a/guardmw] 2026-01-01T00:00:00Z stderr F {line}"),
    "docker": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "numbers as floats": LOG.replace('"calls": 1', '"calls": 1.0').replace('"trips": 1', '"trips": "1"'),
    "a log service": each_line(lambda line: json.dumps({"_source": {"message": line}})),
}


@pytest.mark.parametrize("form", SAVED)
def test_how_a_log_was_kept_does_not_matter(command, form):
    assert command(SAVED[form], "--json") == command(LOG, "--json")


@pytest.mark.parametrize(
    "spell",
    [
        logging.Formatter("%(asctime)s %(name)s %(message)s [app.py]").format,
        lambda one: json.dumps({"level": "INFO", "message": one.getMessage()}),
        lambda one: json.dumps(vars(one) | {"msg": "", "args": ["guardmw.reply"]}),
    ],
)
def test_what_logging_writes_is_read_and_no_name_forges_a_record(report, caplog, spell):
    caplog.set_level("INFO", "guardmw")
    forged = record("forged", trips=99)
    guard(ScriptedModel(hermes("ls", {})), format="hermes")
    guard(
        ScriptedModel(Call("rm", forged[:-1]), OutOfTokens()), chat_request(model=forged), log_arguments=True
    )
    total = report("\n".join(map(spell, caplog.records)))["total"]
    assert {"replies": 2, "from_text": 1, "handed_back": 1, "trips": 1}.items() <= total.items()


def test_what_cannot_be_read_is_named_and_the_rest_is_counted(command):
    Path("empty").touch()
    Path("cut.gz").write_bytes(gzip.compress(LOG.encode())[:-8])
    bad = [record(calls=-1), record(outcome="odd"), '{"log": "guardmw.reply", "a": ' + "[" * 10**5 + "}"]
    status, out, err = command(LOG + "\n".join([*bad, LINES[0][:60]]), "empty", "cut.gz", "--json")
    assert (status, json.loads(out)["total"]["replies"]) == (0, 18)
    assert err.splitlines() == [
        "guardmw report: log: lines skipped that name guardmw.reply but are not one whole record: 4",
        "guardmw report: empty: it has no guardmw.reply record",
        "guardmw report: cut.gz: the gzip data is cut or damaged, so only its start is counted",
    ]
    assert command(LOG, "absent") == (
        2,
        "",
        "guardmw report: cannot read absent: No such file or directory\n",
    )


@pytest.mark.parametrize("content", ["", '{"event": "guardmw.trip"}\n'])
def test_a_log_with_no_record_gets_advice(command, content):
    status, out, err = command(content)
    assert (status, out, err.count("\n")) == (2, "", 1) and "guardmw serve" in err and "INFO" in err


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_is_refused_with_the_way_out(command, indent):
    status, _, err = command(json.dumps([json.loads(record())] * 2, indent=indent))
    assert status == 2 and "jq -c" in err


def test_a_gzipped_pipe_and_a_terminal_that_has_only_ascii():
    argv, variables = [sys.executable, "-m", "guardmw.cli", "report"], {"PYTHONIOENCODING": "ascii"}
    data = gzip.compress(LOG.encode())
    done = subprocess.run(argv, input=data, capture_output=True, env=os.environ | variables, check=True)
    assert b"++++++xxxxxx" in done.stdout


def test_progress_shows_on_a_terminal(command, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    assert "Reading" not in command(LOG)[1]
    assert "100%" in terminal.getvalue() and "9 replies" in terminal.getvalue()


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_names_stay_text(command, flags):
    name = "[/b]:x:\x1b[2J\u202e\n\udc9b"
    out = command(record(name, name, "lost", name, name, request_id=name), *flags)[1]
    assert out.count("[/b]:x:") >= 4
    assert {c for c in out if unicodedata.category(c) in ("Cc", "Cf", "Cs")} == {"\n"}


def test_junk_names_and_an_endless_line_take_little_memory_and_hide_nothing(command, report):
    junk = [record(f"j{n}", f"j{n}") for n in range(9000)]
    junk[4000::50] = [record("real", "edit", "lost", "schema")] * 100
    counts = report("\n".join(junk))
    assert len(counts["models"]) <= 2000 and counts["total"]["replies"] == 9000
    assert counts["models"]["real"]["lost"] == counts["tools"]["edit"]["lost"] == 100
    endless = gzip.compress(b"x" * 40_000_000 + b"\n" + LOG.encode(), 1)
    tracemalloc.start()
    try:
        assert report(endless)["total"]["replies"] == 9
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
