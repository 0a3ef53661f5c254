"""A silence holds back notifications. Its alerts are still recorded."""

import os
from datetime import UTC, datetime

import pyarrow as pa
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from stepwatch.store.database import Store, append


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


def save_silence(store: Store, silence: Silence) -> None:
    """It replaces any with the same id, which is how one is ended."""
    with store.transaction() as db:
        db.execute("DELETE FROM silences WHERE id = ?", [silence.id])
        append(db, "silences", pa.Table.from_pylist([silence.model_dump()]))
