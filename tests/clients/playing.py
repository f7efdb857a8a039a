"""Plays many scenes to one client at once."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.clients.drivers import DRIVERS, runs
from tests.clients.scenes import model_name

every_client = pytest.mark.parametrize("client", DRIVERS, ids=" ".join)


async def play_all(client, url, cases):
    """For each `(release, scene)`, the tool's runs and how the client ended."""

    async def play(ask, scene):
        runs.set([])
        try:
            async with asyncio.timeout(60):
                await ask(scene.prompt)
        except Exception as error:
            return runs.get(), f"raises {type(error).__name__}"
        return runs.get(), "returns"

    async with AsyncExitStack() as stack:
        names = {model_name(release, scene.cause) for release, scene in cases}
        askers = {name: await stack.enter_async_context(DRIVERS[client](url, name)) for name in names}
        plays = (play(askers[model_name(release, scene.cause)], scene) for release, scene in cases)
        return dict(zip(cases, await asyncio.gather(*plays), strict=True))
