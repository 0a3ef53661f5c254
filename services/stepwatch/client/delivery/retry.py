"""How a command waits for a busy server."""

import time
from collections.abc import Callable
from typing import TypeVar

from stepwatch.errors import BusyError

RETRY_SECONDS = 60
_SHORTEST_PAUSE_SECONDS = 0.25

T = TypeVar("T")


def with_retries(
    attempt: Callable[[], T], on_wait: Callable[[BusyError], object] = lambda error: None
) -> T:
    """Repeats after each Retry-After, for up to a minute. `on_wait` hears of the first wait."""
    deadline = time.monotonic() + RETRY_SECONDS
    waited = False
    while True:
        try:
            return attempt()
        except BusyError as error:
            if time.monotonic() + error.retry_seconds > deadline:
                raise
            if not waited:
                on_wait(error)
            waited = True
            time.sleep(max(error.retry_seconds, _SHORTEST_PAUSE_SECONDS))
