"""Runs a query to its end: a user's in a query process, and one of our own in this process."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.queries.execution import Execution
from stepwatch.queries.limits import Limits, explain, too_slow
from stepwatch.queries.messages import Request
from stepwatch.queries.pool import find_pool, wait_for_turn
from stepwatch.store.database import Store

__all__ = ["Limits", "Result", "run_fixed_query", "run_query"]

_BATCH_ROWS = 65_536


@dataclass(frozen=True)
class Result:
    table: pa.Table
    truncated: bool


def run_query(
    store: Store,
    sql: str,
    params: Mapping[str, Any],
    limits: Limits,
    as_of: datetime | None = None,
    optional_params: Mapping[str, Any] | None = None,
) -> Result:
    """A user's query. Parameters are bound to `$name`, the optional ones only if it names them.

    A query that is refused, wrong or past a limit raises `BadInputError`. One that gets no turn in
    time, or whose process is killed from outside, raises `UnavailableError`.
    """
    pool, most_rows = find_pool(limits, store), limits.rows + 1
    batch_rows = min(most_rows, limits.batch_rows)
    request = Request(
        sql, params, optional_params or {}, as_of, most_rows, batch_rows, limits.result_mb
    )
    with (
        wait_for_turn(pool.rule_turns if limits.is_live_rule else pool.user_turns, limits),
        closing(Execution(pool, store, request, limits)) as execution,
    ):
        parts = []
        while (rows := execution.read()) is not None:
            parts.append(rows)
    return _cut(pa.concat_tables(parts), limits.rows)


def run_fixed_query(store: Store, sql: str, params: Mapping[str, Any], limits: Limits) -> Result:
    """For SQL that is written in our source. It waits for no turn, and shares the store's memory.

    Only the parameters may come from a user. A wrong or slow query raises `BadInputError`.
    """
    batches, count = [], 0
    with store.cursor() as db, _guarded(db, limits.seconds):
        db.execute("BEGIN TRANSACTION READ ONLY")
        batch_rows = min(limits.rows + 1, _BATCH_ROWS)
        with db.sql(sql, params=dict(params)).to_arrow_reader(batch_rows) as reader:
            for batch in reader:
                batches.append(batch)
                if (count := count + batch.num_rows) > limits.rows:
                    break
            return _cut(pa.Table.from_batches(batches, reader.schema), limits.rows)


def _cut(table: pa.Table, most_rows: int) -> Result:
    return Result(table.slice(0, most_rows), table.num_rows > most_rows)


@contextmanager
def _guarded(db: DuckDBPyConnection, seconds: float) -> Iterator[None]:
    """Stops the block after `seconds`, and turns the query's faults into `BadInputError`."""
    done, expired = threading.Event(), threading.Event()

    def watch() -> None:
        # An interrupt that falls between two statements is lost, so keep sending them.
        pause = seconds
        while not done.wait(pause):
            expired.set()
            db.interrupt()
            pause = 0.05

    watcher = threading.Thread(target=watch, name="query-deadline", daemon=True)
    watcher.start()
    try:
        yield
    except (duckdb.FatalException, duckdb.ConnectionException):
        raise
    # An error that comes up while fetching arrives through Arrow, as one of its own.
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if expired.is_set():
            raise too_slow(seconds) from error
        if isinstance(error, duckdb.InterruptException):
            raise
        raise explain(error) from error
    finally:
        done.set()
        watcher.join()
