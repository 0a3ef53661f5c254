"""The `backtest` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from stepwatch.cli.alerts import Job, print_alerts
from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import say
from stepwatch.settings import load

if TYPE_CHECKING:
    pass


commands = Typer()


@commands.command()
def backtest(
    job: Job = None,
    rule: Annotated[str | None, Option(help="Only this rule.")] = None,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Show the alerts that stored history would have fired, and change nothing."""
    from stepwatch.access.connect import connect
    from stepwatch.alerts.backtest import read_remarks

    settings = load(data=data, url=url)
    with connect(settings) as access:
        result = access.backtest(
            job, rule, settings.alerts if settings.was_given("alerts") else None
        )
    remarks = read_remarks(result.table)
    if result.table.num_rows or style is not Format.TABLE or not remarks:
        print_alerts(result, style)
    for remark in remarks:
        say(remark)
