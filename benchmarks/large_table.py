"""The peak memory and CPU time of `stepwatch import` on long tables, and on those it refuses."""

import argparse
import gzip
import os
import sys
import tempfile
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

import psutil

from benchmarks.targets import report
from tests.support.site import COMMAND, Site

MOST_MIB = 500
CAP_MIB = 1024
HEADER = b"step,started_at,duration_ms,peak_bytes,held_bytes\n"
COUNTS = "SELECT count(*) AS steps, (SELECT count(*) FROM step_memory) AS memory FROM steps"


class Usage(NamedTuple):
    peak_mib: float
    cpu_seconds: float
    said: str


def make_row(n):
    held_bytes = 317_947_904 + n
    return b"%d,%d,10.%d,%d,%d\n" % (n, 1_798_000_000_000 + n * 11, n % 10, held_bytes, held_bytes)


def write_table(path, rows, last_line=b""):
    with path.open("wb") as file:
        file.write(HEADER)
        file.writelines(map(make_row, range(rows)))
        file.write(last_line)


def write_repeats(path, mib):
    """One row again and again, which gzip makes a few hundred times smaller."""
    one_mib = gzip.compress(make_row(1) * ((1 << 20) // len(make_row(1))))
    path.write_bytes(gzip.compress(HEADER) + one_mib * mib)


@contextmanager
def new_site():
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        yield site, Path(folder) / "table.csv"


def run_import(name, site, path, *flags, status=0):
    """Kills the command if it outgrows the cap."""
    command = [*COMMAND, "import", path, "--job", "large", *flags]
    ended = threading.Event()
    with Popen(command, env=site.env, stdout=PIPE, stderr=PIPE, text=True) as process:
        watchdog = threading.Thread(target=enforce_cap, args=[psutil.Process(process.pid), ended])
        watchdog.start()
        said = process.stderr.read().strip()
        ended.set()
        watchdog.join()
        _, result, used = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(result)
    peak_mib = used.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    usage = Usage(peak_mib, used.ru_utime + used.ru_stime, said)
    print(f"{name}: peak {usage.peak_mib:,.0f} MiB, {usage.cpu_seconds:,.1f} CPU s", flush=True)
    if process.returncode != status:
        sys.exit(f"the command ended with {process.returncode}, not {status}: {said}")
    return usage


def enforce_cap(process, ended):
    while not ended.wait(0.05):
        if process.memory_info().rss > CAP_MIB << 20:
            process.kill()


def expect_rows(site, rows):
    if (stored := site.sql(COUNTS)) != [{"steps": rows, "memory": rows}]:
        sys.exit(f"expected {rows:,} steps, but found {stored}")


def measure_table(way, rows):
    """With no server, a command that waits also stores, rolls up and runs the rules."""
    with new_site() as (site, path):
        write_table(path, rows)
        flags = ["--no-wait"] if way == "no-wait" else []
        if way == "server":
            flags = ["--url", site.start().url]
        usage = run_import(f"{way}, {rows:,} rows", site, path, *flags)
        expect_rows(site, rows)
    return usage


def check_growth(way, rows):
    short, long = measure_table(way, rows // 10), measure_table(way, rows)
    return [
        report(f"{way}, peak MiB", max(short.peak_mib, long.peak_mib), most=MOST_MIB),
        report(f"{way}, memory for ten times the rows", long.peak_mib / short.peak_mib, most=1.2),
        report(f"{way}, CPU for ten times the rows", long.cpu_seconds / short.cpu_seconds, most=12),
    ]


def check_past_limit():
    with new_site() as (site, path):
        write_repeats(path, 2048)
        usage = run_import("2 GiB in a gzip", site, path, status=1)
        if "limit" not in usage.said:
            sys.exit(f"it was refused for another reason: {usage.said}")
    return [report("past the limit, CPU seconds to refuse", usage.cpu_seconds, most=10)]


def check_repeats(mib):
    with new_site() as (site, path):
        write_repeats(path, mib)
        usage = run_import(f"{mib} MiB of one row in a gzip", site, path)
        expect_rows(site, 1)
    return [report("repeats, peak MiB", usage.peak_mib, most=MOST_MIB)]


def check_bad_last_row(rows):
    with new_site() as (site, path):
        write_table(path, rows, b"1,soon,1,2,3\n")
        usage = run_import(f"a bad row after {rows:,}", site, path, status=1)
        if f"line {rows + 2}" not in usage.said:
            sys.exit(f"it was refused for another reason: {usage.said}")
        expect_rows(site, 0)
    return [report("bad last row, peak MiB", usage.peak_mib, most=MOST_MIB)]


CASES = {
    "wait": lambda options: check_growth("wait", options.rows),
    "no-wait": lambda options: check_growth("no-wait", options.rows),
    "server": lambda options: check_growth("server", options.rows),
    "past-limit": lambda _: check_past_limit(),
    "repeats": lambda options: check_repeats(options.repeats_mib),
    "bad-row": lambda options: check_bad_last_row(options.rows // 10),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the longer table")
    parser.add_argument("--repeats-mib", type=int, default=900, help="before gzip")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    met = [each for case in options.cases for each in CASES[case](options)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
