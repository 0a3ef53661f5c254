"""The commands that archive, delete, back up and restore."""

import os
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, confirm

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.settings import Settings, load
from stepwatch.terminal import printable
from stepwatch.units import format_bytes

commands = Typer()

_BACKUPS = "stepwatch-*.tar"


@commands.command()
def archive(
    detail_days: Annotated[
        float | None, Option(help="This once, the age at which detail moves; 0 is all of it.")
    ] = None,
    steps_days: Annotated[float | None, Option(help="Likewise, for steps and rollups.")] = None,
    forget_missing: Annotated[
        bool, Option("--forget-missing", help="Give up the rows of archive files that are gone.")
    ] = False,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Move old rows to Parquet now. A server does so by itself."""
    from stepwatch.server.access import connect

    settings = load(
        data=data, url=url, archive_detail_days=detail_days, archive_steps_days=steps_days
    )
    if forget_missing:
        _forget_missing(settings)
    with connect(settings) as access:
        moved = access.archive(detail_days, steps_days)
    if moved or style is not Format.TABLE:
        print_rows(["table", "rows_moved"], [list(item) for item in moved.items()], style)
    else:
        say("Nothing is old enough to move.")


def _forget_missing(settings: Settings) -> None:
    from stepwatch.store.database import Store
    from stepwatch.store.folder import FolderLock

    with FolderLock(settings.data) as lock:
        lock.acquire()
        Store(settings.data, forget_missing=True).close()


@commands.command()
def delete(
    run: Annotated[str, Argument(help="RUN, or JOB/RUN.")],
    job: Annotated[str | None, Option(help="The run's job.")] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask, even in a terminal.")] = False,
    data: Data = None,
    url: Url = None,
) -> None:
    """Delete a run that has ended, from the store and its archive."""
    from stepwatch.reports.runs import find_run
    from stepwatch.server.access import connect

    with connect(load(data=data, url=url)) as access:
        found = find_run(lambda sql, params: access.query(sql, params).table, run, job)
        if sys.stdin.isatty() and not yes:
            confirm(printable(f"Delete {found.name} for good?"), abort=True, err=True)
        access.delete_run(found.job, found.run)
    say(f"Deleted {found.name}.")


@commands.command()
def backup(
    path: Annotated[Path, Argument(help="A new .tar file, or a folder to put one in.")],
    data: Data = None,
    url: Url = None,
) -> None:
    """Copy the store and its archive as of one moment, while ingest goes on."""
    from stepwatch.server.access import connect
    from stepwatch.store.archive_writer import sync

    if path.is_dir() or path.suffix != ".tar":
        path /= _BACKUPS.replace("*", f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}")
    if path.exists():
        raise BadInputError(f"{path} already exists")
    draft = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # It holds users' source code, so it is theirs alone until they say otherwise.
        with (
            open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
            connect(load(data=data, url=url)) as access,
            closing(access.backup()) as chunks,
        ):
            file.writelines(chunks)
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    except OSError as error:
        raise UnavailableError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
    say(f"Backed up {format_bytes(path.stat().st_size)} to:")
    print(path)


@commands.command()
def restore(
    path: Annotated[Path, Argument(help="A backup, or a folder whose newest backup to take.")],
    data: Data = None,
) -> None:
    """Put a backup in a data folder that has no store. Ingest resumes from its offsets."""
    from stepwatch.store import backup
    from stepwatch.store.folder import FolderLock

    newest = max(path.glob(_BACKUPS), default=None) if path.is_dir() else path
    if newest is None or not newest.exists():
        raise BadInputError(f"there is no backup at {path}")
    folder = load(data=data).data
    with FolderLock(folder) as lock:
        lock.acquire()
        backup.restore(newest, folder)
    say(f"Restored {newest} to {folder}.")
