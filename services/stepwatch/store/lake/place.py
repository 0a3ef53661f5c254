"""Where a lake is: its tables, its files and its status files, in a folder or an object store.

Every method of `Place` may block for as long as the storage does. Call them inside `explained()`,
which turns the storage's failures into `UnavailableError`, without credentials.
"""

import importlib.util
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cache, cached_property
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import duckdb
import pyarrow as pa

from stepwatch.errors import BadInputError, StepwatchError, UnavailableError, UsageError
from stepwatch.store.archive.writer import sync
from stepwatch.store.migrate import migrate, read_migrations
from stepwatch.store.selection import PUBLIC_COLUMNS, Selection, table_queries

if TYPE_CHECKING:
    from deltalake import DeltaTable

SHARD = "shard"
"""Every table's partition column. Its other columns of our own start with `lake_`."""

_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
# By default a request is tried for three minutes. The next pass tries again anyway.
_OPTIONS = {"max_retries": "3", "retry_timeout": "20s"}
_STATUS = re.compile(r"status/shard-(\d+)\.json")
_SECRET_NAME = re.compile(r"^(AWS|AZURE|GOOGLE)_.*(SECRET|KEY|TOKEN|PASSWORD)", re.IGNORECASE)
_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class ShardStatus:
    """`LAKE/status/shard-I.json`, which is also a store's claim to the shard."""

    shard: int
    shards: int
    published_at: datetime | None
    """All that the store held at this moment is in the lake. None until that is first true."""
    store_id: str = ""
    restored_at: datetime | None = None
    """When the store was last restored from a backup."""


@cache
def list_tables() -> dict[str, pa.Schema]:
    """This release's public tables, with their own columns in the types that the lake has."""
    with duckdb.connect(config={"threads": 1}) as db:
        db.execute("SET GLOBAL TimeZone = 'UTC'")
        migrate(db, read_migrations())
        columns = db.sql(PUBLIC_COLUMNS).to_arrow_table().to_pylist()
        return {
            name: db.sql(f"{query} LIMIT 0").to_arrow_table().schema
            for name, query in table_queries(columns, Selection(), ()).items()
        }


