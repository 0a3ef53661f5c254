"""TensorFlow's RunMetadata and StepStats, as binary, text or JSON, told apart by content."""

import json
import re
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from stepwatch.errors import BadInputError
from stepwatch.importers.content import as_text
from stepwatch.importers.errors import UnknownFormatError
from stepwatch.wire.v1.step_stats_pb2 import LegacyMemoryStats, MemoryStats, RunMetadata, StepStats

_RENAMED = {
    old_name: new.name
    for old in LegacyMemoryStats.DESCRIPTOR.fields
    if (new := MemoryStats.DESCRIPTOR.fields_by_number[old.number]).name != old.name
    for old_name in (old.name, old.json_name)
}
_GRAPHS = "cost_graph|partition_graphs|function_graphs|session_metadata"
_TEXT_START = re.compile(rf"(?:\s|#[^\n]*\n)*(dev_stats|step_stats|{_GRAPHS})\b")
_TEXT_GRAPHS = re.compile(rf"\b(?:{_GRAPHS})\s*:?\s*[{{<\[]")
# Strings and comments are matched too, so that a name inside one is left alone.
_TEXT_TOKEN = re.compile(r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|#.*|\bhost_\w+""")
_NO_NODES = "it holds no step stats (was the step run with a trace_level?)"
_WRONG_KIND = "it is not a RunMetadata or StepStats in binary, text or JSON"


def parse_step_stats(content: bytes) -> StepStats:
    """Raises `BadInputError` unless it holds at least one node."""
    text = as_text(content)
    if text is not None and (start := _TEXT_START.match(text)):
        stats = _parse_text(text, is_run_metadata=start[1] != "dev_stats")
    elif text is not None and text.lstrip().startswith(("{", "[", '"')) and not _is_binary(content):
        stats = _parse_json(text)
    elif text is not None and not text.strip():
        raise BadInputError("the file is empty")
    else:
        return parse_binary(content)
    if not has_nodes(stats):
        raise BadInputError(_NO_NODES)
    return stats


def _is_binary(content: bytes) -> bool:
    # Binary starts with a newline and a length, which can happen to be a bracket or a quote.
    return content.startswith(b"\n") and any(byte < 9 or 13 < byte < 32 for byte in content[:256])


def parse_binary(content: bytes) -> StepStats:
    """Bytes of one type can parse as the other, but then they give no nodes."""
    empty = False
    for kind in (RunMetadata, StepStats):
        try:
            message = kind.FromString(content)
        except DecodeError:
            continue
        stats = message.step_stats if isinstance(message, RunMetadata) else message
        if has_nodes(stats):
            return stats
        if isinstance(message, RunMetadata) and message.HasField("step_stats"):
            empty = _is_plain(stats)
    if empty:
        raise BadInputError(_NO_NODES)
    if _is_cut(content):
        raise BadInputError("it is cut short, or is not a RunMetadata or StepStats")
    raise UnknownFormatError(_WRONG_KIND)


def has_nodes(stats: StepStats) -> bool:
    return any(node.node_name for device in stats.dev_stats for node in device.node_stats)


def _is_plain(stats: StepStats) -> bool:
    """Whether it has no unknown fields, as another kind of message parsed by luck would."""
    size = stats.ByteSize()
    stats.DiscardUnknownFields()
    return stats.ByteSize() == size


def _is_cut(content: bytes) -> bool:
    """Whether it begins as ours do, and does not parse."""
    try:
        RunMetadata.FromString(content)
    except DecodeError:
        return _is_binary(content)
    return False


def _parse_text(text: str, is_run_metadata: bool) -> StepStats:
    if "host_" in text:
        text = _TEXT_TOKEN.sub(lambda token: _RENAMED.get(token[0], token[0]), text)
    try:
        if not is_run_metadata:
            return text_format.Parse(text, StepStats())
        has_graphs = _TEXT_GRAPHS.search(text) is not None
        return text_format.Parse(text, RunMetadata(), allow_unknown_field=has_graphs).step_stats
    except (text_format.ParseError, RecursionError) as error:
        raise BadInputError(f"its protobuf text is cut short or wrong: {_brief(error)}") from error


def _parse_json(text: str) -> StepStats:
    try:
        document: Any = text
        # `json.dump(MessageToJson(m), f)` writes a JSON string that holds the JSON.
        while isinstance(document, str):
            document = json.loads(document, object_pairs_hook=_renamed)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"its JSON is cut short or wrong: {_brief(error)}") from error
    if not isinstance(document, dict):
        raise UnknownFormatError(_WRONG_KIND)
    stats = document.get("stepStats", document.get("step_stats", document))
    if not isinstance(stats, dict) or (stats and not stats.keys() & {"devStats", "dev_stats"}):
        raise UnknownFormatError(_WRONG_KIND)
    try:
        return json_format.ParseDict(stats, StepStats())
    # The last is how protobuf meets half a surrogate pair where a field's name belongs.
    except (json_format.ParseError, TypeError, SystemError) as error:
        raise BadInputError(f"its JSON is not a StepStats: {_brief(error)}") from error


def _renamed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in pairs}


def _brief(error: Exception) -> str:
    line = str(error).partition("\n")[0]
    return line if len(line) <= 200 else f"{line[:60]} ... {line[-120:]}"
