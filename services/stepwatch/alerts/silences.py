"""A silence holds back notifications. Its alerts are still recorded."""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from stepwatch.alert_settings import matches
from stepwatch.errors import BadInputError
from stepwatch.store.database import Store, append

IN_FORCE = "SELECT job, run, rule, worker FROM silences WHERE ends_at > $now::TIMESTAMPTZ"
WITH_SCOPE = """
    FROM silences
    WHERE job = $job AND run = $run AND rule = $rule AND worker = $worker AND ends_at > $now
    ORDER BY ends_at DESC, id LIMIT 1"""

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LENGTH_PART = (
    r"(\d{1,5}(?:\.\d+)?) ?([smhdw]|(?:sec|second|min|minute|hour|day|week)s?)(?![a-z]) ?"
)


class Scope(NamedTuple):
    """What a silence covers, each as a name or a glob: a row of `IN_FORCE`."""

    job: str
    run: str
    rule: str
    worker: str


class Silence(BaseModel):
    model_config = ConfigDict(extra="forbid", str_max_length=1000)

    id: str = Field(default_factory=lambda: os.urandom(4).hex())
    job: str
    run: str = "*"
    worker: str = "*"
    rule: str = "*"
    created_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    ends_at: AwareDatetime
    reason: str | None = None

    @field_validator("created_at", "ends_at")
    @classmethod
    def _check_year(cls, moment: datetime) -> datetime:
        try:
            moment.astimezone(UTC) + timedelta(microseconds=1)
        except OverflowError:
            raise ValueError("in UTC it must lie within the years 1 to 9999") from None
        return moment

    @property
    def scope(self) -> Scope:
        return Scope(self.job, self.run, self.rule, self.worker)


def exact_name(pattern: str) -> str | None:
    """The name that `glob.escape` made this pattern from; None if it has a wildcard."""
    name = re.sub(r"\[([*?[])\]", r"\1", pattern)
    return name if glob.escape(name) == pattern else None


def unsilenced_workers(
    silences: Iterable[Scope], job: str, run: str, rule: str, workers: Iterable[str | None]
) -> frozenset[str]:
    """Those of an alert's workers that none of these silences covers, with "" for no worker.

    Delivery and listings both ask here, so that they cannot disagree.
    """
    patterns = [
        silence.worker
        for silence in silences
        if matches(job, silence.job) and matches(run, silence.run) and matches(rule, silence.rule)
    ]
    names = (worker or "" for worker in workers)
    return frozenset(name for name in names if not any(matches(name, p) for p in patterns))


def describe_state(alert: Mapping[str, Any], silences: Sequence[Scope]) -> str:
    """Its state, and then " (silenced)" if it is open and these cover it."""
    is_heard = alert["state"] == "resolved" or unsilenced_workers(
        silences, alert["job"], alert["run"], alert["rule"], [alert["worker"]]
    )
    return f"{alert['state']}{'' if is_heard else ' (silenced)'}"


def mark_silenced(alerts: pa.Table, silences: Sequence[Scope]) -> pa.Table:
    """Rows of `alerts`, with their states as `describe_state` gives them."""
    rows = alerts.select(["state", "job", "run", "rule", "worker"]).to_pylist()
    states = [describe_state(row, silences) for row in rows]
    return alerts.set_column(
        alerts.column_names.index("state"), "state", pa.array(states, pa.string())
    )


def save_silence(store: Store, silence: Silence) -> Silence:
    """Replace the silence with the same id, which is how one is ended. Returns what was stored.

    One that was given no id replaces the silence in force with the same scope, and takes its id.
    So a request that is sent twice leaves one silence.
    """
    now = datetime.now(UTC)
    with store.silences_lock, store.transaction() as db:
        if "id" not in silence.model_fields_set and silence.ends_at > now:
            same = db.sql(WITH_SCOPE, params=silence.scope._asdict() | {"now": now})
            for row in same.to_arrow_table().to_pylist():
                kept = {"id": row["id"], "reason": silence.reason or row["reason"]}
                silence = silence.model_copy(update=kept)
        db.execute("DELETE FROM silences WHERE id = ?", [silence.id])
        append(db, "silences", pa.Table.from_pylist([silence.model_dump()]))
    return silence


def parse_length(text: str) -> timedelta:
    """As in `90m`, `1h30m` or `2 days`."""
    lowered = text.strip().lower()
    if re.fullmatch(f"(?:{_LENGTH_PART}){{1,4}}", lowered):
        parts = re.findall(_LENGTH_PART, lowered)
        if length := timedelta(seconds=sum(float(n) * _UNIT_SECONDS[u[0]] for n, u in parts)):
            return length
    raise BadInputError(f"{text[:40]!r} is not a length of time such as 30m, 2h or 1d")
