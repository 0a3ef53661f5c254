"""What the store's process and a query process say to each other, over two pipes.

The store's side sends a `Query`, and then only answers. The query process sends `Started`, any
number of `Scan`, each answered by `Scanned`, and of `Rows`, and at last `Ended`.
"""

import pickle
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from io import BufferedReader
from typing import IO, Any, cast

import pyarrow as pa

from stepwatch.errors import StepwatchError
from stepwatch.queries.limits import Capacity

_SIZES = struct.Struct("<QQ")


@dataclass(frozen=True)
class Definitions:
    """The part of a store's catalog that only a migration changes."""

    database: str
    # Each table's name, with its columns as a STRUCT type.
    tables: dict[str, str]
    # Likewise, the views that join the rows of traces to their run and their names.
    joins: dict[str, str]
    # The CREATE statements of the tables, with their sequences; of the macros; and of the views.
    create_tables: list[str]
    create_macros: list[str]
    create_views: list[str]


@dataclass(frozen=True)
class Setup:
    definitions: Definitions
    archive_folder: str
    spill_folder: str
    capacity: Capacity


@dataclass(frozen=True)
class LakeSetup:
    location: str
    # An object store's credentials are among these variables.
    environment: dict[str, str] = field(repr=False)
    spill_folder: str
    capacity: Capacity


@dataclass(frozen=True)
class Request:
    sql: str
    params: Mapping[str, Any]
    # Bound only if the query names them.
    optional_params: Mapping[str, Any]
    as_of: datetime | None
    # None for a stream.
    most_rows: int | None
    batch_rows: int
    result_mb: int


@dataclass(frozen=True)
class Query:
    request: Request
    # About how many rows each table has, for the planner.
    sizes: Mapping[str, int]
    # These two are None if the process has them from an earlier query.
    setup: Setup | LakeSetup | None
    archive_views: list[str] | None


@dataclass(frozen=True)
class Started:
    """The process is set up, and the query's time counts from now."""


@dataclass(frozen=True)
class Scan:
    """Asks for a batch of a plain SELECT's rows, after the first `offset`."""

    sql: str
    offset: int
    batch_rows: int


@dataclass(frozen=True)
class Scanned:
    """Comes with a record batch, unless no row was left."""

    is_last: bool


@dataclass(frozen=True)
class Rows:
    """Comes with part of the result, as an Arrow stream. The first may hold only the schema."""

    may_be_last: bool


@dataclass(frozen=True)
class Ended:
    error: StepwatchError | None = None
    can_go_on: bool = True


class Channel:
    """Any thread may send, and one at a time may receive."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = cast(BufferedReader, incoming), outgoing
        self._sending = threading.Lock()

    def send(self, message: object, body: pa.Buffer | bytes = b"") -> None:
        """Raises `EOFError` if the other process has ended, as `receive` does."""
        head = pickle.dumps(message)
        try:
            with self._sending:
                self._outgoing.write(_SIZES.pack(len(head), len(body)) + head)
                self._outgoing.write(memoryview(body))
                self._outgoing.flush()
        except OSError as error:
            raise EOFError from error

    def receive(self) -> tuple[Any, pa.Buffer]:
        head_bytes, body_bytes = _SIZES.unpack(self._read(_SIZES.size))
        return pickle.loads(self._read(head_bytes)), self._read(body_bytes)

    def _read(self, size: int) -> pa.Buffer:
        buffer = pa.allocate_buffer(size)
        if size and self._incoming.readinto(memoryview(buffer)) < size:
            raise EOFError
        return buffer
