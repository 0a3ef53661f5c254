"""Refusals that show what was found, and end with a command that would read it."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from stepwatch.errors import BadInputError
from stepwatch.importers.errors import UnknownFormatError
from stepwatch.importers.tables.columns import LAYOUTS, find_layout, find_place
from stepwatch.importers.tables.numbers import Numbers, is_missing, is_number, split_number
from stepwatch.importers.tables.options import DURATIONS, MEMORY, SIZES, Choice, TableLabels
from stepwatch.importers.tables.sources import Table
from stepwatch.importers.tables.text import Text
from stepwatch.importers.tables.times import Times
from stepwatch.importers.tables.units import BYTES, DECIMAL_BYTES, NANOS, split_unit
from stepwatch.wire.phase import NAMES

_COLUMNS_SHOWN = 20
_SAMPLE_ROWS = 200
LIKE_MEMORY = re.compile(r"mem|rss|vram|(?<![a-z])ram|alloc|peak|heap", re.IGNORECASE)
_NOT_A_SIZE = re.compile(r"%|percent|pct|util|clock|temp|free|avail|__M[IA][NX]$", re.IGNORECASE)
_PERCENTAGE = re.compile(r"(?:gpu\.(?:process\.)?\d+\.memoryAllocated|memory[._]percent)$")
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
    samples = _sample(table)
    shown = [
        f"{name[:80]!r} ({' '.join(cells[0][:30].split())})" if cells else repr(name[:80])
        for name, cells in zip(table.names, samples, strict=True)
        if not name.endswith(("__MIN", "__MAX"))
    ]
    more = f" and {len(shown) - _COLUMNS_SHOWN} more" if shown[_COLUMNS_SHOWN:] else ""
    found = f"{problem}. Its columns are {', '.join(shown[:_COLUMNS_SHOWN])}{more}"
    choices = _complete(labels.columns, list(_likely_choices(table, samples)), table, samples)
    if not any(choice.role in (*MEMORY, *DURATIONS) for choice in choices):
        return UnknownFormatError(
            f"{found}. None looks like a series of sizes or durations. "
            "If one is, name it, as in --column memory=NAME:MiB"
        )
    flags, check = column_flags(choices), "Check the columns and units in this command"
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


def _sample(table: Table) -> list[list[str]]:
    samples: list[list[str]] = [[] for _ in table.names]
    with suppress(BadInputError):
        for _, cells, _ in islice(table.rows(range(len(samples))), _SAMPLE_ROWS):
            for sample, cell in zip(samples, map(str.strip, cells), strict=False):
                sample += [] if is_missing(cell) else [cell]
    return samples


def _likely_choices(table: Table, samples: list[list[str]]) -> Iterator[Choice]:
    """Guesses, which are only ever shown to the user."""
    known = find_layout(table.names, [Choice("job", "")])
    taken = {column.role for column in known.columns} if known else set()
    guesses = (_guess(table, n, table.names[n], cells) for n, cells in enumerate(samples) if cells)
    sizes: list[Choice] = []
    others: dict[str, Choice] = {}
    for choice in filter(None, guesses):
        if choice.role in MEMORY:
            sizes.append(choice)
        elif choice.role not in taken or choice.unit:
            others.setdefault(choice.role, choice)
    yield from others.values()
    in_bytes = [choice for choice in sizes if choice.unit != "%"] or sizes
    # Columns whose names differ only in a number or a run are the series of a wide table.
    yield from (c for c in in_bytes if c == in_bytes[0] or _kind(c) == _kind(in_bytes[0]) != "")


def _complete(
    given: Sequence[Choice], guesses: list[Choice], table: Table, samples: list[list[str]]
) -> list[Choice]:
    """The user's own choices, with a unit where they lack one, and guesses for the other roles."""
    kept, roles = [], set[str]()
    for choice in given:
        if (place := find_place(table.names, choice.name)) is None or not samples[place]:
            continue
        name, cells = table.names[place], samples[place]
        if choice.role in SIZES and not choice.unit:
            choice = replace(choice, unit=_likely_size_unit(name, cells))
        elif choice.role in (*DURATIONS, "elapsed") and not choice.unit:
            unit = split_unit(name)[1]
            choice = replace(choice, unit=unit if unit.lower() in NANOS else "s")
        elif choice.role == "time" and (guess := _guess(table, place, name, cells)):
            choice = guess
        kept.append(choice)
        roles.update(MEMORY if choice.role in MEMORY else [choice.role])
    return kept + [guess for guess in guesses if guess.role not in roles]


