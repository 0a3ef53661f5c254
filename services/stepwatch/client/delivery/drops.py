"""Telling the server what was dropped, under the worker that it came from."""

import time
from collections import Counter, defaultdict

from stepwatch.client.delivery.spool import Losses, Spool
from stepwatch.client.delivery.spool_files import DROPS
from stepwatch.wire.envelope import Origin, Sealer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload

_UNKNOWN = Origin("unknown", "unknown")


def spool_drops(spool: Spool, sealer: Sealer, losses: Losses, own: Origin | None) -> None:
    """Adds one report for each origin."""
    by_origin: defaultdict[Origin, Counter[str]] = defaultdict(Counter)
    for (origin, reason), count in losses.items():
        by_origin[origin or _UNKNOWN][reason] += count
    now = time.time_ns() // 1000
    for origin, counts in by_origin.items():
        drops = [{"at_micros": now, "reason": why, "count": n} for why, n in counts.items()]
        envelope = sealer.seal(origin, TOPIC_STEPS, Payload(drops=drops))
        spool.add(envelope, counts.total(), DROPS, is_own=origin == own)
