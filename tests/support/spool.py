"""What waits in a test's spool."""

import os
from pathlib import Path


def spooled(tmp_path):
    """Unlike `Path.rglob`, `os.walk` passes over a folder that a job removes meanwhile."""
    files = (Path(at, name) for at, _, names in os.walk(tmp_path / "spool") for name in names)
    return sorted(file for file in files if file.suffix == ".envelope")
