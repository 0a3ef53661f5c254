import shlex
from argparse import ArgumentParser
from pathlib import Path

import pytest

from stepwatch.importers.content import open_content
from stepwatch.importers.tables.options import TableLabels, parse_choices, parse_pattern, parse_size
from stepwatch.importers.tables.reader import read_readings
from stepwatch.importers.tables.text import Text


class Reader:
    """Reads a file as `stepwatch import` would with the same flags, and keeps its notes."""

    def __init__(self):
        self.notes = []
        self.path = Path("my log's.csv")
        self._flags = ArgumentParser()
        self._flags.add_argument("--column", action="append", default=[])
        self._flags.add_argument("--pattern")
        self._flags.add_argument("--limit", type=parse_size, dest="limit_bytes")
        self._flags.add_argument("--gpus", type=int)
        for name in ("--job", "--run", "--worker", "--allocator"):
            self._flags.add_argument(name)

    def __call__(self, content, flags=""):
        self.path.write_bytes(content if isinstance(content, bytes) else content.encode())
        given = vars(self._flags.parse_args(["--job", "j", *shlex.split(flags)]))
        given["pattern"] = given["pattern"] and parse_pattern(given["pattern"])
        labels = TableLabels(columns=parse_choices(given.pop("column")), **given)
        with open_content(self.path) as opened, opened.saved() as saved:
            return list(read_readings(Text(saved), self.path, labels, self.notes.append))

    def as_advised(self, content, flags=""):
        with pytest.raises(ValueError, match="stepwatch import") as refusal:
            self(content, flags)
        assert "JSON" not in str(refusal.value)
        path, *advised = shlex.split(str(refusal.value).partition("stepwatch import")[2])
        assert path == str(self.path)
        return self(content, shlex.join(advised))


@pytest.fixture
def read():
    return Reader()
