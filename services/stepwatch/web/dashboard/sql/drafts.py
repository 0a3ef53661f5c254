"""Queries that wait in memory because they are too long for a link."""

import secrets
import threading

_MOST_DRAFTS = 16


class Drafts:
    """Holds the last few long queries on their way from the login form back to the editor.

    The login must answer with a redirect, or the token would stay in the browser's history.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queries: dict[str, str] = {}

    def keep(self, sql: str) -> str:
        name = secrets.token_urlsafe(16)
        with self._lock:
            self._queries[name] = sql
            if len(self._queries) > _MOST_DRAFTS:
                del self._queries[next(iter(self._queries))]
        return name

    def find(self, name: str) -> str | None:
        return self._queries.get(name)
