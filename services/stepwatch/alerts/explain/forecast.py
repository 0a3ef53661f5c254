"""When growth will meet a limit: the series' own, or that of the pool which it shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from stepwatch.alerts.contract import Series, as_time
from stepwatch.alerts.database import Database
from stepwatch.alerts.growth.detector import Growth
from stepwatch.alerts.points import tabulate
from stepwatch.units import format_bytes, format_seconds

IN_POOL = ("host", "heap", "children")
# The neighbours' growth is less sure to go on than a leak's.
_POOL_DOUBT = 1.25

# The room, not the use: the tightest limit may pass from one cgroup to another.
_POOLS = """
    SELECT number, arg_max(limit_bytes, started_at), arg_max(limit_bytes - peak_bytes, started_at),
           -regr_slope(limit_bytes - held_bytes, epoch(started_at) - until)
    FROM step_memory JOIN growing USING (job, run, worker)
    WHERE allocator = 'pool' AND started_at BETWEEN $first - INTERVAL 10 MINUTE AND $last
      AND epoch(started_at) BETWEEN greatest(since, until - 600) AND until AND limit_bytes > 0
    GROUP BY ALL"""


class Pool(NamedTuple):
    limit_bytes: int
    room_bytes: int
    bytes_per_second: float | None


@dataclass(frozen=True)
class Forecast:
    words: str
    seconds: tuple[float, float, float] | None = None
    """From now: the likeliest, the earliest and the latest."""


def read_pools(db: Database, growing: Sequence[tuple[Series, float, float]]) -> dict[int, Pool]:
    """By place in the list, the pool of each series between two times."""
    if not growing:
        return {}
    series, sinces, untils = zip(*growing, strict=True)
    table = tabulate(series, "job", "run", "worker")
    for name, values in (("number", range(len(series))), ("since", sinces), ("until", untils)):
        table = table.append_column(name, pa.array(values))
    db.register("growing", table)
    bounds = {"first": as_time(min(untils)), "last": as_time(max(untils))}
    return {number: Pool(*pool) for number, *pool in db.execute(_POOLS, bounds).fetchall()}


def count_seconds_left(growth: Growth) -> float | None:
    if not growth.limit_bytes or not growth.bytes_per_second or growth.bytes_per_second < 0:
        return None
    room = max(growth.limit_bytes - growth.level_bytes, 0)
    return room / (growth.bytes_per_second * growth.approach_ratio)


def forecast_from_end(growth: Growth, later_seconds: float) -> Forecast:
    """For a log that ends this long after the look that found the growth."""
    seconds = count_seconds_left(growth)
    if seconds is None or not growth.limit_bytes:
        return forecast(growth, False, None)
    shares = 1, growth.fastest_share, growth.slowest_share
    likely, earliest, latest = (max(seconds / share - later_seconds, 0) for share in shares)
    when = "by the end of the log"
    if likely >= 1:
        spread = f"{format_seconds(earliest)} to {format_seconds(latest)}"
        when = f"about {format_seconds(likely)} after the log ends ({spread})"
    words = f"It reaches its limit of {format_bytes(growth.limit_bytes)} {when}."
    return Forecast(words, (likely, earliest, latest))


def forecast(growth: Growth, has_clock: bool, pool: Pool | None) -> Forecast:
    """Without a clock, readings are a second apart."""
    if not growth.limit_bytes:
        return Forecast("Its limit is unknown.")
    room = max(growth.limit_bytes - growth.level_bytes, 0)
    words = f"It reaches its limit of {format_bytes(growth.limit_bytes)} in about"
    seconds = count_seconds_left(growth)
    if seconds is None or not has_clock:
        if seconds is not None and growth.bytes_per_step is None:
            return Forecast(f"{words} {seconds:,.0f} readings.")
        rate = (growth.bytes_per_step or 0) * growth.approach_ratio
        return Forecast(f"{words} {room / rate:,.0f} steps." if rate > 0 else "")
    fastest, slowest = growth.fastest_share, max(growth.slowest_share, 0.01)
    if pool is not None:
        own = growth.bytes_per_second or 0
        rate = max(own, pool.bytes_per_second or 0)
        # The series' own limit is the pool's too, unless an rlimit leaves it less room.
        if max(pool.room_bytes, 0) / rate <= seconds or pool.room_bytes <= room * 1.1:
            seconds = max(pool.room_bytes, 0) / rate
            words = f"It reaches its limit of {format_bytes(pool.limit_bytes)} in about"
            if (
                rate > own * _POOL_DOUBT
                or pool.room_bytes < (pool.limit_bytes - growth.level_bytes) / 2
            ):
                fastest, slowest = max(fastest, _POOL_DOUBT), min(slowest, 1 / _POOL_DOUBT)
                words = (
                    f"The pool that it shares grows by {format_bytes(rate * 3600)} an hour, and "
                    f"reaches its limit of {format_bytes(pool.limit_bytes)} in about"
                )
    times = seconds, seconds / fastest, seconds / slowest
    likely, earliest, latest = map(format_seconds, times)
    return Forecast(f"{words} {likely} ({earliest} to {latest}).", times)
