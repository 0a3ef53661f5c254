"""Limits on a request's body, on every route: its size, its pace, and how deeply its JSON nests."""

import asyncio
import re
from itertools import accumulate

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool
from starlette.types import Message, Receive

from stepwatch.errors import BadInputError
from stepwatch.wire.envelope import MAX_ENVELOPE_BYTES

MOST_DEPTH = 64
_MOST_BYTES = 16 << 20
_MOST_BYTES_BY_PATH = {"/v1/envelopes": MAX_ENVELOPE_BYTES, "/login": 64 << 10}
_SILENCE_SECONDS = 30
_QUICK_BYTES = 64 << 10

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_CONTENT = bytes(set(range(256)) - set(b'[{]}"'))
_STRING = re.compile(rb'"[^"]*"?')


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


def limited(receive: Receive, limit_bytes: int, is_json: bool) -> Receive:
    """Raises `HTTPException`, the one error that FastAPI passes on while it reads a body."""
    chunks: list[bytes] = []
    size = 0
    complete = False

    async def receive_within_limits() -> Message:
        nonlocal size, complete
        if complete:
            # A streaming answer waits here for its reader to hang up.
            return await receive()
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, "the body stopped arriving") from None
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


async def _check_json(body: bytes) -> None:
    try:
        if len(body) <= _QUICK_BYTES:
            check_nesting(body)
        else:
            await run_in_threadpool(check_nesting, body)
    except BadInputError as error:
        raise HTTPException(400, str(error)) from None
