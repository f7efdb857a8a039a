"""Each way to use the transport, behind one blocking interface."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx
import httpx2
from anyio.from_thread import start_blocking_portal

import guardmw
from guardmw.transport import AsyncGuardTransport, GuardTransport
from tests.harness import CHAT, chat_request


@dataclass(frozen=True)
class Way:
    library: object
    mode: str  # "sync", "sync instrumented", "sync wrapped", or the name of an event loop

    def __str__(self):
        return f"{self.library.__name__} {self.mode}"

    @contextmanager
    def connect(self, url, **options):
        library = self.library
        if self.mode.startswith("sync"):
            inner = Wrapping(library.HTTPTransport(), library) if "wrapped" in self.mode else None
            transport = None if "instrumented" in self.mode else GuardTransport(inner, **options)
            with library.Client(transport=transport, base_url=url) as client:
                if not transport:
                    guardmw.instrument(client, **options)
                yield Connection(client, _SyncCalls())
            return
        client = library.AsyncClient(transport=AsyncGuardTransport(**options), base_url=url)
        with start_blocking_portal(self.mode) as portal, portal.wrap_async_context_manager(client):
            yield Connection(client, _AsyncCalls(portal))


WAYS = [
    *(Way(httpx2, mode) for mode in ("sync", "sync wrapped", "asyncio", "trio")),
    *(Way(httpx, mode) for mode in ("sync instrumented", "asyncio")),
]


def in_every_way_at_once(check):
    """Call `check(way)` for each way in a thread of its own, so that the waits for real timers overlap."""

    def run(way):
        try:
            check(way)
        except BaseException as error:
            error.add_note(f"The way was {way}.")
            raise

    with ThreadPoolExecutor(len(WAYS)) as threads:
        list(threads.map(run, WAYS))


class Wrapping:
    """A transport with a body of its own, which a sync client's guard has to read in another thread."""

    def __init__(self, inner, library):
        self.inner, self.library, self.close = inner, library, inner.close

    def handle_request(self, request):
        class Body(self.library.SyncByteStream):
            def __iter__(self):
                return iter(stream)

            def close(self):
                stream.close()

        response = self.inner.handle_request(request)
        stream, response.stream = response.stream, Body()
        return response


class _SyncCalls:
    def send(self, client, request):
        return client.send(request, stream=True)

    def chunks(self, response):
        return response.iter_bytes()

    def close(self, response):
        response.close()


class _AsyncCalls:
    def __init__(self, portal):
        self.portal = portal

    def send(self, client, request):
        return self.portal.call(lambda: client.send(request, stream=True))

    def chunks(self, response):
        async def step():
            return await anext(chunks, None)

        chunks = response.aiter_bytes()
        try:
            yield from iter(lambda: self.portal.call(step), None)
        finally:
            self.portal.call(chunks.aclose)

    def close(self, response):
        self.portal.call(response.aclose)


@dataclass
class Connection:
    client: object
    calls: object

    @contextmanager
    def stream(self, body=None, path=CHAT, **options):
        """Yield the response, and an iterator over its chunks."""
        content = json.dumps(body or chat_request())
        response = self.calls.send(
            self.client, self.client.build_request("POST", path, content=content, **options)
        )
        with ExitStack() as stack:
            stack.callback(self.calls.close, response)
            chunks = self.calls.chunks(response)
            stack.callback(chunks.close)
            yield response, chunks

    def post(self, body=None, path=CHAT, **options):
        with self.stream(body, path, **options) as (response, chunks):
            return response, b"".join(chunks)
