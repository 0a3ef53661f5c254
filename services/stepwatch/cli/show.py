"""The `show` command."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.cli.reports import (
    By,
    Grouped,
    Job,
    Top,
    as_plain,
    finding,
    print_tables,
)
from stepwatch.terminal import Figure, print_table
from stepwatch.units import format_seconds

if TYPE_CHECKING:
    from stepwatch.reports.attempts import Attempt
    from stepwatch.reports.layout import Table


commands = Typer()


@commands.command()
def show(
    run: Annotated[str, Argument(help="RUN or JOB/RUN.")],
    job: Job = None,
    top: Top = 10,
    by: Grouped = By.NODE,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """Describe a run: its workers, speed, latest metrics, memory, costliest ops and alerts."""
    from stepwatch.reports.costs import Grouping
    from stepwatch.reports.layout import runs_table, summary_tables
    from stepwatch.reports.summary import summarize

    with finding([run], job, data, url) as found:
        summary = summarize(found.query, found.runs[0], top=top, points=30, by=Grouping(by))
    if style is Format.JSON:
        print(json.dumps(as_plain(summary)))
    elif style is Format.CSV:
        print_rows(["section", "row", "field", "value"], list(_cells(as_plain(summary))), style)
    else:
        heading, tables = runs_table([summary.run]), summary_tables(summary)
        if summary.attempts:
            tables.insert(0, _attempts_table(summary.attempts))
        print_table(heading.headings, heading.rows)
        print_tables(tables)
        if not tables:
            say("The run has no steps, memory, operations or alerts.")


def _attempts_table(attempts: Sequence["Attempt"]) -> "Table":
    from stepwatch.reports.layout import Table

    rows = tuple(
        (
            Figure(attempt.number),
            attempt.run,
            f"{attempt.started_at:%Y-%m-%d %H:%M:%S}",
            Figure(format_seconds((attempt.last_seen_at - attempt.started_at).total_seconds())),
            "-"
            if attempt.last_step is None
            else f"{attempt.first_step:,} to {attempt.last_step:,}",
            attempt.status,
            attempt.reason or "-",
        )
        for attempt in attempts
    )
    count = attempts[-1].number
    cut = f" (the latest {len(rows):,} of {count:,})" if count > len(rows) else ""
    headings = ("attempt", "run", "started (UTC)", "length", "steps", "status", "reason")
    return Table(f"Attempts{cut}", headings, rows)


def _cells(sections: dict[str, Any]) -> Iterator[list[Any]]:
    """Tables of different shapes as one, with a row for each value."""
    for section, content in sections.items():
        for number, record in enumerate(content if isinstance(content, list) else [content], 1):
            values = record if isinstance(record, dict) else {section: record}
            yield from ([section, number, field, value] for field, value in values.items())
