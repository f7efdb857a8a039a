from functools import cache

import pytest

from guardmw import Settings

_settings = cache(Settings)


@pytest.fixture(autouse=True)
def settings_are_read_once(monkeypatch):
    """These tests create thousands of parsers, and reading the same settings would take half of the time."""
    monkeypatch.setattr("guardmw.standalone.Settings", _settings)
