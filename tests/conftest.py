import gc
import logging
import os
from pathlib import Path

import anyio
import certifi
import pytest
from hypothesis import HealthCheck, settings

from tests import thinning
from tests.reliability.clock import Clock

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.upper().startswith("GUARDMW_")]:
    del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all that @thinned and sample() leave out")


def pytest_configure(config):
    thinning.every_case = config.getoption("--every-case")
    # Hypothesis asks the collector who refers to its generator, and `gc.freeze` below hides the answer.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the SDKs makes millions of objects and little garbage, so the collector need not run."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not thinning.every_case:
        spare = thinning.left_out(items)
        items[:] = [item for item in items if item not in spare]
        config.hook.pytest_deselected(items=list(spare))


def pytest_runtest_setup():
    """A `uvicorn.Config` sets up its loggers for the whole process, which would hide later tests' errors."""
    for logger in map(logging.getLogger, ("uvicorn", "uvicorn.error")):
        logger.handlers.clear()
        logger.propagate = True
        if logger.level:  # setting a level visits every logger
            logger.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Each full collection would walk the imported SDKs, for about a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def quick_clients(request):
    """Each HTTP client loads all the trusted certificates, which these tests on loopback never use."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name in ("asgi", "clients", "reliability", "sidecar", "testing", "transport"):
            patch.setenv("SSL_CERT_FILE", request.getfixturevalue("one_certificate"))
        yield


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("trust") / "one.pem"
    path.write_text("".join(Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----\n")[:2]))
    return str(path)


@pytest.fixture
def virtual_clock(monkeypatch):
    """For async tests, and for `anyio.run`, through which `guard` and `ask` go."""
    clock = Clock("asyncio", monkeypatch)
    monkeypatch.setattr(anyio, "run", clock.run)
    return clock


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    if "virtual_clock" in request.fixturenames:
        return request.param, request.getfixturevalue("virtual_clock").options_for(request.param)
    return request.param


@pytest.fixture
def records(caplog):
    """A function that gives the guard's log records of one event so far."""

    def of(event="guardmw.trip"):
        return [record for record in caplog.records if record.name == "guardmw" and record.args[0] == event]

    return of
