"""The `delete` command."""

import sys
from typing import Annotated

from typer import Argument, Option, Typer, confirm

from stepwatch.cli.options import Data, Url
from stepwatch.cli.output import say
from stepwatch.settings import load
from stepwatch.terminal import printable

commands = Typer()


@commands.command()
def delete(
    run: Annotated[str, Argument(help="RUN, or JOB/RUN.")],
    job: Annotated[str | None, Option(help="The run's job.")] = None,
    yes: Annotated[bool, Option("--yes", help="Do not ask, even in a terminal.")] = False,
    data: Data = None,
    url: Url = None,
) -> None:
    """Delete a run that has ended, from the store and its archive."""
    from stepwatch.access.connect import connect
    from stepwatch.reports.runs import find_run

    with connect(load(data=data, url=url)) as access:
        found = find_run(lambda sql, params: access.query(sql, params).table, run, job)
        if sys.stdin.isatty() and not yes:
            confirm(printable(f"Delete {found.name} for good?"), abort=True, err=True)
        access.delete_run(found.job, found.run)
    say(f"Deleted {found.name}.")
