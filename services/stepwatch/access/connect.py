"""How a command reaches the store: through the server that holds it, or by opening it."""

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any, Protocol

import pyarrow as pa

from stepwatch.access.local import LocalAccess
from stepwatch.access.remote import RemoteAccess
from stepwatch.alert_settings import AlertSettings
from stepwatch.alerts.silences import Silence
from stepwatch.config import DEFAULT_URL
from stepwatch.consumer.dead_letters import Replayed
from stepwatch.errors import UnavailableError
from stepwatch.queries.guard import Result
from stepwatch.settings import Settings
from stepwatch.store.folder import FolderLock
from stepwatch.topics.contract import Position, Publisher
from stepwatch.web.api.status import Status

_RETRY_SECONDS = 15


class Access(Protocol):
    def publisher(self) -> Publisher: ...

    def query(self, sql: str, params: Mapping[str, Any]) -> Result:
        """For a command's own SQL. At most `query_rows` rows."""

    def run_sql(self, sql: str) -> Result:
        """For a user's SQL, which runs in a query process. At most `query_rows` rows."""

    def stream(
        self, sql: str, params: Mapping[str, Any]
    ) -> AbstractContextManager[pa.RecordBatchReader]:
        """Every row, from one snapshot. Reading raises `StepwatchError` rather than end early."""

    def wait(self, positions: Sequence[Position]) -> list[str]:
        """Block until these are stored and rolled up. Returns why any became dead letters."""

    def deletion_days(self) -> Mapping[str, float | None]:
        """The holder's `delete_steps_days` and `delete_detail_days`, by those names."""

    def drain(self) -> None:
        """Block until all that the topics hold now is stored and rolled up, and alerts are out."""

    def backtest(self, job: str | None, rule: str | None, rules: AlertSettings | None) -> Result:
        """With the holder's own rules, unless others are given."""

    def save_silence(self, silence: Silence) -> Silence:
        """Returns it as it was stored, with its names tidied."""

    def archive(self, detail_days: float | None, steps_days: float | None) -> dict[str, int]:
        """A retention pass, with the holder's ages unless given. Returns the rows moved."""

    def delete_run(self, job: str, run: str) -> None: ...

    def status(self) -> Status:
        """Only looks: it stores nothing that waits in the topics."""

    def replay(self, ids: Sequence[str] | None) -> Replayed:
        """Publish these dead letters, or all, again."""

    def backup(self) -> Generator[bytes, None, None]:
        """A tar file's bytes. Raises rather than end early."""


@contextmanager
def connect(settings: Settings) -> Iterator[Access]:
    """With neither a URL nor a folder set, a server at the default URL comes first."""
    url = settings.url
    if url is None and not settings.was_given("data") and RemoteAccess(DEFAULT_URL).answers():
        url = DEFAULT_URL
    with FolderLock(settings.data) as lock:
        deadline = time.monotonic() + _RETRY_SECONDS
        while url is None and (holder := lock.acquire_or_find_server()):
            if RemoteAccess(holder).answers():
                url = holder
            elif time.monotonic() > deadline:
                raise UnavailableError(
                    f"the server at {holder} holds {settings.data}, but is silent"
                )
            else:
                time.sleep(0.1)
        token = settings.command_token()
        with closing(LocalAccess(settings) if url is None else RemoteAccess(url, token)) as access:
            yield access
