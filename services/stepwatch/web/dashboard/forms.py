"""Reading a posted form."""

from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from stepwatch.errors import BadInputError

MOST_BYTES = 1 << 20
_MOST_FIELDS = 32


async def _read_form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise BadInputError(f"a form may hold at most {MOST_BYTES:,} bytes")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=_MOST_FIELDS))
    except ValueError as error:
        raise BadInputError(f"cannot read the form: {error}") from error


# A field that was left empty is absent.
Form = Annotated[dict[str, str], Depends(_read_form)]
