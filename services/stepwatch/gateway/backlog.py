"""The requests that wait for the topics, bounded so that a stalled broker stalls nothing else."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from starlette.requests import ClientDisconnect, Request

from stepwatch.errors import BusyError
from stepwatch.http.bodies import find_header

_THREADS = 64
_TURN_SECONDS = 10
_RETRY_SECONDS = 2

T = TypeVar("T")


class Lane:
    """Threads of its own, apart from those that answer queries and metrics."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._turns = asyncio.Semaphore(_THREADS)
        self._threads = CapacityLimiter(_THREADS)

    async def run(self, work: Callable[[], T]) -> T:
        """Raises `BusyError` if no thread comes free in time, and then `work` has not begun."""
        try:
            async with asyncio.timeout(_TURN_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            raise BusyError(f"too many requests wait {self._purpose}", _RETRY_SECONDS) from None
        try:
            return await to_thread.run_sync(work, limiter=self._threads)
        finally:
            self._turns.release()


class Backlog:
    """Used from the event loop alone."""

    def __init__(self, most_bytes: int, most_requests: int) -> None:
        self._most_bytes = most_bytes
        self._most_requests = most_requests
        self._bytes = 0
        self._requests = 0

    async def hold(self, request: Request) -> bytes:
        """The body, counted until it is released. Raises `BusyError` if there is no room."""
        if self._requests >= self._most_requests:
            raise self._full()
        # Bytes count as they arrive, so that merely announcing a large body takes no room.
        self._check_room(0, int(find_header(request.scope, b"content-length") or 0))
        chunks, size, has_more = [], 0, True
        self._requests += 1
        try:
            while has_more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunk, has_more = message.get("body", b""), message.get("more_body", False)
                self._check_room(size, len(chunk))
                self._bytes += len(chunk)
                size += len(chunk)
                chunks.append(chunk)
            return b"".join(chunks)
        except BaseException:
            self.release(size)
            raise

    def release(self, body_bytes: int) -> None:
        self._requests -= 1
        self._bytes -= body_bytes

    def _check_room(self, own_bytes: int, more_bytes: int) -> None:
        # A body that is alone always fits, or one larger than the buffer could never be sent.
        if more_bytes and own_bytes < self._bytes > self._most_bytes - more_bytes:
            raise self._full()

    def _full(self) -> BusyError:
        return BusyError("the intake queue is full", _RETRY_SECONDS)
