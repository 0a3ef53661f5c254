"""A summary of each shard's runs and alerts, which the others keep for when it is down."""

import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from stepwatch.errors import explain_os_errors
from stepwatch.reports.hosts import STAYS
from stepwatch.reports.runs import IMPORTS, Query
from stepwatch.web.shards.questions import Question
from stepwatch.web.shards.tables import Tables, pack, querying, unpack

# Of ended runs, and of resolved alerts. All that are running or open are kept.
MOST_ENDED = 2000
# A snapshot is used again until it is 100 times as old as it took to make, within these bounds.
_FRESH_SECONDS, _OLD_SECONDS = 2, 60

_RUNS = f"""
    SELECT *, count(*) OVER () AS total FROM runs {IMPORTS}
    QUALIFY status = 'running'
        OR (job, run) IN (SELECT (job, run) FROM alerts WHERE state <> 'resolved')
        OR row_number() OVER (PARTITION BY status = 'running'
                              ORDER BY coalesce(imported_at, last_seen_at) DESC) <= $most"""
_ALERTS = """
    SELECT *, count(*) OVER () AS total FROM alerts
    QUALIFY state <> 'resolved'
        OR row_number() OVER (PARTITION BY state ORDER BY resolved_at DESC) <= $most"""
_STAYS = f"""
    FROM ({STAYS})
    SEMI JOIN (SELECT unnest($jobs::VARCHAR[]) AS job, unnest($runs::VARCHAR[]) AS run)
        USING (job, run)"""
# The store's names, with the columns that questions use.
_VIEWS = """
    CREATE VIEW runs AS SELECT * EXCLUDE (imported_at, total) FROM kept_runs;
    CREATE VIEW alerts AS SELECT * EXCLUDE (total) FROM kept_alerts;
    CREATE VIEW internal.workers AS
        SELECT job, run, NULL::VARCHAR AS worker, started_at, imported_at AS stored_at, tags
        FROM kept_runs UNION ALL BY NAME SELECT job, run, host FROM stays;
    CREATE VIEW internal.deaths AS SELECT job, run, host FROM stays WHERE deaths > 0"""


class OwnSnapshot:
    """Made when a peer asks, and shared among all of them."""

    def __init__(self, query: Query, most_ended: int = MOST_ENDED) -> None:
        self._query, self._most_ended = query, most_ended
        self._lock = threading.Lock()
        self._latest, self._expires = ("", b""), 0.0

    def read(self) -> tuple[str, bytes]:
        """A tag that changes with the content, and the content."""
        with self._lock:
            if (began := time.monotonic()) >= self._expires:
                now = datetime.now(UTC)
                self._latest = f'"{now.isoformat()}"', pack(self._take(now))
                took = time.monotonic() - began
                self._expires = began + min(max(100 * took, _FRESH_SECONDS), _OLD_SECONDS)
            return self._latest

    def _take(self, now: datetime) -> Tables:
        runs, alerts = (self._query(sql, {"most": self._most_ended}) for sql in (_RUNS, _ALERTS))
        names = {"jobs": runs["job"].to_pylist(), "runs": runs["run"].to_pylist()}
        everything = {"words": [], "since": datetime.min.replace(tzinfo=UTC)}
        is_cut = any(len(kept) and kept["total"][0].as_py() > len(kept) for kept in (runs, alerts))
        return {
            "about": pa.table({"taken_at": [now], "is_cut": [is_cut]}),
            "kept_runs": runs,
            "kept_alerts": alerts,
            "stays": self._query(_STAYS, names | everything),
        }


@dataclass(frozen=True)
class Recalled:
    tables: Tables
    taken_at: datetime
    is_cut: bool
    """Whether the shard had more ended runs or resolved alerts than are kept."""


class PeerSnapshots:
    """A file for each peer. So they take no memory, and outlast a restart."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keep(self, shard: int, content: bytes) -> None:
        """From one thread for each shard."""
        path = self._find(shard)
        with explain_os_errors(f"write {path}"):
            self._folder.mkdir(exist_ok=True)
            path.with_suffix(".new").write_bytes(content)
            path.with_suffix(".new").replace(path)

    def recall(self, shard: int, question: Question) -> Recalled | None:
        """None if there is no snapshot, or a crash has damaged it."""
        try:
            tables = unpack(self._find(shard).read_bytes())
        except (OSError, ValueError):
            return None
        if tables.keys() != {"about", "kept_runs", "kept_alerts", "stays"}:
            return None
        with querying(tables, _VIEWS) as query:
            answer = {name: query(*asked) for name, asked in question.for_snapshot().items()}
        return Recalled(answer, **tables["about"].to_pylist()[0])

    def _find(self, shard: int) -> Path:
        return self._folder / f"shard-{shard}.arrows"
