"""What the two processes send each other, pickled, over a private socket.

The consumer sends a `Setup`, and then one `Call` at a time. The rules answer each with `Returned`
or `Failed`. Before that they may send log lines, and look-ups, each of which gets its result.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import pyarrow as pa


class Call(NamedTuple):
    """Of a method of `passes.Runner`, without the database."""

    method: Literal["run_pass", "save", "forget_run"]
    arguments: tuple[Any, ...]


class Lookup(NamedTuple):
    """A query on the pass's snapshot, with the tables that were registered since the last."""

    sql: str
    params: Any
    tables: Mapping[str, pa.Table]
    as_arrow: bool


class Logged(NamedTuple):
    logger: str
    level: int
    text: str


class Returned(NamedTuple):
    value: Any


class Failed(NamedTuple):
    reason: str
