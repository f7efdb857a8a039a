"""The suite's own thinning of cross products."""

import subprocess
import sys

from tests.servers import ROOT

TESTS = """
import pytest

@pytest.fixture(params="xyz")
def letter(request):
    return request.param

@pytest.mark.thinned("letter", "flag")
@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize(("a", "b"), [(a, b) for a in range(3) for b in range(3)])
def test_thin(letter, flag, a, b):
    pass

@pytest.mark.parametrize("flag", [True, False])
def test_full(letter, flag):
    pass
"""


def test_every_row_and_every_named_pair_is_kept(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    plugins = ["--disable-plugin-autoload", "-p", "tests.conftest", "-c", "pyproject.toml"]
    command = [sys.executable, "-m", "pytest", *plugins, "--collect-only", "-q", tmp_path]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    cases = [line.partition("[")[2][:-1].split("-") for line in lines if "test_thin[" in line]
    assert len(cases) == len({(a, b) for _, a, b, _ in cases}) == 9
    assert len({(letter, flag) for letter, _, _, flag in cases}) == 6
    assert sum("test_full[" in line for line in lines) == 6
