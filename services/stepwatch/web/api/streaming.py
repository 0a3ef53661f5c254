"""Answers too large for memory."""

from collections.abc import Callable, Iterable

from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send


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
