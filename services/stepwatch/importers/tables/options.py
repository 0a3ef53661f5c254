"""What a user says of a table or a log whose layout is not known."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from stepwatch.errors import BadInputError
from stepwatch.importers.tables.units import NANOS, bytes_in, is_unit, split_unit
from stepwatch.importers.traces.placement import Labels

# `memory` is a level at a moment, which is both the peak and what is held.
MEMORY = ("memory", "peak", "held")
SIZES = (*MEMORY, "limit")
DURATIONS = ("duration", "total_duration", "gap", "sync_wait")
COUNTS = ("step", "epoch", "epoch_steps")
NAMES = ("job", "run", "worker", "process", "phase", "allocator", "gpu")
ROLES = (*COUNTS, "time", "elapsed", *SIZES, *DURATIONS, *NAMES)


@dataclass(frozen=True)
class Choice:
    """One `--column`. An empty `name` says that no column has the role."""

    role: str
    name: str
    unit: str = ""

    def __str__(self) -> str:
        return f"{self.role}={self.name}{self.unit and ':'}{self.unit}"


@dataclass(frozen=True)
class TableLabels(Labels):
    columns: tuple[Choice, ...] = ()
    pattern: re.Pattern[str] | None = None
    limit_bytes: int | None = None
    allocator: str | None = None
    gpus: int | None = None
    # The flags that say where to publish, which a suggested command repeats.
    destination: tuple[str, ...] = ()


def parse_choices(texts: Sequence[str]) -> tuple[Choice, ...]:
    choices = []
    for text in texts:
        role, equals, column = text.partition("=")
        if not equals or role not in ROLES:
            roles = ", ".join(ROLES)
            raise BadInputError(f"--column {text!r} must be ROLE=NAME, with a role from: {roles}")
        name, colon, unit = column.rpartition(":")
        choice = Choice(role, name, unit) if colon and is_unit(unit) else Choice(role, column)
        _check_unit(choice)
        choices.append(choice)
    return tuple(choices)


def parse_size(text: str) -> int:
    parts = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([A-Za-z]+)\s*", text)
    size = int(Decimal(parts[1]) * (bytes_in(parts[2], parts[2]) or 0)) if parts else 0
    if not 0 < size < 1 << 63:
        raise BadInputError(f"--limit {text!r} must be a size with a unit, such as 80GiB")
    return size


def parse_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInputError(f"--pattern is not a regular expression: {error}") from error
    if not any(choice.role in (*MEMORY, *DURATIONS) for choice in choices_in(pattern)):
        raise BadInputError(
            "--pattern needs a group for memory or a duration, such as (?P<memory_mib>[0-9.]+)"
        )
    return pattern


def choices_in(pattern: re.Pattern[str]) -> list[Choice]:
    """A group is named ROLE or, as in `peak_mib`, with a unit. A group ROLE_unit holds the unit."""
    choices = []
    for name in pattern.groupindex:
        role, unit = split_unit(name)
        if role in ROLES:
            choices.append(Choice(role, name, unit))
            _check_unit(choices[-1])
        elif name.removesuffix("_unit") not in ROLES:
            raise BadInputError(f"--pattern's group {name!r} must be one of: {', '.join(ROLES)}")
    return choices


def _check_unit(choice: Choice) -> None:
    if choice.role in SIZES:
        fits = choice.unit.lower() not in NANOS
    else:
        fits = choice.role in (*DURATIONS, "elapsed") and choice.unit.lower() in NANOS
    if choice.unit and not fits:
        hint = ": for a time since the start, use elapsed" if choice.role == "time" else ""
        raise BadInputError(f"{choice.role} cannot be in {choice.unit}{hint}")
