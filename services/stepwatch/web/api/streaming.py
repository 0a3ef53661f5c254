"""Answers that may wait long for their turn, or are too large for memory."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Protocol, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

_MOST_WAITING = 100

_Answer = TypeVar("_Answer")


class InThread(Protocol):
    def __call__(self, handler: Callable[[], _Answer], /) -> Awaitable[_Answer]: ...


def make_query_threads() -> InThread:
    """Runs a handler outside the server's few threads, which waiting queries would use up."""
    return partial(to_thread.run_sync, limiter=CapacityLimiter(_MOST_WAITING))


class ClosingResponse(StreamingResponse):
    """Calls `close` however the answer ends, as when the reader hangs up."""

    def __init__(self, chunks: Iterable[bytes], media_type: str, close: Callable[[], None]) -> None:
        super().__init__(chunks, media_type=media_type)
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await run_in_threadpool(self._close)