class Place:
    def __init__(self, lake: str) -> None:
        """Touches no storage. Raises `UsageError` for a bad value, or without deltalake."""
        self.folder = _find_folder(lake)
        """None for an object store."""
        if self.folder and re.search(r"%[0-9a-fA-F]{2}", str(self.folder)):
            raise UsageError(f"setting lake: deltalake would misread the % in {self.folder}")
        self.url = str(self.folder or lake.rstrip("/"))
        """It holds no secret, so it may be shown."""
        if importlib.util.find_spec("deltalake") is None:
            raise UsageError("the lake needs deltalake: run `pip install 'stepwatch[lake]'`")
        self.storage_options = None if self.folder else _OPTIONS

    @contextmanager
    def explained(self, action: str = "use") -> Iterator[None]:
        try:
            yield
        except StepwatchError:
            raise
        # deltalake raises plain `Exception` for some failures of the storage.
        except Exception as error:
            # Not chained, since a traceback would show the whole text.
            reason = without_secrets(str(error)) or type(error).__name__
            raise UnavailableError(f"cannot {action} the lake at {self.url}: {reason}") from None

    def table_url(self, name: str) -> str:
        return (self.folder / name).as_uri() if self.folder else f"{self.url}/{name}"

    def open_table(self, name: str) -> "DeltaTable | None":
        """At its latest version, or None if nothing was ever published to it."""
        from deltalake import DeltaTable
        from deltalake.exceptions import TableNotFoundError

        if self.folder and not (self.folder / name / "_delta_log").exists():
            return None
        try:
            return DeltaTable(self.table_url(name), storage_options=self.storage_options)
        except TableNotFoundError:
            return None

    def read_statuses(self) -> list[ShardStatus]:
        """In the order of their shards. A place that no shard has published to has none."""
        if self.folder:
            paths = [f"status/{path.name}" for path in self.folder.glob("status/*")]
        else:
            paths = [file.path for file in self._objects.get_file_info_selector("status", True)]
        shards = sorted(int(found[1]) for path in paths if (found := _STATUS.fullmatch(path)))
        with ThreadPoolExecutor(16) as pool:
            return [status for status in pool.map(self.read_status, shards) if status]

    def read_status(self, shard: int) -> ShardStatus | None:
        try:
            with closing(self.open_file(status_path(shard))) as file:
                text = file.read()
        except FileNotFoundError:
            return None
        try:
            fields = json.loads(text)
            times = [fields.get(name) for name in ("published_at", "restored_at")]
            published_at, restored_at = (at and datetime.fromisoformat(at) for at in times)
            store_id = fields.get("store_id", "")
            return ShardStatus(shard, int(fields["shards"]), published_at, store_id, restored_at)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInputError(
                f"{self.url}/{status_path(shard)} is not a shard's status: remove it"
            ) from error

    def write_status(self, status: ShardStatus) -> None:
        text = json.dumps(asdict(status), indent=1, default=datetime.isoformat)
        self.write_file(status_path(status.shard), BytesIO(text.encode()))

    def open_file(self, path: str) -> pa.NativeFile:
        """`path` is relative to the lake. Raises `FileNotFoundError`."""
        if self.folder:
            return pa.OSFile(str(self.folder / path))
        try:
            return pa.PythonFile(self._objects.open_input_file(path), "r")
        except Exception as error:
            if re.search(r"^Object at location .* not found", str(error)):
                raise FileNotFoundError(f"{path} is missing") from None
            raise

    def write_file(self, path: str, source: IO[bytes]) -> None:
        """The file appears whole or not at all, and outlives a power cut."""
        if self.folder is None:
            sink = self._objects.open_output_stream(path)
            shutil.copyfileobj(source, sink, _CHUNK_BYTES)
            sink.close()
            return
        target = self.folder / path
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"draft-{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as file:
                shutil.copyfileobj(source, file, _CHUNK_BYTES)
            sync(draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        sync(target.parent)

    @cached_property
    def _objects(self) -> Any:
        # The public handler wraps this one in pyarrow's files, through which writes fail.
        from deltalake._internal import DeltaFileSystemHandler

        return DeltaFileSystemHandler(self.url, self.storage_options)


def status_path(shard: int) -> str:
    return f"status/shard-{shard}.json"


def _find_folder(lake: str) -> Path | None:
    if not lake.strip():
        raise UsageError("setting lake: it is empty")
    if "://" not in lake:
        return Path(lake).expanduser().absolute()
    scheme, _, rest = lake.partition("://")
    if scheme == "file":
        return Path(url2pathname(urlsplit(lake).path))
    if scheme not in _SCHEMES or not rest.partition("/")[0]:
        raise UsageError("setting lake: use a folder, s3://BUCKET/PATH, gs://... or az://...")
    # Azure's CONTAINER@ACCOUNT is no credential.
    if re.search(r"[?#]|:.*@", rest) or ("@" in rest and not scheme.startswith("abfs")):
        raise UsageError(
            "setting lake: the URL may hold no credentials and no query: "
            "use variables such as AWS_ACCESS_KEY_ID"
        )
    return None


def without_secrets(text: str) -> str:
    """One line. A server's answer can repeat the request, with its keys and signed URL."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    if code := re.search(r"<Code>(\w+)</Code>", text):
        text = f"{text.partition('<')[0]} {code[1]}"
    text = re.sub(r"://(?:[^\s/]*@)?([^\s?]*)\S*", r"://\1", text)
    for name, value in os.environ.items():
        if _SECRET_NAME.match(name) and len(value) > 3:
            text = text.replace(value, "***")
    return " ".join(text.split())[:500]
