"""Install uv into a folder, with nothing but Python: some systems ship it without pip or venv."""

import hashlib
import importlib.util
import re
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

UV = "uv==0.13.15"
PIP_INDEX = "https://pypi.org/simple/pip/"
PIP_WHEEL = "pip-25.0.1-py3-none-any.whl"


def download_pip(folder: Path) -> Path:
    with urllib.request.urlopen(PIP_INDEX, timeout=60) as response:
        page = response.read().decode()
    link = re.search(rf'href="([^"]*{re.escape(PIP_WHEEL)})#sha256=(\w+)"', page)
    if link is None:
        sys.exit(f"{PIP_INDEX} does not list {PIP_WHEEL}; install uv yourself and run make again")
    with urllib.request.urlopen(urllib.parse.urljoin(PIP_INDEX, link[1]), timeout=60) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != link[2]:
        sys.exit(f"{PIP_WHEEL} was damaged on the way; run make again")
    wheel = folder / PIP_WHEEL
    wheel.write_bytes(content)
    return wheel


def main(target: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        has_pip = importlib.util.find_spec("pip") is not None
        pip = ["-m", "pip"] if has_pip else [str(download_pip(Path(scratch)) / "pip")]
        arguments = ["install", "-qU", "--target", target, UV]
        return subprocess.call([sys.executable, *pip, *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
