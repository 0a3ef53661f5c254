"""A query's parameters as JSON, with their types kept.

A folder's parameters take the same round trip as a server's, so that both bind the same values.
"""

import base64
import math
import sys
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow as pa

from stepwatch.errors import BadInputError

_MICROSECOND = timedelta(microseconds=1)


def encode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """What JSON lacks becomes `{type: value}`. Raises `BadInputError` for what SQL lacks too."""
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise BadInputError("parameters are given by name, as in {'job': 'resnet50'} for $job")
    return _convert(params, _encode)


def decode_params(encoded: Mapping[str, Any]) -> dict[str, Any]:
    return _convert(encoded, _decode)


def as_sent(params: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a server would bind."""
    return decode_params(encode_params(params))


def _convert(params: Mapping[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    converted = {}
    for name, value in params.items():
        try:
            converted[name] = convert(value)
        except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
            raise BadInputError(f"cannot bind ${name}: {error}") from error
    return converted


def _from_numpy(value: Any) -> Any:
    """The slim client may lack NumPy, and a program that has not imported it has no such values."""
    if (np := sys.modules.get("numpy")) is None:
        return value
    match value:
        case np.datetime64():
            is_day = np.datetime_data(value.dtype)[0] in "YMWD"
            return (value if is_day else value.astype("datetime64[us]")).item()
        case np.timedelta64():
            return value.astype("timedelta64[us]").item()
        case np.floating():
            return float(value)
        case np.generic():
            return value.item()
        case np.ndarray():
            return list(value) if value.ndim else _from_numpy(value[()])
        case _:
            return value


def _encode(value: Any) -> Any:
    match value := _from_numpy(value):
        case pa.Scalar():
            return _encode(value.as_py())
        case None | bool() | int():
            return value
        case str():
            return value.encode().decode()
        case float():
            return value if math.isfinite(value) else {"float": str(value)}
        case datetime():
            return {"datetime": value.isoformat()}
        case date():
            return {"date": value.isoformat()}
        case time():
            return {"time": value.isoformat()}
        case timedelta():
            return {"microseconds": value // _MICROSECOND}
        case bytes() | bytearray() | memoryview():
            return {"bytes": base64.b64encode(value).decode()}
        case Decimal():
            return {"decimal": str(value)}
        case UUID():
            return {"uuid": str(value)}
        case Mapping():
            return {"struct": [[_encode(key), _encode(item)] for key, item in value.items()]}
        case list() | tuple() | set() | frozenset() | range():
            return [_encode(item) for item in value]
        case pa.Array() | pa.ChunkedArray():
            return _encode(value.to_pylist())
        case _:
            raise TypeError(f"SQL has no type for a {type(value).__name__}")


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"float": str(text)}:
            return float(text)
        case {"datetime": str(text)}:
            return datetime.fromisoformat(text)
        case {"date": str(text)}:
            return date.fromisoformat(text)
        case {"time": str(text)}:
            return time.fromisoformat(text)
        case {"microseconds": int(count)}:
            return count * _MICROSECOND
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"decimal": str(text)}:
            return Decimal(text)
        case {"uuid": str(text)}:
            return UUID(text)
        case {"struct": list(pairs)}:
            return {_decode(key): _decode(item) for key, item in pairs}
        case dict():
            raise ValueError("the object names no known type")
        case _:
            return value
