"""The package as users get it, outside the checkout. It downloads, so only `make test-install` runs it."""

import re
import shlex
import subprocess
import sys
import venv

import pytest

from tests.project.pages import snippets_of, text_of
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


@pytest.mark.parametrize("name", ["README.md", "docs/quickstart.md"])
def test_a_pages_snippets_run_after_its_install_line(name, tmp_path):
    page = ROOT / name
    [line] = re.findall(r"^pip (install .*)", text_of(page), re.MULTILINE)
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"

    assert run(programs / "pip", *shlex.split(line, comments=True), cwd=ROOT)[0] == 0
    assert snippets_of(page)
    for snippet in snippets_of(page):
        assert run(programs / "python", "-I", "-c", snippet, cwd=tmp_path) == (0, "")


def test_it_installs_beside_litellms_proxy(tmp_path):
    """On a conflict, an installer would quietly go back to a LiteLLM from before the conflict."""
    dry_run = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed"]
    wanted = [f"{ROOT}[all]", "litellm[proxy]>=1.108"]
    status, output = run(*dry_run, *wanted, cwd=tmp_path)
    assert status == 0, output
