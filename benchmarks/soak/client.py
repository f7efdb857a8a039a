"""The soak's clients, on bare sockets so that they can read slowly, stop reading or leave."""

import asyncio
import json
import socket
from contextlib import suppress
from traceback import extract_tb

import h11

from tests.reliability.readers import has_ended, read, whole_calls, without_stand_ins
from tests.reliability.streams import PATHS, TOOLS

_SOCKET_BUFFER = 8192
_SLOW_PAUSE = 0.02


async def _exchange(port, method, target, headers=(), body=b"", pause=None):
    """Give the body, and whether it was complete. `await pause(body)` comes before each read; True leaves."""
    loop, http, received = asyncio.get_running_loop(), h11.Connection(h11.CLIENT), bytearray()
    headers = [("host", "127.0.0.1"), ("content-length", str(len(body))), *headers]
    request = (h11.Request(method=method, target=target, headers=headers), h11.Data(body), h11.EndOfMessage())
    with socket.socket() as connection, suppress(h11.RemoteProtocolError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
        connection.setblocking(False)
        await loop.sock_connect(connection, ("127.0.0.1", port))
        await loop.sock_sendall(connection, b"".join(map(http.send, request)))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                received += event.data
            elif isinstance(event, h11.Response):
                assert event.status_code == 200, f"status {event.status_code}"
            elif pause and await pause(received):
                break
            else:
                http.receive_data(await loop.sock_recv(connection, 65536))
    return bytes(received), http.their_state is h11.DONE


async def ask(port, target):
    return json.loads((await _exchange(port, "GET", target))[0])


async def run_stream(port, plan, server_idle):
    """Give what is wrong with the reply, if anything."""

    async def pause(received):
        if plan.kind == "slow":
            await asyncio.sleep(_SLOW_PAUSE)
        elif plan.kind == "deaf":
            await server_idle.wait()
        # The last of the prose comes just before the call that is held.
        return plan.kind == "leave" and "é".encode() in received

    headers, request = [("x-request-id", plan.name)], json.dumps(plan.request).encode()
    try:
        _check(plan, *await _exchange(port, "POST", PATHS[plan.dialect], headers, request, pause))
    except Exception as error:
        return f"{plan.name}: {error!r} at `{extract_tb(error.__traceback__)[-1].line}`"


def _check(plan, body, complete):
    assert complete == plan.is_complete, f"complete is {complete}"
    if not plan.request["stream"]:
        return _expect(_document(plan.dialect, json.loads(body)), (plan.prose, plan.whole_calls))
    view = read(plan.dialect, body)
    _expect(has_ended(plan.dialect, view), complete)
    if plan.kind in ("healthy", "whole", "slow"):
        _expect((view.first.text, whole_calls(view)), (plan.prose, plan.whole_calls))
        _expect((view.first.stop, view.reasons), ("normal", set()))
    else:
        calls = whole_calls(view)
        _expect(without_stand_ins(calls, TOOLS) if plan.kind == "runaway" else calls, [])
        _expect(len(view.reasons), int(complete))
        assert view.reasons <= set(plan.trips), view.reasons
        assert plan.release == "stream" or len(calls) == len(view.first.calls), "part of a held call came out"


def _document(dialect, reply):
    if dialect == "completions":
        return reply["choices"][0]["text"], []
    if dialect == "messages":
        text, *calls = reply["content"]
        return text["text"], [(call["name"], call["input"]) for call in calls]
    if dialect == "chat":
        message = reply["choices"][0]["message"]
        text, calls = message["content"], [call["function"] for call in message["tool_calls"]]
    else:
        message, *calls = reply["output"]
        text = message["content"][0]["text"]
    return text, [(call["name"], json.loads(call["arguments"])) for call in calls]


def _expect(got, wanted):
    assert got == wanted, f"{got!r:.200} in place of {wanted!r:.200}"
