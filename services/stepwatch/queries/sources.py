"""What a query reads, as the process that started it sees that: a store, or the lake."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.errors import StepwatchError, UnavailableError, explain_os_errors
from stepwatch.queries.child import Child
from stepwatch.queries.limits import Capacity
from stepwatch.queries.messages import Channel, LakeSetup, Query, Request, Scan, Scanned, Setup
from stepwatch.queries.snapshot import Snapshot
from stepwatch.store.database import Store


class Source(Protocol):
    def prepare(self, child: Child, request: Request, capacity: Capacity) -> Query:
        """With whatever the process does not have from an earlier query."""

    def answer(self, scan: Scan, channel: Channel) -> None: ...

    def label(self, rows: pa.Table) -> pa.Table:
        """Marks a result that covers only part of a fleet."""

    def interrupt(self) -> None:
        """Called from another thread."""

    def find_outage(self) -> StepwatchError | None: ...


@contextmanager
def open_source(target: "Store | LakeSource") -> Iterator[Source]:
    if isinstance(target, LakeSource):
        yield target
    else:
        with target.cursor() as db, closing(Snapshot(target, db)) as snapshot:
            yield StoreSource(target, db, snapshot)


@dataclass(frozen=True)
class StoreSource:
    store: Store
    db: DuckDBPyConnection
    snapshot: Snapshot

    def prepare(self, child: Child, request: Request, capacity: Capacity) -> Query:
        catalog = self.snapshot.catalog
        # The store empties `staging` when it opens, should this process have been killed.
        spill = self.store.folder.resolve() / "staging" / f"query-{child.pid}"
        setup = Setup(catalog.definitions, catalog.archive_folder, str(spill), capacity)
        is_new = setup != child.setup
        has_views = not is_new and catalog.archive_views == child.archive_views
        child.setup, child.archive_views = setup, catalog.archive_views
        views = None if has_views else catalog.archive_views
        return Query(request, catalog.sizes, setup if is_new else None, views)

    def answer(self, scan: Scan, channel: Channel) -> None:
        batch, is_last = self.snapshot.read(scan)
        channel.send(Scanned(is_last), b"" if batch is None else batch.serialize())
        self.snapshot.read_ahead()

    def label(self, rows: pa.Table) -> pa.Table:
        shard = self.snapshot.shard
        return rows if shard is None else rows.replace_schema_metadata(shard.to_metadata())

    def interrupt(self) -> None:
        self.db.interrupt()

    def find_outage(self) -> StepwatchError | None:
        # A closing store waits for its cursors, and its interrupt does not reach an idle one.
        return None if self.store.is_open else UnavailableError("the store is closed")


@dataclass(frozen=True)
class LakeSource:
    """The query process reads the lake itself, with this process's credentials."""

    # Not a relative path, since this process may change its folder between two queries.
    location: str

    def prepare(self, child: Child, request: Request, capacity: Capacity) -> Query:
        if child.setup is None:
            with explain_os_errors("make a folder for the query's temporary files"):
                spill = tempfile.mkdtemp(prefix="stepwatch-query-")
        else:
            spill = child.setup.spill_folder
        environment = {k: v for k, v in os.environ.items() if not k.startswith("STEPWATCH_")}
        child.setup = LakeSetup(self.location, environment, spill, capacity)
        return Query(request, {}, child.setup, None)

    def answer(self, scan: Scan, channel: Channel) -> None:
        raise AssertionError("a query of the lake asks for no scan")

    def label(self, rows: pa.Table) -> pa.Table:
        return rows

    def interrupt(self) -> None:
        pass

    def find_outage(self) -> None:
        return None
