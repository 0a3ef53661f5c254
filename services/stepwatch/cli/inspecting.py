"""The commands that describe and compare runs."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Exit, Option, Typer

from stepwatch.cli.options import Data, Format, Output, Url
from stepwatch.cli.output import print_rows, say
from stepwatch.errors import BadInputError
from stepwatch.settings import load
from stepwatch.terminal import print_table, printable

if TYPE_CHECKING:
    from stepwatch.reports.layout import Table
    from stepwatch.reports.runs import Query


class Status(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"
    LOST = "lost"


class By(StrEnum):
    NODE = "node"
    TYPE = "type"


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


Job = Annotated[str | None, Option(help="Look only among this job's runs.")]
Top = Annotated[int, Option(min=1, max=1000, help="How many rows each list may have.")]
Grouped = Annotated[By, Option(help="Group ops by node or by type.")]

commands = Typer()


@commands.command()
def runs(
    job: Job = None,
    status: Annotated[Status | None, Option(help="Only runs with this status.")] = None,
    limit: Annotated[int, Option(min=1, max=100_000, help="How many runs to list.")] = 50,
    style: Output = Format.TABLE,
    data: Data = None,
    url: Url = None,
) -> None:
    """List runs, the newest first."""
    from stepwatch.reports.layout import runs_table
    from stepwatch.reports.runs import Run, list_runs

    with _querying(data, url) as query:
        found = list_runs(query, job, status and status.value, limit)
    if style is not Format.TABLE:
        _print_records(Run, found.runs, style)
    elif found.runs:
        table = runs_table(found.runs)
        print_table(table.headings, table.rows)
    else:
        say("No runs." if job is None and status is None else "No runs match.")
    if found.matches > len(found.runs):
        say(f"These are the newest {len(found.runs):,} of {found.matches:,} runs (see --limit).")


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
    from stepwatch.reports.runs import find_run
    from stepwatch.reports.summary import summarize

    with _querying(data, url) as query:
        summary = summarize(query, find_run(query, run, job), top=top, points=30, by=Grouping(by))
    if style is Format.JSON:
        print(json.dumps(_plain(summary)))
    elif style is Format.CSV:
        print_rows(["section", "row", "field", "value"], list(_cells(_plain(summary))), style)
    else:
        heading, tables = runs_table([summary.run]), summary_tables(summary)
        print_table(heading.headings, heading.rows)
        _print_tables(tables)
        if not tables:
            say("The run has no steps, memory, operations or alerts.")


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
    from stepwatch.reports.layout import comparison_tables
    from stepwatch.reports.noise import Change
    from stepwatch.reports.runs import find_run
    from stepwatch.reports.thresholds import Thresholds, check_thresholds

    with _querying(data, url) as query:
        old, new = find_run(query, a, job), find_run(query, b, job)
        comparison = compare_runs(query, old, new, top=top, drift_percent=drift, by=Grouping(by))
    thresholds = Thresholds(max_slowdown, max_p95_slowdown, max_memory_growth)
    checks = check_thresholds(comparison, thresholds)
    failed = any(check.fails for check in checks)
    if style is Format.JSON:
        gate = {"checks": list(map(_plain, checks)), "passed": not failed if checks else None}
        print(json.dumps(_plain(comparison) | gate))
    elif style is Format.CSV:
        _print_records(Change, comparison.changes, style)
    else:
        print(f"A: {printable(old.name)}\nB: {printable(new.name)}")
        _print_tables(comparison_tables(comparison, top))
        print(flush=True)
    for note in comparison.notes:
        say(note)
    if not comparison.changes:
        say("The runs have nothing that can be compared.")
    for check in checks:
        say(f"{check.outcome.capitalize()}: {check.message}.")
    if failed:
        raise Exit(1)


@contextmanager
def _querying(data: Path | None, url: str | None) -> Iterator["Query"]:
    from stepwatch.server.access import connect

    with connect(load(data=data, url=url)) as access:

        def query(sql: str, params: Any) -> Any:
            result = access.query(sql, params)
            if result.truncated:
                raise BadInputError(
                    f"the report needs more than {len(result.table):,} rows: raise query_rows"
                )
            return result.table

        yield query


def _print_tables(tables: Iterable["Table"]) -> None:
    for table in tables:
        print(f"\n{table.title}")
        print_table(table.headings, table.rows)


def _print_records(kind: Any, records: Iterable[Any], style: Format) -> None:
    rows = [list(_plain(record).values()) for record in records]
    print_rows([field.name for field in fields(kind)], rows, style)


def _plain(record: Any) -> dict[str, Any]:
    from stepwatch.store.render import plain

    return dict(plain(asdict(record)))


def _cells(sections: dict[str, Any]) -> Iterator[list[Any]]:
    """Tables of different shapes as one, with a row for each value."""
    for section, content in sections.items():
        for number, record in enumerate(content if isinstance(content, list) else [content], 1):
            values = record if isinstance(record, dict) else {section: record}
            yield from ([section, number, field, value] for field, value in values.items())
