"""Telemetry for machine-learning jobs.

The names in `__all__` are the whole Python interface. Every submodule is private.
"""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from importlib.util import find_spec
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal, overload

from stepwatch.client.run import Run, init
from stepwatch.errors import StepwatchError, UsageError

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
    lake: bool | str | PathLike[str] = False,
    spark: str | None = None,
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
    lake: bool | str | PathLike[str] = False,
    spark: str | None = None,
    stream: Literal[True],
) -> "pyarrow.RecordBatchReader": ...


def query(
    sql: str,
    params: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    data: str | PathLike[str] | None = None,
    token: str | None = None,
    lake: bool | str | PathLike[str] = False,
    spark: str | None = None,
    stream: bool = False,
) -> "pyarrow.Table | pyarrow.RecordBatchReader":
    """Run one read-only SELECT, with `params` bound to `$name`, and return all its rows.

    With `stream`, they come in batches, in bounded memory. Read to the end or close the reader:
    until then it holds a snapshot, and the data folder too if no server does.
    The slim client asks a server, and opens no folder.

    With `lake`, which is True or a lake's folder or URL, it reads the whole fleet's lake. With
    `spark`, a Spark Connect address, it does so there, as Spark SQL with `:name` for parameters.
    It warns if it sees only one shard of several, or if a shard is far behind in the lake.

    Raises `StepwatchError`, here or while reading, if the query is refused or cannot finish.
    """
    if find_spec("pyarrow") is None:
        raise StepwatchError("query needs pyarrow: pip install pyarrow")
    from stepwatch.wire.ipc import OwningReader, stream_query
    from stepwatch.wire.scope import OneShard

    params = {} if params is None else params
    rows: AbstractContextManager[pyarrow.RecordBatchReader]
    with ExitStack() as opened:
        is_slim = find_spec("stepwatch.server") is None
        if lake or spark is not None:
            if is_slim:
                raise UsageError("stepwatch-client cannot read a lake: install stepwatch[lake]")
            if url is not None or data is not None:
                raise UsageError("a query of the lake asks no store, so leave out url= and data=")
            from stepwatch.access.lake import LakeAccess
            from stepwatch.settings import load

            location = fspath(lake) if lake and lake is not True else None
            fleet = LakeAccess(load(lake=location), spark)
            if fleet.freshness.behind or fleet.freshness.unpublished:
                warnings.warn(fleet.freshness.describe(), stacklevel=2)
            rows = fleet.stream(sql, params)
        elif is_slim:
            from stepwatch.client.query import find_server

            rows = stream_query(find_server(url, data, token).stream, sql, params)
        else:
            from stepwatch.access.sharing import connect_shared
            from stepwatch.settings import load

            access = opened.enter_context(connect_shared(load(url=url, data=data, token=token)))
            rows = access.stream(sql, params)
        reader = opened.enter_context(rows)
        if shard := OneShard.find(reader.schema.metadata):
            warnings.warn(shard.describe("stepwatch.query(..., lake=True)"), stacklevel=2)
        return OwningReader(reader, opened.pop_all().close) if stream else reader.read_all()
