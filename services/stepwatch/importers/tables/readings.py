"""What a table's reader makes of each row, whatever the format."""

from typing import NamedTuple

from stepwatch.wire.v1.payload_pb2 import Phase


class Reading(NamedTuple):
    """One allocator of one worker, at one step or moment. Every value has been checked.

    With no step and no duration it is a sample. With a duration alone, it is a step with no number.
    """

    # For messages.
    line: int
    job: str
    run: str
    worker: str
    phase: Phase
    step: int | None
    # Since 1970. A time with no date, such as seconds since the start, counts from the year 2000.
    at_micros: int | None
    # None if the row has no memory.
    allocator: str | None
    peak_bytes: int | None
    held_bytes: int | None
    limit_bytes: int | None
    duration_nanos: int | None
    gap_nanos: int | None
    sync_wait_nanos: int | None
