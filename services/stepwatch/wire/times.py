"""Which numbers count as a time."""

from stepwatch.wire.v1.step_stats_pb2 import StepStats

# The year 2200. Later times are mistakes of unit, and would overflow as nanoseconds.
LATEST_MICROS = 7_258_118_400_000_000
YEAR_2000_MICROS = 946_684_800_000_000
# The year 2001. A node that starts earlier is unset, or on a clock that counts from boot.
WALL_CLOCK_MICROS = 1_000_000_000_000_000


def first_start_micros(stats: StepStats) -> int | None:
    """When the first node started, or None if no node is on the wall clock."""
    starts = (
        node.all_start_nanos // 1000 or node.all_start_micros
        for device in stats.dev_stats
        for node in device.node_stats
    )
    return min((s for s in starts if WALL_CLOCK_MICROS <= s < LATEST_MICROS), default=None)
