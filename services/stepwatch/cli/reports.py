"""What `runs`, `show` and `compare` share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from stepwatch.cli.options import Format
from stepwatch.cli.output import print_rows
from stepwatch.errors import BadInputError
from stepwatch.settings import load
from stepwatch.terminal import print_table

if TYPE_CHECKING:
    from stepwatch.reports.layout import Table
    from stepwatch.reports.runs import Query


class By(StrEnum):
    NODE = "node"
    TYPE = "type"


Job = Annotated[str | None, Option(help="Look only among this job's runs.")]


Top = Annotated[int, Option(min=1, max=1000, help="How many rows each list may have.")]


Grouped = Annotated[By, Option(help="Group ops by node or by type.")]


@contextmanager
def querying(data: Path | None, url: str | None) -> Iterator["Query"]:
    from stepwatch.access.connect import connect

    with connect(load(data=data, url=url)) as access:

        def query(sql: str, params: Any) -> Any:
            result = access.query(sql, params)
            if result.truncated:
                raise BadInputError(
                    f"the report needs more than {len(result.table):,} rows: raise query_rows"
                )
            return result.table

        yield query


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
