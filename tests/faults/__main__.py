"""The long form of the fault suite: `make faults`."""

import argparse
import math
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from tests.faults.kinds import SHARES
from tests.faults.rig import open_rig


def plan(transport, count, noise):
    """Rounds up, so that every kind comes at least once."""
    whole = sum(sum(shares.values()) for shares in SHARES.values())
    faults = [
        fault
        for fault, share in SHARES[transport].items()
        for _ in range(math.ceil(share * count / whole))
    ]
    noise.shuffle(faults)
    return faults


def report(recoveries, totals):
    print("| topics | fault | count | median recovery, s | longest, s |")
    print("| --- | --- | --- | --- | --- |")
    for (transport, name), seconds in sorted(recoveries.items()):
        figures = f"{len(seconds)} | {median(seconds):.1f} | {max(seconds):.1f}"
        print(f"| {transport} | `{name}` | {figures} |")
    for name, total in totals.items():
        print(f"{name}: {total:,}")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=200, help="the least number of faults")
    parser.add_argument("--topics", choices=SHARES, help="run only this transport's share")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder, began = Path(tempfile.mkdtemp(prefix="stepwatch-faults-")), time.monotonic()
    print(f"seed {options.seed}; a failure leaves its logs in {folder}", file=sys.stderr)
    recoveries, totals = defaultdict(list), Counter()
    for transport in [options.topics] if options.topics else SHARES:
        noise = random.Random(f"{options.seed}/{transport}")
        faults = plan(transport, options.count, noise)
        (folder / transport).mkdir()
        with open_rig(folder / transport, transport, options.seed) as rig:
            for number, fault in enumerate(faults, 1):
                name = fault.__name__
                print(f"{transport} {number}/{len(faults)} {name}", end=" ", file=sys.stderr)
                sys.stderr.flush()
                seconds = rig.run(fault, noise)
                print(f"recovered in {seconds:.1f} s", file=sys.stderr)
                recoveries[transport, name].append(seconds)
            totals["rows in the archive"] += rig.finish()
            totals.update(rig.ledger.totals())
    shutil.rmtree(folder)
    report(recoveries, totals)
    print(
        f"{sum(map(len, recoveries.values()))} faults in {time.monotonic() - began:.0f} s, with "
        f"full disks by {rig.disk.method}: nothing lost or doubled, rollups and alerts right"
    )


if __name__ == "__main__":
    main()
