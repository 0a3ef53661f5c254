"""Which shard a store is, and the runs that it keeps though their job has moved."""

from collections.abc import Iterator

import pyarrow as pa
from duckdb import DuckDBPyConnection

from stepwatch.alert_settings import OWN_JOB
from stepwatch.errors import UsageError
from stepwatch.store.database import Store, append
from stepwatch.topics.shard_map import Announcement, Run, ShardMap
from stepwatch.wire.v1.envelope_pb2 import Envelope

_PLACE = "SELECT shard, shards FROM internal.shard"
# An envelope that holds only drops, or only the debugger's descriptions, makes no worker.
_HELD = """
    SELECT job, run FROM internal.workers
    UNION SELECT job, run FROM drops WHERE job <> $own_job
    UNION SELECT job, run FROM graph_nodes
    UNION SELECT job, run FROM internal.calls
    UNION SELECT job, run FROM internal.op_stacks
    UNION SELECT job, run FROM internal.files"""
_STAGED = "SELECT any_value(bytes) FROM internal.parts GROUP BY producer_id, sequence"


def read_place(store: Store) -> tuple[int, int] | None:
    """Which shard the store is, and of how many. None for a single store."""
    with store.cursor() as db:
        return next(iter(db.execute(_PLACE).fetchall()), None)


def read_membership(db: DuckDBPyConnection) -> Announcement | None:
    """None for a store that is new. A single store that holds anything is shard 0 of 1."""
    if places := db.execute(_PLACE).fetchall():
        [(shard, shards)] = places
        kept = db.execute("SELECT job_name, run_name FROM internal.kept_runs").fetchall()
        return Announcement(shard, shards, frozenset(kept))
    return Announcement(0, 1) if next(list_held(db), None) else None


def save_membership(db: DuckDBPyConnection, membership: Announcement) -> None:
    db.execute("DELETE FROM internal.shard; DELETE FROM internal.kept_runs")
    if membership.shards > 1:
        place = [membership.shard, membership.shards]
        db.execute("INSERT INTO internal.shard VALUES (?, ?)", place)
    if membership.kept:
        columns = [list(names) for names in zip(*membership.kept, strict=True)]
        append(db, "internal.kept_runs", pa.table(columns, ["job_name", "run_name"]))


def list_held(db: DuckDBPyConnection) -> Iterator[Run]:
    """Every run of which the store has an envelope, or a part of one."""
    yield from db.execute(_HELD, {"own_job": OWN_JOB}).fetchall()
    for (value,) in db.execute(_STAGED).fetchall():
        part = Envelope.FromString(value)
        yield part.job, part.run


def choose_membership(store: Store, known: ShardMap, shard: int, shards: int) -> Announcement:
    """Where a starting shard stands. Raises `UsageError` if the settings contradict that."""
    with store.cursor() as db:
        stored, is_empty = read_membership(db), next(list_held(db), None) is None
    announced = known.announced.get(shard)
    if is_empty and known.find_awaited(shard) and (stored is None or stored.shard == shard):
        # It has not been able to read yet, so a mistyped number can still be put right.
        return Announcement(shard, shards, stored.kept if stored else frozenset())
    if stored:
        check_membership(stored, f"the store in {store.folder}", shard, shards)
    if announced:
        check_membership(announced, f"shard {shard}", shard, shards)
    # The map is ahead of a store that was restored from a backup, or replaced.
    found = [each for each in (announced, stored) if each]
    return max(found, key=lambda each: each.shards, default=Announcement(shard, shards))


def check_membership(known: Announcement, what: str, shard: int, shards: int) -> None:
    if known.shard != shard:
        was = f"shard {known.shard}" if known.shards > 1 else "a single store, and so shard 0"
        raise UsageError(
            f"{what} is {was}, and cannot become shard {shard}: "
            f"set shard = {known.shard}, or give shard {shard} its own data folder"
        )
    if known.shards > shards:
        raise UsageError(
            f"{what} is one of {known.shards} shards, and their number cannot be lowered to "
            f"{shards}: set shards = {known.shards}, with kafka"
        )
