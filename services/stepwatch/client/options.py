"""The client's settings. A wrong one is warned about, and its default is used."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepwatch import config
from stepwatch.client.delivery.destination import KINDS, TOKENS, Destination, choose_destination
from stepwatch.client.launcher import read_launch
from stepwatch.client.warn import warn_once
from stepwatch.errors import UsageError
from stepwatch.wire.envelope import MAX_NAME_CHARACTERS, Origin

_NAMES = (
    *("job", "run", "worker", "topic_prefix", "shards", "grpc"),
    *("spool", "spool_mb", "reset_peaks", "trace_every", *KINDS),
    *("diagnose", "debug_source_text", "tags"),
    *TOKENS,
)


@dataclass(frozen=True)
class Options:
    origin: Origin
    destination: Destination
    grpc: str | None
    spool: Path
    spool_bytes: int
    reset_peaks: bool
    trace_every: int
    diagnose: bool
    with_source: bool
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)


def read_options(**arguments: Any) -> Options:
    given = {name: value for name, value in arguments.items() if not _is_blank(value)}
    names = [*_NAMES, *_kafka_names()]
    try:
        sources = config.layers(given, names)
    except UsageError as error:
        warn_once("settings", f"{error}; the file is ignored")
        sources = config.layers(given, names, with_file=False)
    values = config.merge(sources)
    launch = read_launch(os.environ)._asdict()
    return Options(
        Origin(*(as_name(values.get(key, launch[key])) or launch[key] for key in launch)),
        choose_destination(sources),
        values.get("grpc"),
        Path(str(values.get("spool") or _default_spool())).expanduser().absolute(),
        _count(values, "spool_mb", config.DEFAULT_SPOOL_MB) << 20,
        _flag(values, "reset_peaks", False),
        _count(values, "trace_every", 0),
        _flag(values, "diagnose", True),
        _flag(values, "debug_source_text", True),
        _read_tags(values.get("tags", {})),
    )


def as_text(value: object) -> str:
    return str(value).encode(errors="replace").decode()[:4096]


def as_name(value: object) -> str:
    return as_text(value)[:MAX_NAME_CHARACTERS]


def _kafka_names() -> list[str]:
    variables = [name for name in os.environ if name.startswith("STEPWATCH_KAFKA_")]
    return [name.removeprefix("STEPWATCH_").lower() for name in variables]


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _default_spool() -> Path:
    # Not the home folder: on a cluster that is a network disk, which every worker would write to.
    try:
        scratch = tempfile.gettempdir()
    except OSError:
        scratch = "."
    return Path(scratch, f"stepwatch-spool-{os.getuid() if hasattr(os, 'getuid') else 0}")


def _read_tags(value: object) -> dict[str, str]:
    """A table, a JSON object, or `key=value,key=value`."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = json.loads(value)
        elif isinstance(value, str):
            pairs = (pair.split("=", 1) for pair in value.split(",") if pair.strip())
            value = {key.strip(): text.strip() for key, text in pairs}
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, Mapping):
        return {as_name(key): as_text(item) for key, item in value.items()}
    warn_once("tags", "tags must be a JSON object or key=value,key=value, so they are left out")
    return {}


def _flag(values: Mapping[str, Any], name: str, default: bool) -> bool:
    text = str(values.get(name, default)).lower()
    if text in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        return text in ("1", "true", "yes", "on")
    warn_once(name, f"{name} must be true or false, not {text!r}; {default} is used instead")
    return default


def _count(values: Mapping[str, Any], name: str, default: int) -> int:
    text = str(values.get(name, default))
    if text.isdecimal():
        return int(text)
    warn_once(name, f"{name} must be a whole number, not {text!r}; {default} is used instead")
    return default
