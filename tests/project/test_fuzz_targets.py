"""The fuzz targets still run. `make fuzz` is what explores them."""

import importlib

import pytest

import fuzz


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_a_target_passes_its_seeds(name):
    target = importlib.import_module(f"fuzz.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)
