"""Limits on a request's body, on every route: its size, its pace, and how deeply its JSON nests."""

import asyncio
import re
import time
from itertools import accumulate
from typing import Any

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool
from starlette.types import Message, Receive, Scope

from stepwatch.errors import BadInputError
from stepwatch.wire.envelope import MAX_ENVELOPE_BYTES

MOST_DEPTH = 64
_MOST_BYTES = 16 << 20
# A login carries the query that was being run when the session ended.
_MOST_BYTES_BY_PATH = {"/v1/envelopes": MAX_ENVELOPE_BYTES, "/login": 1 << 20}
_SILENCE_SECONDS = 30
_QUICK_BYTES = 64 << 10

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_CONTENT = bytes(set(range(256)) - set(b'[{]}"'))
_STRING = re.compile(rb'"[^"]*"?')


def find_header(scope: Scope, name: bytes) -> bytes | None:
    """`name` is in lower case. This is several times quicker than a request's `headers`."""
    headers: list[tuple[bytes, bytes]] = scope["headers"]
    for key, value in headers:
        if key == name:
            return value
    return None


def most_bytes(path: str) -> int:
    return _MOST_BYTES_BY_PATH.get(path, _MOST_BYTES)


def too_large(limit_bytes: int) -> str:
    limit = f"{limit_bytes >> 20} MiB" if limit_bytes >> 20 else f"{limit_bytes >> 10} KiB"
    return f"the body is over the limit of {limit}"


def check_nesting(text: bytes) -> None:
    """In linear time and without parsing, since the parser recurses."""
    if text.count(b"[") + text.count(b"{") <= MOST_DEPTH:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _CONTENT)
    steps = _STRING.sub(b"", marks.replace(b'""', b""))
    if MOST_DEPTH + 1 in accumulate(memoryview(steps).cast("b")):
        raise BadInputError(f"the JSON is nested more than {MOST_DEPTH} deep")


class BodyLimits:
    """For one event loop. One timer watches all requests, since a timer for each is costly."""

    def __init__(self, silence_seconds: float = _SILENCE_SECONDS) -> None:
        self._silence_seconds = silence_seconds
        # The tasks that wait for a chunk, and until when. The earliest comes first.
        self._deadlines: dict[asyncio.Task[Any], float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def apply(self, receive: Receive, limit_bytes: int, is_json: bool) -> Receive:
        """Raises `HTTPException`, the one error that FastAPI passes on while it reads a body."""
        chunks: list[bytes] = []
        size = 0
        complete = False

        async def receive_within_limits() -> Message:
            nonlocal size, complete
            if complete:
                # A streaming answer waits here for its reader to hang up.
                return await receive()
            message = await self._await_chunk(receive)
            complete = not message.get("more_body")
            size += len(chunk := message.get("body", b""))
            if size > limit_bytes:
                raise HTTPException(413, too_large(limit_bytes))
            if is_json:
                chunks.append(chunk)
                if complete:
                    await _check_json(b"".join(chunks))
                    chunks.clear()
            return message

        return receive_within_limits

    async def _await_chunk(self, receive: Receive) -> Message:
        task = asyncio.current_task()
        assert task is not None
        self._deadlines[task] = time.monotonic() + self._silence_seconds
        if self._timer is None:
            self._cancel_overdue()
        try:
            return await receive()
        except asyncio.CancelledError:
            if task not in self._deadlines and not task.uncancel():
                raise HTTPException(408, "the body stopped arriving") from None
            raise
        finally:
            self._deadlines.pop(task, None)

    def _cancel_overdue(self) -> None:
        now = time.monotonic()
        for task, deadline in list(self._deadlines.items()):
            if deadline > now:
                self._timer = task.get_loop().call_later(deadline - now, self._cancel_overdue)
                return
            del self._deadlines[task]
            task.cancel()
        self._timer = None


async def _check_json(body: bytes) -> None:
    try:
        if len(body) <= _QUICK_BYTES:
            check_nesting(body)
        else:
            await run_in_threadpool(check_nesting, body)
    except BadInputError as error:
        raise HTTPException(400, str(error)) from None
