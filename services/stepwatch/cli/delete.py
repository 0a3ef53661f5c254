"""The `delete` command."""

import sys
from typing import Annotated

from typer import Argument, Option, Typer, confirm

from stepwatch.cli.options import Data, Url
from stepwatch.cli.output import say
from stepwatch.errors import BadInputError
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
    """Delete a run that has ended, from the store, its archive and the lake."""
    from stepwatch.access.connect import connect
    from stepwatch.reports.runs import find_run

    settings = load(data=data, url=url)
    with connect(settings) as access:

        def delete_run(job: str, run: str) -> None:
            if sys.stdin.isatty() and not yes:
                confirm(printable(f"Delete {job}/{run} for good?"), abort=True, err=True)
            access.delete_run(job, run)
            say(f"Deleted {job}/{run}.")

        try:
            found = find_run(lambda sql, params: access.query(sql, params).table, run, job)
        except BadInputError as unknown:
            # The lake keeps a run that has left the store by age.
            if job is None or not (settings.lake or access.status().has_lake):
                raise
            try:
                delete_run(job, run)
            except BadInputError:
                raise unknown from None
        else:
            delete_run(found.job, found.run)
