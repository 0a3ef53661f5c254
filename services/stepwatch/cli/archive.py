"""The `archive` command."""

from contextlib import closing
from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.errors import BadInputError
from stepwatch.settings import Settings, load

commands = Typer()


@commands.command()
def archive(
    detail_days: Annotated[
        float | None, Option(help="This once, the age at which detail moves; 0 is all of it.")
    ] = None,
    steps_days: Annotated[float | None, Option(help="Likewise, for steps and rollups.")] = None,
    forget_missing: Annotated[
        bool, Option("--forget-missing", help="Give up the rows of archive files that are gone.")
    ] = False,
    remove_unlisted: Annotated[
        bool,
        Option("--remove-unlisted", help="Remove the archive files that the store does not list."),
    ] = False,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Move old rows to Parquet now. A server does so by itself."""
    from stepwatch.access.connect import connect

    settings = load(
        data=data, url=url, archive_detail_days=detail_days, archive_steps_days=steps_days
    )
    if forget_missing or remove_unlisted:
        _repair(settings, forget_missing, remove_unlisted)
    with connect(settings) as access:
        moved = access.archive(detail_days, steps_days)
    if moved or style is not Format.TABLE:
        print_rows(["table", "rows_moved"], [list(item) for item in moved.items()], style)
    else:
        say("Nothing is old enough to move.")


def _repair(settings: Settings, forget_missing: bool, remove_unlisted: bool) -> None:
    from stepwatch.store.archive import unlisted
    from stepwatch.store.database import FILE_NAME, Store
    from stepwatch.store.folder import FolderLock

    with FolderLock(settings.data) as lock:
        lock.acquire()
        # A new store would list nothing, and the whole archive would go.
        if remove_unlisted and not (settings.data / FILE_NAME).exists():
            raise BadInputError(f"{settings.data} has no store: restore it first")
        with closing(Store(settings.data, forget_missing=forget_missing)) as store:
            if remove_unlisted:
                unlisted.remove(unlisted.find(store))
