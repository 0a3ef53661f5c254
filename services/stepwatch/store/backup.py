"""A backup is a tar file: the store as of one moment, its archive, and their checksums."""

import hashlib
import json
import re
import shutil
import tarfile
import time
import uuid
from collections.abc import Generator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from stepwatch.errors import BadInputError, explain_os_errors
from stepwatch.store.archive import catalog
from stepwatch.store.archive.writer import sync
from stepwatch.store.database import FILE_NAME, Store, staging
from stepwatch.store.lake.changes import name_store, note_restore

TAR = "application/x-tar"
_CHECKSUMS = "checksums.json"
_CHUNK_BYTES = 1 << 20
_ARCHIVED = re.compile(f"{catalog.FOLDER_NAME}/{catalog.FILE_PATTERN}")

_HOLD_TOPICS = (
    "INSERT INTO internal.backup_offsets BY NAME SELECT ? AS taken_at, * FROM internal.offsets"
)
_RELEASE_TOPICS = "DELETE FROM internal.backup_offsets WHERE taken_at < ?"


def stream_backup(store: Store) -> Generator[bytes, None, None]:
    """Runs beside ingest and retention. Needs room for a copy of the DuckDB file meanwhile."""
    began = datetime.now(UTC)
    with store.kinds_lock, store.transaction() as db:
        name_store(db)
        db.execute(_HOLD_TOPICS, [began])
    with explain_os_errors("back up"), store.holding_files(), staging(store.folder) as staged:
        checksums = {}
        for name, path in _take_snapshot(store, staged / FILE_NAME).items():
            digest, size = hashlib.sha256(), path.stat().st_size
            yield _header(name, size)
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    yield chunk
            yield bytes(-size % tarfile.BLOCKSIZE)
            checksums[name] = digest.hexdigest()
    listing = json.dumps(checksums, indent=1).encode()
    ending = bytes(-len(listing) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
    yield _header(_CHECKSUMS, len(listing)) + listing + ending
    with store.transaction() as db:
        db.execute(_RELEASE_TOPICS, [began])


def _take_snapshot(store: Store, copy: Path) -> dict[str, Path]:
    alias = f"backup_{uuid.uuid4().hex}"
    with store.cursor() as db:
        [(database,)] = db.execute("SELECT current_database()").fetchall()
        # Or a transaction that lists the tables would join it, and be in its checkpoint's way.
        db.execute(f"ATTACH {catalog.quote(copy)} AS {alias} (HIDDEN true)")
        try:
            db.execute(f'COPY FROM DATABASE "{database}" TO {alias}')
            paths = db.execute(f"SELECT path FROM {alias}.internal.archive_files").fetchall()
            db.execute(f"CHECKPOINT {alias}")
        finally:
            db.execute(f"DETACH {alias}")
        folder = catalog.find_folder(db)
    return {FILE_NAME: copy} | {f"{catalog.FOLDER_NAME}/{path}": folder / path for (path,) in paths}


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mtime, member.mode = size, int(time.time()), 0o600
    return member.tobuf()


def restore(backup: Path, folder: Path) -> None:
    """The caller holds the folder's lock. No store appears in it unless the backup is whole."""
    if (folder / FILE_NAME).exists():
        raise BadInputError(
            f"{folder} already has a store: move {FILE_NAME} away, or use another folder"
        )
    with explain_os_errors("restore"), staging(folder) as staged:
        names = _unpack(backup, staged)
        # This also shows whether this release can open it.
        with closing(Store(staged)) as store, store.cursor() as db:
            note_restore(db)
            db.execute("CHECKPOINT")
        (folder / f"{FILE_NAME}.wal").unlink(missing_ok=True)
        for name in sorted(names, key=lambda name: name == FILE_NAME):
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged / name, target)
            sync(target)
            sync(target.parent)


def _unpack(backup: Path, staged: Path) -> list[str]:
    found, promised = {}, None
    try:
        with tarfile.open(backup, "r|*") as tar:
            for member in tar:
                source = tar.extractfile(member) if member.isfile() else None
                if source and member.name == _CHECKSUMS:
                    promised = json.load(source)
                elif source and (member.name == FILE_NAME or _ARCHIVED.fullmatch(member.name)):
                    target = staged / member.name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("w+b") as file:
                        shutil.copyfileobj(source, file, _CHUNK_BYTES)
                        file.seek(0)
                        found[member.name] = hashlib.file_digest(file, "sha256").hexdigest()
                else:
                    raise BadInputError(
                        f"{backup} is not a Stepwatch backup: it holds {member.name}"
                    )
    except (tarfile.TarError, EOFError, json.JSONDecodeError, UnicodeError) as error:
        raise BadInputError(f"{backup} is cut short, or is not a backup: {error}") from error
    if promised is None:
        raise BadInputError(f"{backup} is cut short: it has no {_CHECKSUMS}")
    if promised != found or FILE_NAME not in found:
        raise BadInputError(f"{backup} is damaged: its files do not match its checksums")
    return list(found)