def _likely_size_unit(name: str, cells: Sequence[str], stated: str = "") -> str:
    digits, unit = split_number(cells[-1])
    unit = (unit or stated or split_unit(name)[1]).lower()
    if unit in BYTES or unit in DECIMAL_BYTES:
        return "B" if unit[0] == "b" else f"{unit[0].upper()}iB"
    whole, point, _ = digits.partition(".")
    return "B" if len(whole) > 6 or "e" in digits else "GiB" if point and len(whole) < 3 else "MiB"


def _kind(choice: Choice) -> str:
    return re.sub(r"^.* - |[0-9]+", "", choice.name)


def _guess(table: Table, place: int, name: str, cells: Sequence[str]) -> Choice | None:
    called = name or str(place + 1)
    metric = name.rpartition(" - ")[2]
    digits, cell_unit = split_number(cells[0])
    unit = (cell_unit or table.units.get(place) or split_unit(metric)[1]).lower()
    may_be_time = ":" in cells[0] or is_number(cells[0])
    if may_be_time and not (LIKE_MEMORY.search(metric) or re.search("(?i)byte|size|val", metric)):
        with suppress(BadInputError):
            Times(table, place, Numbers(table, place, [], False), needs_date=False).read(cells[0])
            return Choice("elapsed" if "elapsed" in name.lower() else "time", called)
    if re.fullmatch(r"(?i)mode|split", name) and set(cells) <= {"train", "val", "test"}:
        return Choice("phase", called)
    if not is_number(digits) or name.endswith(("__MIN", "__MAX")):
        return None
    is_steady = len(cells) > 1 and len(set(cells)) == 1
    if _PERCENTAGE.search(metric):
        return Choice("memory", called, "%")
    is_size = unit in BYTES or unit in DECIMAL_BYTES
    if (is_size or LIKE_MEMORY.search(metric) or name == "Value") and unit not in (*NANOS, "%"):
        if _NOT_A_SIZE.search(metric):
            return None
        unit = _likely_size_unit(metric, cells, unit)
        is_limit = re.search(r"(?i)total|limit|capacity", metric) or (
            name.isdecimal() and is_steady
        )
        is_peak = re.search(r"(?i)peak|max", metric)
        if name.isdecimal() and is_steady and not _has_changing_size(table):
            is_limit = False
        return Choice("limit" if is_limit else "peak" if is_peak else "memory", called, unit)
    if re.search(r"(?i)time|duration|latency|elapsed|^t$|^sec", metric) or unit in NANOS:
        if re.search(r"(?i)data|eta|load", metric):
            return None
        plain = [float(c) for c in cells if re.fullmatch(r"[0-9]+\.?[0-9]*", c)]
        rises = plain == sorted(plain) and len(set(plain)) > max(1, len(plain) // 20)
        is_elapsed = rises or re.search(r"(?i)elapsed|relative", metric)
        return Choice(
            "elapsed" if is_elapsed else "duration", called, unit if unit in NANOS else "s"
        )
    count = len(set(cells))
    takes_turns = count > 1 and all(cell == str(n % count) for n, cell in enumerate(cells))
    return Choice("gpu", called) if takes_turns and len(cells) > count else None


def _has_changing_size(table: Table) -> bool:
    return any(
        len(set(cells)) > 1 and split_number(cells[0])[1].lower() in BYTES
        for cells in _sample(table)
    )
