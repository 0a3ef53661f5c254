"""Telemetry for machine-learning jobs.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, overload

from stepwatch.client.run import Run, init
from stepwatch.errors import StepwatchError

if TYPE_CHECKING:
    import pyarrow

__all__ = ["Run", "StepwatchError", "init", "query"]


@overload
def query(
    sql: str,
    params: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    data: str | PathLike[str] | None = None,
    token: str | None = None,
    stream: Literal[False] = False,
) -> "pyarrow.Table": ...


@overload
def query(
    sql: str,
    params: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    data: str | PathLike[str] | None = None,
    token: str | None = None,
    stream: Literal[True],
) -> "pyarrow.RecordBatchReader": ...


def query(
    sql: str,
    params: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    data: str | PathLike[str] | None = None,
    token: str | None = None,
    stream: bool = False,
) -> "pyarrow.Table | pyarrow.RecordBatchReader":
    """Run one read-only SELECT, with `params` bound to `$name`, and return all its rows.

    With `stream`, they come in batches, in bounded memory. Read to the end or close the reader:
    until then it holds a snapshot, and the data folder too if no server does.
    The slim client asks a server, and opens no folder.

    Raises `StepwatchError`, here or while reading, if the query is refused or cannot finish.
    """
    if find_spec("pyarrow") is None:
        raise StepwatchError("query needs pyarrow: pip install pyarrow")
    from stepwatch.wire.ipc import OwningReader, stream_query

    params = {} if params is None else params
    rows: AbstractContextManager[pyarrow.RecordBatchReader]
    with ExitStack() as opened:
        if find_spec("stepwatch.server") is None:
            from stepwatch.client.query import find_server

            rows = stream_query(find_server(url, data, token).stream, sql, params)
        else:
            from stepwatch.access.sharing import connect_shared
            from stepwatch.settings import load

            access = opened.enter_context(connect_shared(load(url=url, data=data, token=token)))
            rows = access.stream(sql, params)
        reader = opened.enter_context(rows)
        return OwningReader(reader, opened.pop_all().close) if stream else reader.read_all()
