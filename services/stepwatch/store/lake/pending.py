"""The marks that wait to be published, by table: from writers, from digests, or for everything."""

from collections.abc import Sequence

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.store.archive.catalog import quote
from stepwatch.store.lake.changes import period_of
from stepwatch.store.lake.tables import DELETED_RUN, OF_TRACES, Table

_MERGED = "min(first_at) AS first_at, max(last_at) AS last_at, sum(row_count) AS row_count"
_SAME_PERIOD = "taken.name = old.name AND taken.period IS NOT DISTINCT FROM old.period"
# Marks of the same period are merged, so that an outage adds few.
_TAKE = f"""
    CREATE TEMP TABLE taken AS
    SELECT name, job, if(has_run, run, NULL) AS run, if(has_worker, worker, NULL) AS worker,
           period, removes, first_at, last_at, row_count
    FROM (SELECT source, job, run, worker, period, removes, {_MERGED}
          FROM internal.lake_changes GROUP BY ALL) JOIN feeds USING (source);
    DELETE FROM internal.lake_changes;
    INSERT INTO taken BY NAME FROM internal.lake_pending AS old SEMI JOIN taken ON {_SAME_PERIOD};
    DELETE FROM internal.lake_pending AS old WHERE EXISTS (FROM taken WHERE {_SAME_PERIOD});
    INSERT INTO internal.lake_pending BY NAME
    SELECT name, job, run, worker, period, removes, {_MERGED} FROM taken GROUP BY ALL"""

_MARK_PERIODS = """
    INSERT INTO internal.lake_pending BY NAME
    SELECT ? AS name, {period} AS period, false AS removes,
           min({time}) AS first_at, max({time}) AS last_at, count(*) AS row_count
    FROM {rows} GROUP BY ALL"""
_MARK_TABLE = "INSERT INTO internal.lake_pending (name, removes) VALUES (?, ?)"

_PART = ("job", "run", "period")
_SAME_PART = " AND ".join(f"old.{name} IS NOT DISTINCT FROM new.{name}" for name in _PART)
_DIFFERENCES = f"""
    SELECT {", ".join(f"coalesce(new.{name}, old.{name}) AS {name}" for name in _PART)},
           new.digest, least(old.first_at, new.first_at) AS first_at,
           greatest(old.last_at, new.last_at) AS last_at
    FROM (SELECT {{part}}, {{period}} AS period, min({{time}}) AS first_at,
                 max({{time}}) AS last_at, sum(hash({{values}}) >> 1) AS digest
          FROM "{{name}}" GROUP BY 1, 2, 3) AS new
    FULL JOIN (FROM internal.lake_digests WHERE name = {{quoted}}) AS old ON {_SAME_PART}
    WHERE old.digest IS DISTINCT FROM new.digest"""
_SAVE_DIFFERENCES = (
    f"""DELETE FROM internal.lake_digests AS old USING differences AS new
        WHERE name = $name AND {_SAME_PART}""",
    """INSERT INTO internal.lake_digests BY NAME
       SELECT $name AS name, * FROM differences WHERE digest IS NOT NULL""",
    """INSERT INTO internal.lake_pending BY NAME
       SELECT $name AS name, true AS removes, * EXCLUDE (digest) FROM differences""",
)


def take_changes(db: DuckDBPyConnection, tables: Sequence[Table]) -> None:
    """Give each table the marks of its sources."""
    if not db.execute("FROM internal.lake_changes LIMIT 1").fetchall():
        return
    feeds = [
        {"name": table.name, "source": source}
        | {f"has_{column}": column in table.owner for column in ("run", "worker")}
        for table in tables
        for source in (*table.sources, *([DELETED_RUN] if "run" in table.owner else []))
    ]
    db.register("feeds", pa.Table.from_pylist(feeds))
    db.execute(_TAKE)


def list_waiting(db: DuckDBPyConnection) -> set[str]:
    names = """SELECT name FROM internal.lake_pending
               UNION SELECT name FROM internal.lake_tables WHERE undo_first IS NOT NULL"""
    return {name for (name,) in db.execute(names).fetchall()}


def mark_everything(db: DuckDBPyConnection, table: Table) -> None:
    """Every row that the store has, in its archive too."""
    if table.time:
        rows = "internal.all_traces" if table.name in OF_TRACES else f'"{table.name}"'
        query = _MARK_PERIODS.format(rows=rows, time=table.time, period=period_of(table.time))
        db.execute(query, [table.name])
    else:
        db.execute(_MARK_TABLE, [table.name, not table.owner])
    db.execute("UPDATE internal.lake SET is_whole = false")


def select_differences(table: Table) -> str:
    """SQL for the parts of a compared table that are not as their digests say."""
    time = table.time or "NULL::TIMESTAMPTZ"
    # A dead letter's bytes are many, and never change. The hash of several columns is too weak a
    # mix of theirs to be summed, so the row is first made into one string.
    values = ", ".join(f'"{name}"' for name, kind in table.columns.items() if kind != "BLOB")
    return _DIFFERENCES.format(
        part="job, run" if table.owner else "NULL::VARCHAR AS job, NULL::VARCHAR AS run",
        period=period_of(time),
        time=time,
        values=f"create_sort_key(row({values}), 'ASC NULLS LAST')",
        name=table.name,
        quoted=quote(table.name),
    )


def mark_differences(db: DuckDBPyConnection, table: Table) -> None:
    """Read the marked rows in this same transaction, or they may not be what the digests say."""
    differences = db.sql(select_differences(table)).to_arrow_table()
    if differences.num_rows:
        db.register("differences", differences)
        for statement in _SAVE_DIFFERENCES:
            db.execute(statement, {"name": table.name})
