"""The `compare` command."""

import json
import math
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import say
from stepwatch.cli.reports import (
    By,
    Grouped,
    Job,
    Top,
    as_plain,
    finding,
    print_records,
    print_tables,
)
from stepwatch.terminal import printable


def _percent(text: str | float) -> float:
    try:
        value = float(str(text).removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise BadParameter(f"{text!r} is not a percentage such as 10 or 2.5%")
    return value


def _percent_option(text: str) -> Any:
    return Option(parser=_percent, metavar="PERCENT", help=text)


commands = Typer()


@commands.command()
def compare(
    a: Annotated[str, Argument(help="The baseline, as RUN or JOB/RUN.")],
    b: Annotated[str, Argument(help="The run to judge.")],
    job: Job = None,
    max_slowdown: Annotated[
        float | None, _percent_option("Exit 1 if the time a step or the median step rose by more.")
    ] = None,
    max_p95_slowdown: Annotated[
        float | None, _percent_option("Exit 1 if the p95 step time rose by more.")
    ] = None,
    max_memory_growth: Annotated[
        float | None, _percent_option("Exit 1 if any allocator's peak rose by more.")
    ] = None,
    drift: Annotated[
        float, _percent_option("How far the times of two runs of the same code differ.")
    ] = 5.0,
    top: Top = 10,
    by: Grouped = By.NODE,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Show what changed from run A to run B, and which ops account for it."""
    from stepwatch.reports.comparison import compare_runs
    from stepwatch.reports.costs import Grouping
    from stepwatch.reports.headline import write_headline
    from stepwatch.reports.layout import comparison_tables
    from stepwatch.reports.noise import Change
    from stepwatch.reports.thresholds import Thresholds, check_thresholds

    with finding([a, b], job, data, url) as found:
        old, new = found.runs
        comparison = compare_runs(
            found.query,
            old,
            new,
            top=top,
            drift_percent=drift,
            by=Grouping(by),
            are_apart=found.are_apart,
        )
    thresholds = Thresholds(max_slowdown, max_p95_slowdown, max_memory_growth)
    checks = check_thresholds(comparison, thresholds)
    failed = any(check.fails for check in checks)
    headline = write_headline(comparison).text
    if style is Format.JSON:
        gate = {"checks": list(map(as_plain, checks)), "passed": not failed if checks else None}
        print(json.dumps({"headline": headline} | as_plain(comparison) | gate))
    elif style is Format.CSV:
        print_records(Change, comparison.changes, style)
    else:
        print(f"A: {printable(old.name)}\nB: {printable(new.name)}\n\n{printable(headline)}.")
        print_tables(comparison_tables(comparison, top))
        print(flush=True)
    for note in comparison.notes:
        say(note)
    if not comparison.changes:
        say("The runs have nothing that can be compared.")
    for check in checks:
        say(f"{check.outcome.capitalize()}: {check.message}.")
    if failed:
        raise Exit(1)
