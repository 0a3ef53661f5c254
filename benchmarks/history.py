"""Ingest, a rollup pass and an alert pass, with an hour of history and with ten."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.fleet_load import Fleet, fill_past
from benchmarks.targets import report
from stepwatch.rollups.refresh import refresh_rollups
from tests.support.pipeline import Pipeline

WORKERS, MINUTES, NEW_STEPS, ROUNDS = 200, (60, 600), 10, 15


def main():
    now = time.time() // 60 * 60
    spent = defaultdict(list)
    with ExitStack() as stack:
        sides = {}
        for minutes in MINUTES:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            sides[minutes] = stack.enter_context(closing(Pipeline(folder))), Fleet(WORKERS)
            fill_past(sides[minutes][0], WORKERS, minutes, now)
        for first in range(0, ROUNDS * NEW_STEPS, NEW_STEPS):
            moment = datetime.fromtimestamp(now + first + NEW_STEPS, UTC)
            for minutes, (pipeline, fleet) in sides.items():
                pipeline.publisher.publish(
                    [
                        fleet.seal(origin, sealer, minutes * 60 + step, now + step)
                        for step in range(first, first + NEW_STEPS)
                        for origin, sealer, _ in fleet.workers
                    ]
                )
                for name, work, arguments in (
                    ("ingest", pipeline.drain, ()),
                    ("rollup pass", refresh_rollups, (pipeline.store,)),
                    ("alert pass", pipeline.evaluate, (moment,)),
                ):
                    began = time.process_time()
                    work(*arguments)
                    spent[name, minutes].append(time.process_time() - began)
    met = []
    for name in ("ingest", "rollup pass", "alert pass"):
        short, long = (statistics.median(spent[name, minutes]) * 1000 for minutes in MINUTES)
        met.append(report(f"{name}, {long:.0f} ms of CPU over {short:.0f}", long / short, most=1.2))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
