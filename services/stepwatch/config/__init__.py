"""Where settings come from: an argument, then a STEPWATCH_* variable, then stepwatch.toml.

The client reads these too, so this module uses the standard library alone.
"""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stepwatch.errors import BadInputError, UsageError

DEFAULT_HTTP = "127.0.0.1:6063"
DEFAULT_GRPC = "127.0.0.1:6064"
DEFAULT_URL = f"http://{DEFAULT_HTTP}"
DEFAULT_SPOOL_MB = 256
DEFAULT_TOPIC_PREFIX = "stepwatch"


def layers(
    arguments: Mapping[str, Any], names: Iterable[str], with_file: bool = True
) -> list[dict[str, Any]]:
    """What each source sets, strongest first. An empty variable sets nothing."""
    given = {name: value for name, value in arguments.items() if value is not None}
    variables = {
        name: value for name in names if (value := os.environ.get(f"STEPWATCH_{name.upper()}"))
    }
    return [given, variables, _read_file() if with_file else {}]


def merge(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """One value per setting. A data folder overrules a URL from a weaker source."""
    merged: dict[str, Any] = {}
    for source in reversed(sources):
        if "data" in source:
            merged.pop("url", None)
        merged.update(source)
    return merged


def clean_token(value: object) -> str:
    """Without the line break that a secret's file ends in. The error never quotes the token."""
    token = str(value).strip()
    if not re.fullmatch(r"[!-~]{1,1024}", token):
        raise BadInputError("a token is 1 to 1,024 ASCII characters, with no spaces")
    return token


def _read_file() -> dict[str, Any]:
    named = os.environ.get("STEPWATCH_CONFIG")
    path = Path(named or "stepwatch.toml")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not named:
            return {}
        raise UsageError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
