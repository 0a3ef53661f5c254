"""Public tables as folders of Parquet files, on any file system that pyarrow reaches.

Object stores cannot rename a folder. So every file is first written aside, under a name that no
reader looks for, and then moved into place. The manifest is absent while files move.
"""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from stepwatch.errors import BadInputError, UnavailableError, UsageError
from stepwatch.store.database import first_line
from stepwatch.store.letters import LETTER_GROUPS, split_query
from stepwatch.store.render import plain
from stepwatch.store.selection import PUBLIC_COLUMNS, Selection, table_queries

MANIFEST = "_stepwatch.json"
FILE_BYTES = 256 << 20
GROUP_BYTES = 32 << 20

_PART = re.compile(r"stepwatch-\d{5,}\.parquet")
_ASIDE = re.compile(r"_stepwatch-unfinished-[0-9a-f]{32}")

OpenStream = Callable[[str, Mapping[str, Any]], AbstractContextManager[pa.RecordBatchReader]]


@dataclass(frozen=True)
class Exported:
    rows: int
    files: list[str]
    size_bytes: int


def export(
    stream: OpenStream,
    destination: str,
    selection: Selection,
    tables: Sequence[str] = (),
    replace: bool = False,
) -> dict[str, Exported]:
    """Each table takes the place of its earlier export, and but for dead letters is one snapshot.

    Without `replace`, an earlier export of another selection is refused.
    """
    with stream(PUBLIC_COLUMNS, {}) as columns:
        queries = table_queries(columns.read_all().to_pylist(), selection, tables)
    facts = {"selection": plain(selection.given()), "exported_at": plain(datetime.now(UTC))}
    try:
        place = _Place(destination)
        entries = place.read_manifest()
        for table in queries:
            place.check_folder(table)
            if not replace and entries.get(table, facts)["selection"] != facts["selection"]:
                raise BadInputError(
                    f"{place.root} holds an export of other rows of {table}: "
                    "choose another place, or pass --replace"
                )
        place.clear_aside()
        try:
            written = {}
            for table, sql in queries.items():
                with _open_table(stream, table, sql, selection.given()) as reader:
                    written[table] = place.write_aside(table, reader)
            entries |= {table: asdict(files) | facts for table, files in written.items()}
            place.publish(written, entries)
        finally:
            # The next export clears what this one cannot.
            with suppress(OSError):
                place.files.delete_dir(place.aside)
    except (OSError, pa.ArrowException) as error:
        reason = _without_secrets(first_line(error))
        raise UnavailableError(
            f"cannot export to {_without_secrets(destination)}: {reason}"
        ) from error
    return written


def _open_table(
    stream: OpenStream, table: str, sql: str, params: Mapping[str, Any]
) -> AbstractContextManager[pa.RecordBatchReader]:
    if table != "dead_letters":
        return stream(sql, params)
    with stream(LETTER_GROUPS.format(condition="true"), {}) as groups:
        queries = split_query(sql, groups.read_all().to_pylist())
    with stream(f"{sql} AND false", params) as empty:
        schema = empty.schema

    def read() -> Iterator[pa.RecordBatch]:
        for query in queries:
            with stream(query, params) as reader:
                yield from reader

    return closing(pa.RecordBatchReader.from_batches(schema, read()))


def _without_secrets(text: str) -> str:
    """A URI can hold keys before its host, and tokens in its query."""
    return re.sub(r"://(?:\S*@)?([^\s?']*)[^\s']*", r"://\1", text)


class _Place:
    def __init__(self, destination: str) -> None:
        if not destination:
            raise UsageError("the destination is empty")
        if "://" in destination:
            self.files, root = fs.FileSystem.from_uri(destination)
        else:
            self.files, root = fs.LocalFileSystem(), Path(destination).expanduser().absolute()
        self.root = str(root).rstrip("/")
        self.aside = f"{self.root}/_stepwatch-unfinished-{uuid.uuid4().hex}"
        self._manifest = f"{self.root}/{MANIFEST}"

    def read_manifest(self) -> dict[str, dict[str, Any]]:
        if not self._exists(self._manifest):
            return {}
        with self.files.open_input_stream(self._manifest) as source:
            text = source.read()
        try:
            tables = json.loads(text)["tables"].items()
            return {name: entry | {"selection": entry["selection"]} for name, entry in tables}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInputError(f"{self._manifest} is not the manifest of an export") from error

    def check_folder(self, table: str) -> None:
        for entry in self._list(f"{self.root}/{table}"):
            # Readers skip hidden files. Any other would be read as rows of the table.
            if not _PART.fullmatch(entry.base_name) and not entry.base_name.startswith((".", "_")):
                raise BadInputError(f"{entry.path} is not from an export: choose another place")

    def clear_aside(self) -> None:
        for entry in self._list(self.root):
            if _ASIDE.fullmatch(entry.base_name):
                self.files.delete_dir(entry.path)
        self.files.create_dir(self.aside)

    def write_aside(self, table: str, reader: pa.RecordBatchReader) -> Exported:
        """An empty table gets one file too, which holds its columns."""
        names: list[str] = []
        rows = size_bytes = 0
        groups = _row_groups(reader)
        # Both loops draw on `groups`: the outer starts a file, and the inner fills it.
        for first in groups:
            names.append(f"stepwatch-{len(names):05}.parquet")
            with self.files.open_output_stream(self._aside_path(table, names[-1])) as sink:
                with pq.ParquetWriter(sink, reader.schema, compression="zstd") as writer:
                    for group in chain([first], groups):
                        writer.write_table(group)
                        rows += group.num_rows
                        if sink.tell() >= FILE_BYTES:
                            break
                size_bytes += sink.tell()
        return Exported(rows, names, size_bytes)

    def publish(self, written: Mapping[str, Exported], entries: Mapping[str, Any]) -> None:
        with self.files.open_output_stream(f"{self.aside}/manifest") as sink:
            sink.write(json.dumps({"tables": entries}, indent=1).encode())
        if self._exists(self._manifest):
            self.files.delete_file(self._manifest)
        for table, exported in written.items():
            folder = f"{self.root}/{table}"
            for entry in self._list(folder):
                if _PART.fullmatch(entry.base_name):
                    self.files.delete_file(entry.path)
            self.files.create_dir(folder)
            for name in exported.files:
                self.files.move(self._aside_path(table, name), f"{folder}/{name}")
        self.files.move(f"{self.aside}/manifest", self._manifest)

    def _aside_path(self, table: str, name: str) -> str:
        return f"{self.aside}/{table}-{name}.part"

    def _exists(self, path: str) -> bool:
        return bool(self.files.get_file_info(path).type != fs.FileType.NotFound)

    def _list(self, folder: str) -> list[fs.FileInfo]:
        return list(self.files.get_file_info(fs.FileSelector(folder, allow_not_found=True)))


def _row_groups(reader: pa.RecordBatchReader) -> Iterator[pa.Table]:
    """At least one, even if it is empty."""
    batches: list[pa.RecordBatch] = []
    size_bytes = 0
    for batch in reader:
        if size_bytes >= GROUP_BYTES:
            yield pa.Table.from_batches(batches)
            batches, size_bytes = [], 0
        batches.append(batch)
        size_bytes += batch.nbytes
    yield pa.Table.from_batches(batches, reader.schema)
