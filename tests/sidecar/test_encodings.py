"""An upstream that compresses although it was asked not to."""

import gzip
import zlib

import httpx2
import pytest
from starlette.responses import Response

from tests.harness import DONE, chunk, piece
from tests.sidecar.running import ASK, CHAT, send_raw, sidecar

CALL = piece("{}", "rm", id="1") + chunk("tool_calls") + DONE


def encoded(body, encoding, **headers):
    return Response(body, headers={"content-encoding": encoding, **headers}, media_type="text/event-stream")


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("x-gzip", gzip.compress(CALL)),
        ("GZIP", gzip.compress(CALL[:50]) + gzip.compress(CALL[50:])),
        ("deflate", zlib.compress(CALL, wbits=-15)),
    ],
    ids=["x-gzip", "two members", "bare deflate"],
)
def test_every_form_that_zlib_reads_is_guarded(encoding, body, monkeypatch):
    monkeypatch.setenv("GUARDMW_DENY_TOOLS", "rm")
    with sidecar(encoded(body, encoding)) as url:
        response = httpx2.post(url + CHAT, json={**ASK, "stream": True})
    assert '"tool_denied"' in response.text
    assert "tool_calls" not in response.text


def test_another_encoding_passes_as_it_came_and_is_logged(records):
    request = b'{"model": "m", "messages": [], "stream": true}'
    headers = [("content-type", "application/json"), ("content-length", len(request))]
    with sidecar(encoded(b"\x1b\x03", "br", **{"content-digest": "sha-256=:x:"})) as url:
        response, body = send_raw(url, "POST", CHAT, headers, request)
    assert (response.status, body, response.headers["content-encoding"]) == (200, b"\x1b\x03", "br")
    assert response.headers["content-digest"] == "sha-256=:x:"
    assert [record.cause for record in records("guardmw.unguarded")] == ["encoded_response"]


def test_an_inflated_body_loses_its_digests_and_gains_a_via():
    digests = dict.fromkeys(["content-digest", "repr-digest", "etag"], "x")
    with sidecar(encoded(gzip.compress(b"a" * 200_000), "gzip", **digests)) as url:
        response, body = send_raw(url, "GET", "/")
    assert (body, response.headers["via"]) == (b"a" * 200_000, "1.1 guardmw")
    assert not {*digests, "content-encoding"} & set(response.headers)


@pytest.mark.parametrize(
    "body", [gzip.compress(b"a" * 9000)[:-6], b"\x1f\x8b not gzip"], ids=["cut", "corrupt"]
)
def test_broken_gzip_is_not_passed_off_as_whole(body, records):
    with sidecar(encoded(body, "gzip")) as url, pytest.raises(httpx2.RemoteProtocolError):
        httpx2.get(url)
    assert len(records("guardmw.upstream_broke_off")) == 1
