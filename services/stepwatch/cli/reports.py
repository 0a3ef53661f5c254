"""What `runs`, `show` and `compare` share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from stepwatch.cli.fleet import reaching
from stepwatch.cli.options import Format
from stepwatch.cli.output import print_rows
from stepwatch.errors import BadInputError
from stepwatch.terminal import print_table

if TYPE_CHECKING:
    from stepwatch.queries.guard import Result
    from stepwatch.reports.layout import Table
    from stepwatch.reports.runs import Query, Run


class By(StrEnum):
    NODE = "node"
    TYPE = "type"


Job = Annotated[str | None, Option(help="Look only among this job's runs.")]


Top = Annotated[int, Option(min=1, max=1000, help="How many rows each list may have.")]


Grouped = Annotated[By, Option(help="Group ops by node or by type.")]


@dataclass(frozen=True)
class Found:
    runs: list["Run"]
    query: "Query"
    """In a fleet, it asks the shard of the run in `$job` and `$run`."""
    are_apart: bool = False


@contextmanager
def finding(
    names: Sequence[str], job: str | None, data: Path | None, url: str | None
) -> Iterator[Found]:
    """The runs that these names mean, on whichever shards they are."""
    from stepwatch.reports.runs import find_run

    with reaching(data, url) as (access, fleet):
        if fleet is None:
            query = as_query(access.query)
            yield Found([find_run(query, name, job) for name in names], query)
            return
        found = [fleet.find_run(name, job) for name in names]
        shards = {(run.job, run.run): shard for run, shard in found}

        def ask(sql: str, params: Mapping[str, Any]) -> "Result":
            shard = shards.get((params.get("job", ""), params.get("run", "")), found[0][1])
            return fleet.query(shard, sql, params)

        yield Found([run for run, _ in found], as_query(ask), len({*shards.values()}) > 1)


def as_query(ask: Callable[[str, Mapping[str, Any]], "Result"]) -> "Query":
    def query(sql: str, params: Mapping[str, Any]) -> Any:
        result = ask(sql, params)
        if result.truncated:
            raise BadInputError(
                f"the report needs more than {len(result.table):,} rows: raise query_rows"
            )
        return result.table

    return query


def print_tables(tables: Iterable["Table"]) -> None:
    for table in tables:
        print(f"\n{table.title}")
        print_table(table.headings, table.rows)


def print_records(kind: Any, records: Iterable[Any], style: Format) -> None:
    rows = [list(as_plain(record).values()) for record in records]
    print_rows([field.name for field in fields(kind)], rows, style)


def as_plain(record: Any) -> dict[str, Any]:
    from stepwatch.store.render import plain

    return dict(plain(asdict(record)))
