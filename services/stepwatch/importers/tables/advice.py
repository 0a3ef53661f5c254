"""Refusals that show what was found, and end with a command that would read it."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import UnknownFormatError
from stepwatch.importers.tables.columns import LAYOUTS
from stepwatch.importers.tables.guesses import complete_choices, likely_choices, sample_cells
from stepwatch.importers.tables.options import DURATIONS, MEMORY, Choice, TableLabels
from stepwatch.importers.tables.sources import Table
from stepwatch.importers.tables.text import Text
from stepwatch.wire.phase import NAMES

_COLUMNS_SHOWN = 20
_SIZE_IN_LINE = re.compile(
    r"(?P<label>\b\w*(?:mem|rss|used|alloc)[A-Za-z_ ()]{0,30}?[:=]?) *"
    r"[0-9]+(?:\.[0-9]+)? ?(?P<unit>[KMGT]i?B?\b)?",
    re.IGNORECASE,
)
_STEP_IN_LINE = re.compile(r"\b((?:step|iter|iteration)[:= ]+)[0-9]", re.IGNORECASE)
_TIME_IN_LINE = r"(?:\d{4}[-/]\d\d[-/]\d\d[ T])?\d\d:\d\d:\d\d"


def command(path: Path, labels: TableLabels, flags: Iterable[str]) -> str:
    """The user's own command with `flags` added. It lacks the user's columns and pattern."""
    words = ["stepwatch", "import", f"./{path}" if str(path).startswith("-") else str(path)]
    given = {
        "--job": labels.job,
        "--run": labels.run,
        "--worker": labels.worker,
        "--phase": labels.phase and NAMES[labels.phase],
        "--limit": labels.limit_bytes and f"{labels.limit_bytes}B",
        "--allocator": labels.allocator,
        "--gpus": labels.gpus,
    }
    words += [word for flag, value in given.items() if value for word in (flag, str(value))]
    return shlex.join([*words, *labels.destination, *flags])


def column_flags(choices: Iterable[Choice]) -> list[str]:
    return [word for choice in choices for word in ("--column", str(choice))]


def refuse_table(problem: str, table: Table, path: Path, labels: TableLabels) -> BadInputError:
    samples = sample_cells(table)
    shown = [
        f"{name[:80]!r} ({' '.join(cells[0][:30].split())})" if cells else repr(name[:80])
        for name, cells in zip(table.names, samples, strict=True)
        if not name.endswith(("__MIN", "__MAX"))
    ]
    more = f" and {len(shown) - _COLUMNS_SHOWN} more" if shown[_COLUMNS_SHOWN:] else ""
    found = f"{problem}. Its columns are {', '.join(shown[:_COLUMNS_SHOWN])}{more}"
    choices = complete_choices(labels.columns, list(likely_choices(table, samples)), table, samples)
    if not any(choice.role in (*MEMORY, *DURATIONS) for choice in choices):
        return UnknownFormatError(
            f"{found}. None looks like a series of sizes or durations. "
            "If one is, name it, as in --column memory=NAME:MiB"
        )
    flags, check = column_flags(choices), "Check the columns and units in this command"
    if table.names[:1] == ["1"]:
        found += ". With no header, the file does not say which is the memory in use"
    if any(choice.unit == "%" for choice in choices) and not labels.limit_bytes:
        flags += ["--limit", "80GiB"]
        check = "Its memory is a percentage, so put the true size after --limit in this command"
    is_gpu = re.search(r"(?i)gpu|cuda|vram", " ".join(table.names))
    is_host = any(re.search(r"(?i)rss|cpu|(?<!v)ram|proc\.|host", c.name) for c in choices)
    roles = [choice.role for choice in choices]
    if is_gpu and not (is_host or labels.allocator or "gpu" in roles or roles.count("memory") > 1):
        flags += ["--allocator", "cuda:0"]
    return UnknownFormatError(f"{found}. {check}, and run it: {command(path, labels, flags)}")


def refuse_log(problem: str, text: Text, path: Path, labels: TableLabels) -> BadInputError:
    lines = [line[:1000] for line in text.head.split("\n") if line.strip()]
    for log in LAYOUTS["logs"]:
        if line := next(filter(re.compile(log["pattern"]).search, lines), None):
            flags = ["--pattern", log["pattern"]]
            if "allocator" in log and not labels.allocator:
                flags += ["--allocator", log["allocator"]]
            return UnknownFormatError(
                f"{problem}. It has lines of {log['name']}, such as {line[:200]!r}. "
                f"To read them, run: {command(path, labels, flags)}"
            )
    sizes = [match for match in map(_SIZE_IN_LINE.search, lines) if match]
    labelled = [match["label"] for match in sizes]
    if len(labelled) > len(set(labelled)):
        size = sizes[labelled.index(max(set(labelled), key=labelled.count))]
        flags = ["--pattern", _pattern(size)]
        return UnknownFormatError(
            f"{problem}. It has lines such as {size.string[:200]!r}. Check the pattern and "
            f"its unit in this command, and run it: {command(path, labels, flags)}"
        )
    shown = ", ".join(repr(line[:100]) for line in lines[:3])
    return UnknownFormatError(
        f"{problem}. It starts with {shown}, and no series of sizes was found. If it has one, give "
        "a pattern for its lines, as in --pattern 'step (?P<step>\\d+) mem (?P<memory_mib>\\d+)'"
    )


def _pattern(size: re.Match[str]) -> str:
    before = size.string[: size.start()]
    parts = []
    step = _STEP_IN_LINE.search(before)
    if re.search(_TIME_IN_LINE, before[: step.start() if step else None]):
        parts.append(f"(?P<time>{_TIME_IN_LINE})")
    if step:
        parts.append(rf"\b{re.escape(step[1].rstrip())} *(?P<step>\d+)")
    unit = r" ?(?P<memory_unit>[KMGTkmgt]i?[Bb]?)\b" if size["unit"] else ""
    in_label = re.search(r"(?i)(?<![a-z])([kmg])i?b\b", size["label"])
    group = f"memory_{in_label[1].lower() if in_label else 'm'}ib"
    parts.append(rf"\b{re.escape(size['label'])} *(?P<{group}>\d[\d.,]*\d|\d){unit}")
    return ".*?".join(parts)
