"""Delivers the ending of a tripped reply, and then has the app stopped."""

from time import monotonic

import anyio
from starlette.types import Message

from guardmw.asgi.client import Client, Compose
from guardmw.asgi.stopper import Stopper
from guardmw.guard.limits import or_infinity

# An app that listens for a disconnect needs no longer than this to leave a blocked `send`.
_UNBLOCK_SECONDS = 0.1


class Ending:
    def __init__(
        self,
        compose: Compose,
        client: Client,
        stopper: Stopper,
        send_timeout: float | None,
        grace: float | None,
    ) -> None:
        self.owed = True
        self._compose = compose
        self._client = client
        self._stopper = stopper
        self._send_timeout = or_infinity(send_timeout)
        self._grace = grace
        stopper.stopping = True

    async def deliver(self, request_scope: anyio.CancelScope, in_apps_send: bool) -> None:
        """Call this from a task of ours, and from the app's `send` so as to be quicker. The first does it."""
        if not self.owed:
            return
        self.owed = False
        gate = self._client.gate
        blocked = monotonic() - gate.since if gate.since else 0
        if (patience := self._send_timeout - blocked) > 0:
            with anyio.move_on_after(patience, shield=in_apps_send), self._stopper.noting_a_lost_client():
                await self._client.write(self._take_the_wire)
        self._stop_the_app()
        if gate.since:
            with anyio.CancelScope(shield=in_apps_send):
                await anyio.sleep(_UNBLOCK_SECONDS)
            if gate.since:
                request_scope.cancel()

    def _take_the_wire(self) -> list[Message]:
        self._stop_the_app()  # not sooner, or it could tear the write that was in flight
        # After a lost write, an ending would make what the client has look whole.
        return [] if self._client.torn else self._compose()

    def _stop_the_app(self) -> None:
        self._stopper.disconnect()
        self._stopper.cancel_after(self._grace)
