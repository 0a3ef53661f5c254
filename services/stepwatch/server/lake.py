"""The `lake` setting, acted on. Without it, the publisher is not even imported."""

import threading
from typing import TYPE_CHECKING

from stepwatch.settings import Settings
from stepwatch.store.database import Store
from stepwatch.store.lake.changes import stop_tracking
from stepwatch.web.api.status import Publishing

if TYPE_CHECKING:
    from stepwatch.store.lake.publisher import LakePublisher


class Lake:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._publisher: LakePublisher | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """With a lake, the store marks its changes from here on, and keeps what is unpublished."""
        settings = self._settings
        with self._lock:
            if settings.lake and self._publisher is None:
                from stepwatch.store.lake.publisher import LakePublisher

                self._publisher = LakePublisher(
                    self._store, settings.lake, settings.shard, settings.shards
                )

    def follow_setting(self) -> None:
        """For a consumer, before it works. Other commands leave the store marking or not."""
        self.start()
        if self._publisher is None:
            with self._store.transaction() as db:
                stop_tracking(db)

    def publish(self) -> None:
        self.start()
        if self._publisher is not None:
            self._publisher.publish()

    def delete_history(self, job: str, run: str) -> bool:
        """Whether it was a run that only the lake still has."""
        if not self._settings.lake:
            return False
        with self._store.cursor() as db:
            if db.execute("FROM workers WHERE job = ? AND run = ? LIMIT 1", [job, run]).fetchall():
                return False
        self.start()
        return self._publisher is not None and self._publisher.delete_history(job, run)

    def report(self) -> Publishing | None:
        publisher = self._publisher
        return Publishing(publisher.url, publisher.published_at) if publisher else None

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.close()
