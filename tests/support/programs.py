"""Outside programs, ports, and waiting."""

import fcntl
import os
import random
import shutil
import socket
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
# Below those that the kernel hands out, which anything may take while a program is starting.
PORTS = range(20_000, 32_000)
_untried = random.SystemRandom().sample(PORTS, len(PORTS))
# Without `verify`, httpx would load every certificate authority again for each request.
request = partial(httpx.request, trust_env=False, timeout=60, verify=httpx.create_ssl_context())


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


@cache
def _open_claims():
    path = Path(tempfile.gettempdir(), f"stepwatch-test-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def free_port():
    """A port that no other call returns, in any process, for as long as this one lives."""
    while True:
        port = _untried.pop()
        try:
            fcntl.lockf(_open_claims(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        return port


def wait_until(condition, seconds=40):
    """A costly condition is asked less often, which leaves the cores to what it waits for."""
    deadline = (asked_at := time.monotonic()) + seconds
    while not (result := condition()):
        now = time.monotonic()
        assert now < deadline, f"still not true after {seconds} seconds"
        time.sleep(min(max(2 * (now - asked_at), 0.05), 0.25))
        asked_at = time.monotonic()
    return result
