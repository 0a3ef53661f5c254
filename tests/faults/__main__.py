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

from tests.faults import fleet_kinds, kinds
from tests.faults.fleet import open_fleet
from tests.faults.rig import open_rig

SHARES = {**kinds.SHARES, "shards": fleet_kinds.SHARES}


def plan(transport, count, noise):
    """Rounds up, so that every kind comes at least once."""
    whole = sum(sum(shares.values()) for shares in kinds.SHARES.values())
    faults = [
        fault
        for fault, share in SHARES[transport].items()
        for _ in range(math.ceil(share * count / whole))
    ]
    noise.shuffle(faults)
    return faults


def open_part(folder, transport, seed):
    return open_fleet(folder, seed) if transport == "shards" else open_rig(folder, transport, seed)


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
    parser.add_argument(
        "--count", type=int, default=200, help="faults on one store; shards get a fifth as many"
    )
    parser.add_argument("--topics", choices=SHARES, help="run only this share of them")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder, began = Path(tempfile.mkdtemp(prefix="stepwatch-faults-")), time.monotonic()
    print(f"seed {options.seed}; a failure leaves its logs in {folder}", file=sys.stderr)
    recoveries, totals = defaultdict(list), Counter()
    for transport in [options.topics] if options.topics else SHARES:
        noise = random.Random(f"{options.seed}/{transport}")
        faults = plan(transport, options.count, noise)
        (folder / transport).mkdir()
        with open_part(folder / transport, transport, options.seed) as rig:
            for number, fault in enumerate(faults, 1):
                name = fault.__name__
                print(f"{transport} {number}/{len(faults)} {name}", end=" ", file=sys.stderr)
                sys.stderr.flush()
                seconds = rig.run(fault, noise)
                print(f"recovered in {seconds:.1f} s", file=sys.stderr)
                recoveries[transport, name].append(seconds)
            totals["rows in the archive"] += rig.finish()
            totals.update(rig.ledger.totals())
            if transport != "shards":
                print(f"{transport}: full disks by {rig.disk.method}")
    shutil.rmtree(folder)
    report(recoveries, totals)
    print(
        f"{sum(map(len, recoveries.values()))} faults in {time.monotonic() - began:.0f} s: "
        "nothing lost or doubled, rollups and alerts right"
    )


if __name__ == "__main__":
    main()
