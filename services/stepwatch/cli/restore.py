"""The `restore` command."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

from stepwatch.cli.backup import BACKUPS
from stepwatch.cli.options import Data
from stepwatch.cli.output import say
from stepwatch.errors import BadInputError
from stepwatch.settings import load

commands = Typer()


@commands.command()
def restore(
    path: Annotated[Path, Argument(help="A backup, or a folder whose newest backup to take.")],
    data: Data = None,
) -> None:
    """Put a backup in a data folder that has no store. Ingest resumes from its offsets."""
    from stepwatch.store import backup
    from stepwatch.store.archive import unlisted
    from stepwatch.store.database import Store
    from stepwatch.store.folder import FolderLock

    newest = max(path.glob(BACKUPS), default=None) if path.is_dir() else path
    if newest is None or not newest.exists():
        raise BadInputError(f"there is no backup at {path}")
    folder = load(data=data).data
    with FolderLock(folder) as lock:
        lock.acquire()
        backup.restore(newest, folder)
        with closing(Store(folder)) as store:
            others = unlisted.find(store)
    say(f"Restored {newest} to {folder}.")
    if others:
        say(
            f"{len(others)} file(s) in its archive are not from this backup, and no query reads "
            "them. `stepwatch archive --remove-unlisted` removes them."
        )
