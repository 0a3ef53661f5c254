"""Opening a copy of an empty store takes a quarter of the time of running every migration."""

import tempfile
from functools import cache
from pathlib import Path

from stepwatch.store.database import FILE_NAME, Store


@cache
def _read_empty_store():
    with tempfile.TemporaryDirectory() as folder:
        Store(Path(folder)).close()
        return Path(folder, FILE_NAME).read_bytes()


def ensure_store(folder):
    """Returns the folder, in which there is now a store."""
    folder.mkdir(exist_ok=True)
    if not (folder / FILE_NAME).exists():
        (folder / FILE_NAME).write_bytes(_read_empty_store())
    return folder
