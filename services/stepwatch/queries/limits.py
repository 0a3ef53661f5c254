"""What one query may take, what all may take together, and what is said to one that takes more."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stepwatch.errors import BadInputError

if TYPE_CHECKING:
    from stepwatch.settings import Settings

_NARROW = "Filter by job, run or time, and look for a missing join condition or PARTITION BY"


@dataclass(frozen=True)
class Capacity:
    """For all of a store's queries together."""

    processes: int = 2
    memory_mb: int = 768
    disk_mb: int = 4096

    @property
    def streams(self) -> int:
        """How many long results may be open, each with a process that waits for its reader."""
        return 2 * self.processes


@dataclass(frozen=True)
class Limits:
    seconds: float
    rows: int
    # How long a stream waits for its reader. An open snapshot holds back checkpoints.
    idle_seconds: float = 300
    # How long a query waits for its turn.
    wait_seconds: float = 60
    # The most that the store's process holds of a result: all of it, or one row of a stream.
    result_mb: int = 64
    batch_rows: int = 16_384
    # Live SQL rules have a turn of their own, so that no user's query delays an alert.
    is_live_rule: bool = False
    # None stands for what `pool.set_capacity` gave the store.
    capacity: Capacity | None = None

    @classmethod
    def of(cls, settings: "Settings") -> "Limits":
        return cls(
            settings.query_seconds,
            settings.query_rows,
            wait_seconds=2 * settings.query_seconds,
            capacity=Capacity(
                settings.query_processes, settings.query_memory_mb, settings.query_disk_mb
            ),
        )


def too_slow(seconds: float) -> BadInputError:
    return BadInputError(f"the query was stopped at the limit of {seconds:g} seconds. {_NARROW}")


def too_much_memory() -> BadInputError:
    return BadInputError(
        f"the query was stopped at its memory limit. {_NARROW}; or raise query_memory_mb"
    )


def too_much_disk() -> BadInputError:
    return BadInputError(
        f"the query was stopped at its limit on temporary files. {_NARROW}; or raise query_disk_mb"
    )


def too_large(what: str, most_mb: int) -> BadInputError:
    return BadInputError(
        f"{what} is larger than {most_mb} MiB. Select fewer or shorter values, and look for a "
        "missing PARTITION BY. stepwatch.query takes any number of rows"
    )


def explain(error: Exception) -> BadInputError:
    """DuckDB's own refusal, in one line."""
    return BadInputError(" ".join(str(error).partition("\n\n")[0].split()))
