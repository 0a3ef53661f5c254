"""The variables that take the settings, and the client itself, into the command's processes."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from stepwatch.client.launcher import find_run
from stepwatch.client.options import Options
from stepwatch.client.supervise.startup import folder

_STARTUP_PATH = str(Path(__file__).parent / "startup" / "path")
# Their compiled parts work with any later Python.
_PORTABLE = ("stepwatch", "google.protobuf", "google._upb", "psutil")


def describe_launch(options: Options, root: str) -> dict[str, str]:
    """Paths are made absolute, since the command may change its folder."""
    paths = [_STARTUP_PATH, *filter(None, [os.environ.get("PYTHONPATH")])]
    packages = {name: name for name in _PORTABLE}
    packages["zstandard"] = f"zstandard {sys.implementation.cache_tag}"
    places = ((key, _locate(name)) for name, key in packages.items())
    variables = {
        "PYTHONPATH": os.pathsep.join(paths),
        "STEPWATCH_JOB": options.origin.job,
        "STEPWATCH_SPOOL": str(options.spool),
        folder.FOLDER: root,
        folder.RUN: "" if find_run(os.environ) else options.origin.run,
        folder.PACKAGES: "\n".join(f"{key}={place}" for key, place in places if place),
    }
    if (file := Path(os.environ.get("STEPWATCH_CONFIG") or "stepwatch.toml")).is_file():
        variables["STEPWATCH_CONFIG"] = str(file.absolute())
    if options.destination.kind == "data":
        variables["STEPWATCH_DATA"] = options.destination.address
    return variables


def _locate(package: str) -> Path | None:
    spec = find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return Path(next(iter(folders))).parent if folders else None
