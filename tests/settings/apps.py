"""Apps for a uvicorn process, which starts sooner if it need not import a test module."""

from starlette.applications import Starlette
from starlette.routing import Mount

from guardmw import GuardMiddleware
from guardmw.testing import ScriptedModel


def wrapped():
    return GuardMiddleware(ScriptedModel("Hi"))


def added(model=None):
    app = Starlette(routes=[Mount("/", model or ScriptedModel("Hi"))])
    app.add_middleware(GuardMiddleware)
    return app
