"""`guardmw.instrument`. A client asks `_transport_for_url` for each request's transport, so that is wrapped.

A wrapper stays once it is in place, and does nothing while no guard is on. Taking it out could undo the
patch of another library.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType
from typing import Any, Self, cast

from guardmw.transport._engines import ClientEngine
from guardmw.transport._library import LIBRARIES
from guardmw.transport._sending import AsyncGuarded, SyncGuarded
from guardmw.violations import Unguarded, UnguardedCause

_OWN_GUARDS = "_guardmw"  # the attribute of a client that has been instrumented by itself
_AIOHTTP_HINT = "this google-genai client sends async requests with aiohttp; give it an httpx_async_client"

_guards: list["Instrumentation"] = []  # those that apply to every client in the process


class Instrumentation:
    """What `instrument` returns. As a context manager, it calls `uninstrument` on exit."""

    def __init__(self, engine: ClientEngine, guards: list["Instrumentation"]) -> None:
        self._engine = engine
        self._guards = guards
        guards.append(self)

    def uninstrument(self) -> None:
        """Undo this one call of `instrument`. Replies that are under way stay guarded."""
        if self in self._guards:
            self._guards.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.uninstrument()


def instrument(client: Any = None, **settings: Any) -> Instrumentation:
    """Guard the model replies of every httpx and httpx2 client in the process, or of one `client`.

    The keywords are those of `GuardMiddleware`, and win over the `GUARDMW_` variables. Raises SettingsError.
    """
    libraries = [import_module(name) for name in LIBRARIES if find_spec(name)]
    if not libraries:
        raise ImportError("guardmw.instrument guards httpx and httpx2, and neither is installed")
    guards = _guards
    if client is not None:
        http = getattr(client, "_client", client)  # where the SDKs keep theirs
        if not any(isinstance(http, library.Client | library.AsyncClient) for library in libraries):
            raise TypeError(
                f"expected a client of httpx or httpx2, not {type(client).__name__}. "
                "For any other SDK's client, call instrument() with none"
            )
        guards = vars(http).setdefault(_OWN_GUARDS, [])
    engine = ClientEngine(settings)
    for library in libraries:
        _wrap(library.Client, "_transport_for_url", _guarded_by(SyncGuarded))
        _wrap(library.AsyncClient, "_transport_for_url", _guarded_by(AsyncGuarded))
        _wrap(library.AsyncClient, "_init_transport", _reach_google_genai)
    _reach_google_genai()
    return Instrumentation(engine, guards)


def _wrap(owner: type, name: str, change: Callable[[Any, Any], Any]) -> None:
    """Have a method return `change(self, what it returned)`."""
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return change(self, method(self, *arguments, **keywords))

    if getattr(method, "__code__", None) is not cast(FunctionType, wrapper).__code__:
        setattr(owner, name, wrapper)


def _engines_of(client: Any) -> list[ClientEngine]:
    return [guard._engine for guard in _guards + vars(client).get(_OWN_GUARDS, [])]


def _guarded_by(kind: type[SyncGuarded | AsyncGuarded]) -> Callable[[Any, Any], Any]:
    return lambda client, transport: (
        kind(engines, transport) if (engines := _engines_of(client)) else transport
    )


def _reach_google_genai(client: Any = None, transport: Any = None) -> Any:
    """Patch google-genai if the program has imported it. Importing it here would take seconds.

    This also runs whenever an `AsyncClient` is made, since each google-genai client makes one.
    """
    sdk_client = getattr(sys.modules.get("google.genai._api_client"), "BaseApiClient", None)
    if sdk_client and hasattr(sdk_client, "_use_aiohttp"):
        _wrap(sdk_client, "_use_aiohttp", _keeps_aiohttp)
    return transport


def _keeps_aiohttp(sdk: Any, prefers_aiohttp: bool) -> bool:
    """google-genai prefers aiohttp, if installed, to its async httpx client. Only httpx is guarded."""
    # Its constructor must get the true answer, or it skips a set-up that it needs after `uninstrument`.
    is_built = hasattr(sdk, "_async_client_session_request_args")
    engines = [guard._engine for guard in _guards if guard._engine.settings.enabled]
    if not (prefers_aiohttp and is_built and engines):
        return prefers_aiohttp
    options = sdk._http_options
    for_aiohttp_only = set(options.async_client_args or ()) - set(sdk._async_httpx_client_args)
    if sdk._async_httpx_client and not (for_aiohttp_only or getattr(options, "aiohttp_client", None)):
        return False
    engines[-1].unguarded.report("", Unguarded(UnguardedCause.UNKNOWN_REQUEST, hint=_AIOHTTP_HINT))
    return True
