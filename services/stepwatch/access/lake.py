"""How a command queries the lake: with DuckDB in a query process, or on a Spark Connect server."""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from stepwatch.errors import BadInputError, UnavailableError, UsageError
from stepwatch.queries.freshness import Freshness
from stepwatch.queries.guard import Result
from stepwatch.queries.limits import Capacity, Limits, too_large
from stepwatch.queries.pool import find_lake_pool
from stepwatch.queries.sources import LakeSource
from stepwatch.queries.stream import Stream
from stepwatch.settings import Settings
from stepwatch.store.lake.place import Place, list_tables
from stepwatch.wire.params import as_sent

# For the first requests, which are small, and tell whether the object store is there at all.
_QUICK = {"max_retries": "1", "connect_timeout": "3s", "timeout": "5s"}


class LakeAccess:
    """It only reads. Freshness is read first, so a later query has at least those rows."""

    def __init__(self, settings: Settings, spark: str | None = None) -> None:
        if settings.lake is None:
            raise UsageError(
                "no lake is set: give its folder or URL in STEPWATCH_LAKE, "
                "or as `lake` in stepwatch.toml"
            )
        self._place, self._spark = Place(settings.lake), spark
        self._limits = _choose_limits(settings)
        if spark is None:
            find_lake_pool(self._limits).warm_up()
        self.freshness = _read_freshness(settings)

    def run_sql(self, sql: str) -> Result:
        """At most `query_rows` rows."""
        most_rows, most_mb = self._limits.rows, self._limits.result_mb
        batches, rows, size_bytes = [], 0, 0
        with self.stream(sql, {}) as reader:
            for batch in reader:
                batches.append(kept := batch.slice(0, most_rows - rows))
                if (size_bytes := size_bytes + kept.nbytes) > most_mb << 20:
                    raise too_large("the result", most_mb)
                if (rows := rows + batch.num_rows) > most_rows:
                    break
            return Result(pa.Table.from_batches(batches, reader.schema), rows > most_rows)

    @contextmanager
    def stream(self, sql: str, params: Mapping[str, Any]) -> Iterator[pa.RecordBatchReader]:
        """Every row. Reading raises `StepwatchError` rather than end early."""
        params = as_sent(params)
        rows: AbstractContextManager[Any]
        if self._spark is None:
            rows = closing(Stream(LakeSource(self._place.url), sql, params, self._limits))
        else:
            rows = self._ask_spark(self._spark, sql, params)
        with rows as batches:
            schema = batches.schema.with_metadata(self.freshness.to_metadata())
            yield pa.RecordBatchReader.from_batches(schema, batches)

    def _ask_spark(
        self, address: str, sql: str, params: Mapping[str, Any]
    ) -> AbstractContextManager[pa.RecordBatchReader]:
        try:
            with warnings.catch_warnings():
                # PySpark warns about versions of pandas, which is not used here.
                warnings.simplefilter("ignore", FutureWarning)
                from stepwatch.queries import spark
        # Under `python -c`, PySpark exits if one of its own dependencies is missing.
        except (ImportError, SystemExit) as error:
            raise UsageError(
                "a query on Spark needs PySpark's client: run `pip install 'stepwatch[spark]'`"
            ) from error
        # Spark takes seconds to open a table, so it gets only those that the query may mean.
        words = set(re.findall(r"\w+", sql.lower()))
        may_mean_any = bool(words & {"show", "identifier"})
        views = {}
        with self._place.explained("read"):
            for name, schema in list_tables().items():
                if name in words or may_mean_any:
                    is_published = self._place.open_table(name) is not None
                    location = f"{self._place.url}/{name}" if is_published else None
                    views[name] = spark.View(schema, location)
        return spark.stream_from_spark(address, views, sql, params)


def _choose_limits(settings: Settings) -> Limits:
    """No server needs protecting, so by default a query has all the memory, and any time."""
    processes = settings.query_processes if settings.was_given("query_processes") else 1
    return replace(
        Limits.of(settings),
        seconds=settings.query_seconds if settings.was_given("query_seconds") else math.inf,
        idle_seconds=math.inf,
        capacity=Capacity(processes, settings.query_memory_mb, settings.query_disk_mb),
    )


def _read_freshness(settings: Settings) -> Freshness:
    place = Place(settings.lake or "")
    if place.storage_options is not None:
        place.storage_options = place.storage_options | _QUICK
    with place.explained("read"):
        if place.folder and not place.folder.is_dir():
            raise UnavailableError(f"there is no lake at {place.url}: it is not a folder")
        statuses = place.read_statuses()
    if not statuses:
        raise BadInputError(
            f"there is no lake at {place.url}: no consumer has published to it. "
            "Check the `lake` setting, and `stepwatch status`"
        )
    return Freshness.of(statuses, settings.shards, settings.lake_seconds, datetime.now(UTC))
