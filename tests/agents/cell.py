"""One cell of the matrix: an agent, a fault, and the sidecar or nothing between them."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

from guardmw.testing import ScriptedModel
from tests.agents import task
from tests.agents.agents import PROGRAMS
from tests.agents.counts import Witness
from tests.agents.script import Script, TextScript
from tests.no_tools import knowing_no_tools
from tests.servers import serve, serve_command

AGENT_SECONDS = 120  # above the longest series of retries that an agent makes
MISCOUNT = "miscount.txt"  # a cell leaves this if the log does not tell what the model did


def run(agent, fault, mode, folder):
    """The project and the logs are left in `folder`."""
    project, home, screen = folder / "project", folder / "home", folder / "agent.log"
    _write(project / task.FILE, task.BEFORE)
    script = (Script if mode.server_knows_tools else TextScript)(agent, fault, project / task.FILE)
    witness = Witness(script)
    model = ScriptedModel(witness, token_size=16)
    with serve(
        model if mode.server_knows_tools else knowing_no_tools(model), log_level="critical"
    ) as upstream:
        if mode.settings is None:
            status = _run_agent(agent, upstream, project, home, screen)
        else:
            with _sidecar(upstream, fault.settings | mode.settings, folder / "sidecar.log") as url:
                status = _run_agent(agent, url, project, home, screen)
    shutil.rmtree(home)
    if script.input_at_fault is None:
        raise RuntimeError(f"{agent.title} stopped before the fault. It wrote:\n{screen.read_text()}")
    if mode.settings is not None and (difference := witness.compare(folder / "sidecar.log", model.replies)):
        (folder / MISCOUNT).write_text(difference)
    return task.judge(project, status)


@contextmanager
def _sidecar(upstream, settings, log):
    command = [sys.executable, "-m", "guardmw.cli", "serve", "--upstream", upstream, "--port", "{port}"]
    variables = {f"GUARDMW_{name}": value for name, value in settings.items()}
    # `serve_command` prints all that the server wrote, once it has stopped.
    with log.open("w") as file, redirect_stdout(file), serve_command(*command, env=variables) as server:
        yield server.url


def _run_agent(agent, url, project, home, screen):
    for name, text in agent.files(url).items():
        _write(home / name, text)
    variables = {
        "PATH": f"{Path(shutil.which('node')).parent}:{os.defpath}",
        "HOME": str(home),
        "TMPDIR": str(home),
        "LANG": "C.UTF-8",
        "NO_COLOR": "1",
        "DO_NOT_TRACK": "1",
        "NODE_COMPILE_CACHE": str(PROGRAMS.parent / ".cache"),
    }
    with screen.open("w") as file:
        process = subprocess.Popen(
            [PROGRAMS / agent.program, *agent.options, task.PROMPT],
            cwd=project,
            env=variables | agent.variables(url),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    with suppress(subprocess.TimeoutExpired):
        process.wait(AGENT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # and whatever it has left running
    return process.wait()


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
