import os
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.site import COMMAND


@pytest.fixture
def write():
    """Writes a file in the test's folder. `python` in a shell script is the tests' own."""

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text).lstrip())
        return name

    return write


@pytest.fixture
def stored(stored):
    """These tests poll for seconds, and each look costs a pass of the consumer."""

    def query(sql):
        if sql == asked[-1]:
            time.sleep(0.4)
        asked.append(sql)
        return stored(sql)

    asked = [None]
    return query


@pytest.fixture
def supervised(stored):
    """Starts `stepwatch run` in a session of its own, sending to what `stored` reads."""
    started = []

    def start(*command, flags=(), env=None, preamble=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        program = COMMAND
        if preamble is not None:
            program = [
                sys.executable,
                "-c",
                f"{preamble}\nimport stepwatch.cli.main as m; m.main()",
            ]
        process = psutil.Popen(
            [*program, "run", *flags, "--", *map(str, command)],
            env=os.environ
            | {"PATH": path, "PYTHONPATH": "", "PYTHONUNBUFFERED": "1"}
            | (env or {}),
            **(pipes | {"text": True, "start_new_session": True} | options),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with suppress(psutil.Error):
            for member in (*process.children(recursive=True), process):
                member.kill()
        process.wait()


@pytest.fixture
def finish():
    """Waits for a command, checks how it ended, and gives its output and its errors."""

    def finish(process, returncode=0, text=""):
        output, errors = process.communicate(text)
        assert process.returncode == returncode, errors
        return output, errors

    return finish
