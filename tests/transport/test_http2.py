"""On HTTP/2 a trip resets its own stream, and leaves the connection to the others."""

import importlib
import inspect
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import anyio
import h2.config
import h2.connection
import h2.events
import httpx
import httpx2
import pytest

import guardmw
from guardmw.testing import ScriptedModel, Stall
from tests.harness import CHAT, DONE, ChatView, chat_request, chunk, piece
from tests.servers import serve, wait_until

TRIPS = {
    "denied": ({"deny_tools": "rm"}, piece("{}", "rm", id="a"), 200),
    "silent": (
        {"settings_for": lambda _, model: guardmw.Settings(idle_timeout=0.2) if model == "bad" else None},
        chunk(content="Hi"),
        200,
    ),
    "no head": (
        {"settings_for": lambda _, model: guardmw.Settings(total_timeout=0.3) if model == "bad" else None},
        None,
        504,
    ),
}


@contextmanager
def server(bad_reply, pings, first_ends=False):
    """One connection. Its first stream ends only once the second, which gets `bad_reply`, has been reset."""

    def answer():
        peer = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        peer.initiate_connection()
        with suppress(OSError), listener.accept()[0] as connection:
            while True:
                while pings and not select.select([connection], [], [], 0.02)[0]:
                    peer.ping(bytes(8))
                    connection.sendall(peer.data_to_send())
                if not (data := connection.recv(65536)):
                    return
                for event in peer.receive_data(data):
                    if isinstance(event, h2.events.StreamEnded):
                        seen.append(event.stream_id)
                        if reply := chunk(content="Good") if event.stream_id == 1 else bad_reply:
                            peer.send_headers(
                                event.stream_id, [(":status", "200"), ("content-type", "text/event-stream")]
                            )
                            peer.send_data(event.stream_id, reply)
                        if first_ends and event.stream_id == 1:
                            peer.send_data(1, chunk("stop") + DONE, end_stream=True)
                    elif isinstance(event, h2.events.StreamReset):
                        seen.append(f"reset {event.stream_id}")
                        if event.stream_id != 1 and not first_ends:
                            peer.send_data(1, chunk("stop") + DONE, end_stream=True)
                connection.sendall(peer.data_to_send())

    seen = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{CHAT}", seen


def in_threads(library, url, seen, settings):
    with (
        library.Client(http1=False, http2=True) as client,
        guardmw.instrument(client, **settings),
        ThreadPoolExecutor() as pool,
    ):
        good = pool.submit(client.post, url, json=chat_request())
        wait_until(lambda: seen)
        replies = client.post(url, json=chat_request(model="bad")), good.result()
        wait_until(lambda: all(thread.name != "guardmw upstream" for thread in threading.enumerate()), 3)
        return replies


def in_tasks(library, url, seen, settings):
    async def ask(client, model):
        replies[model] = await client.post(url, json=chat_request(model=model))

    async def main():
        async with library.AsyncClient(http1=False, http2=True) as client, anyio.create_task_group() as tasks:
            guardmw.instrument(client, **settings)
            tasks.start_soon(ask, client, "good")
            await anyio.to_thread.run_sync(wait_until, lambda: seen)
            await ask(client, "bad")

    replies = {}
    anyio.run(main, backend="trio" if library is httpx2 else "asyncio")
    return replies["bad"], replies["good"]


@pytest.mark.parametrize("library", [httpx2, httpx], ids=["httpx2", "httpx"])
@pytest.mark.parametrize("ask_both", [in_threads, in_tasks])
@pytest.mark.parametrize("trip", TRIPS)
def test_a_trip_resets_its_stream_alone(library, ask_both, trip):
    settings, bad_reply, status = TRIPS[trip]
    # Even unguarded, a thread of httpx may not see what has come for it while another waits on the socket.
    with server(bad_reply, pings=True) as (url, seen):
        bad, good = ask_both(library, url, seen, settings)
    assert (bad.status_code, b'"guardmw"' in bad.content, seen) == (status, True, [1, 3, "reset 3"])
    assert (good.http_version, ChatView(good.content).finish) == ("HTTP/2", "stop")


@pytest.mark.parametrize("library", [httpx2, httpx], ids=["httpx2", "httpx"])
def test_a_thread_that_waits_on_a_silent_connection_is_freed_and_the_connection_kept(library):
    with (
        server(chunk(content="Hi"), pings=False) as (url, seen),
        library.Client(http1=False, http2=True) as client,
        guardmw.instrument(client, idle_timeout=0.2),
        client.stream("POST", url, json=chat_request()) as reply,
    ):
        assert ChatView(reply.read()).note["reason"] == "idle_timeout"
        wait_until(lambda: all(thread.name != "guardmw upstream" for thread in threading.enumerate()), 3)
        assert seen == [1, "reset 1"] and client._transport._pool.connections[0].is_idle()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((name, name + "2") for name in ("._network_stream", "._h2_state", "._events", "_receive_event")),
        ("_write_outgoing_data", "_flush"),
        ("timeout", "seconds"),
    ],
)
def test_an_httpcore_with_other_private_parts_is_still_guarded(monkeypatch, old, new):
    for version, importer in (("11", "connection"), ("2", "http2")):
        module = importlib.import_module(f"httpcore2._sync.http{version}")
        source = inspect.getsource(module).replace(old, new).replace('get("seconds"', 'get("timeout"')
        source = source.replace(", seconds=seconds)", ", seconds)")  # the socket's keyword stays
        exec(source, changed := dict(vars(module)))
        name = f"HTTP{version}Connection"
        monkeypatch.setattr(f"httpcore2._sync.{importer}.{name}", changed[name])

    model = ScriptedModel(lambda request: ["Hi", Stall()] if request["model"] == "bad" else ["Hi"])
    with serve(model) as http1, server(chunk(content="Hi"), pings=True, first_ends=True) as (http2, _):
        for url, options in (http1 + CHAT, {}), (http2, {"http1": False, "http2": True}):
            with (
                httpx2.Client(timeout=1, **options) as client,
                guardmw.instrument(client, **TRIPS["silent"][0]),
            ):
                good, bad = (client.post(url, json=chat_request(model=name)) for name in ("good", "bad"))
            assert (ChatView(good.content).finish, ChatView(bad.content).note["reason"]) == (
                "stop",
                "idle_timeout",
            )
