"""Numbered, forward-only migrations, each applied in a transaction with its checksum."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from duckdb import DuckDBPyConnection

from stepwatch.errors import BadInputError
from stepwatch.resources import data_folder

_LEDGER = """
    CREATE SCHEMA IF NOT EXISTS internal;
    CREATE TABLE IF NOT EXISTS internal.migrations (
        version INTEGER NOT NULL, name VARCHAR NOT NULL, checksum VARCHAR NOT NULL,
        applied_at TIMESTAMPTZ NOT NULL)"""
_TABLES = "SELECT schema_name, table_name FROM duckdb_tables() WHERE NOT temporary"


@dataclass(frozen=True)
class Migration:
    version: int
    name: str
    sql: str

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.sql.encode()).hexdigest()


def read_migrations(folder: Path | None = None) -> list[Migration]:
    """Reads as text, so a checkout with other line endings has the same checksums."""
    files = sorted((folder or data_folder("migrations")).glob("*.sql"))
    return [Migration(int(f.name[:4]), f.stem, f.read_text(encoding="utf-8")) for f in files]


def find_pending(db: DuckDBPyConnection, migrations: list[Migration]) -> list[Migration]:
    """Only reads. Refuses a file that these migrations cannot have written."""
    tables = db.execute(_TABLES).fetchall()
    if ("internal", "migrations") not in tables:
        if tables:
            raise BadInputError("it is a DuckDB file, but not a Stepwatch store")
        return migrations
    applied = dict(db.execute("SELECT version, checksum FROM internal.migrations").fetchall())
    known = {migration.version: migration for migration in migrations}
    if applied.keys() - known.keys():
        raise BadInputError(
            f"a newer release wrote it (migration {max(applied)}; this one knows {max(known)}), "
            "so upgrade Stepwatch"
        )
    for version, checksum in applied.items():
        if known[version].checksum != checksum:
            raise BadInputError(f"migration {known[version].name} has changed since it was applied")
    return [migration for migration in migrations if migration.version not in applied]


def migrate(db: DuckDBPyConnection, migrations: list[Migration]) -> None:
    """A failure or a crash leaves the file as the last whole migration left it."""
    for migration in find_pending(db, migrations):
        with db.cursor() as cursor:
            cursor.begin()
            cursor.execute(_LEDGER)
            cursor.execute(migration.sql)
            cursor.execute(
                "INSERT INTO internal.migrations VALUES (?, ?, ?, now())",
                [migration.version, migration.name, migration.checksum],
            )
            cursor.commit()
