"""Runs each program in a process of its own, forked from a Python that has done the slow imports once."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.servers import ROOT

PARENT = """
import gc, json, os, sys

exec(sys.argv[1], {})
gc.freeze()  # or each child would copy every page as it exits
for line in sys.stdin:
    if not os.fork():
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
else:
    sys.exit()

program, *paths = json.loads(line)
for number, path in enumerate([os.devnull, *paths]):
    os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC), number)
exec(program, {})
"""


@contextmanager
def forking_python(imports):
    """Yield a function that runs a program, asserts that it succeeds, and gives its stdout and stderr."""

    def run(program):
        paths = [f"{directory}/stdout", f"{directory}/stderr"]
        print(json.dumps([program, *paths]), file=parent.stdin, flush=True)
        status = int(parent.stdout.readline())
        stdout, stderr = (Path(path).read_text() for path in paths)
        assert status == 0, stderr
        return stdout, stderr

    command = [sys.executable, "-W", "ignore", "-c", PARENT, imports]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as parent,
    ):
        yield run
