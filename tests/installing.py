"""The package as users get it, outside the checkout. It downloads, so only `make test-install` runs it."""

import subprocess
import sys
import venv

import pytest

from tests.servers import ROOT


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(source, tmp_path):
    if source == "wheel":
        assert run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)[0] == 0
        url = next(tmp_path.glob("guardmw-*.whl")).as_uri()
    else:
        url = f"git+file://localhost{ROOT}"  # older releases of pip want a host here
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"

    assert run(programs / "pip", "install", f"guardmw @ {url}", cwd=tmp_path)[0] == 0
    assert next(tmp_path.glob("env/lib/*/site-packages/guardmw/py.typed"))
    without_extras = "import guardmw, guardmw.formats, guardmw.testing; guardmw.GuardMiddleware(None)"
    assert run(programs / "python", "-c", without_extras, cwd=tmp_path) == (0, "")
    status, output = run(programs / "guardmw", "demo", cwd=tmp_path)
    assert status == 2 and "server" in output and "Traceback" not in output

    assert run(programs / "pip", "install", f"guardmw[server] @ {url}", cwd=tmp_path)[0] == 0
    status, output = run(programs / "guardmw", "demo", cwd=tmp_path)
    assert status == 0 and "tool_call_bytes" in output
