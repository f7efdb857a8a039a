import logging
import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.upper().startswith("GUARDMW_")]:
    del os.environ[name]


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture
def records(caplog):
    """A function that gives the guard's log records of one event so far."""

    def of(event="guardmw.trip"):
        return [record for record in caplog.records if record.name == "guardmw" and record.args[0] == event]

    return of


@pytest.fixture(autouse=True)
def uvicorn_logs_reach_caplog():
    """A `uvicorn.Config` sets up its loggers for the whole process, which would hide later tests' errors."""
    yield
    for name in ("uvicorn", "uvicorn.error"):
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
