"""The flags that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


Data = Annotated[Path | None, Option("--data", metavar="FOLDER", help="The data folder.")]
Url = Annotated[str | None, Option("--url", metavar="URL", help="The server to talk to.")]
Kafka = Annotated[
    str | None,
    Option("--kafka", metavar="BROKERS", help="Kafka's brokers. Without them: embedded topics."),
]
Http = Annotated[str | None, Option("--http", metavar="HOST:PORT", help="Where to serve HTTP.")]
Grpc = Annotated[str | None, Option("--grpc", metavar="HOST:PORT", help="Where to serve tfdbg.")]
Output = Annotated[Format, Option("--format", help="Print a table, csv or json.")]
