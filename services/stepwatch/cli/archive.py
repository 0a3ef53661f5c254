"""The `archive` command."""

from typing import Annotated

from typer import Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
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
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Move old rows to Parquet now. A server does so by itself."""
    from stepwatch.access.connect import connect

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
