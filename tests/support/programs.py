"""Outside programs, ports, and waiting."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"


def missing(reason):
    """A user's machine may lack a program. CI may not."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need(program):
    return shutil.which(program) or missing(f"{program} is not installed")


def torch_python():
    python = ROOT / ".tools" / "torch" / "bin" / "python"
    return python if python.exists() else missing("PyTorch is not installed: run `make torch`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} seconds"
        time.sleep(0.05)
    return result
