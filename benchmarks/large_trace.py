"""The peak memory and time of `stepwatch import` on one very large step, from JSON to SQL."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.support.site import COMMAND, Site

TARGET_BYTES = 10**9
START_MICROS = 1_700_000_000_000_000
KERNEL = "void at::native::vectorized_elementwise_kernel<4, at::native::Functor{}<float>>(int)"
# What varies is filled in as text: json.dumps for each event would take as long as the import.
PYTORCH_OP = """\
{{"ph": "X", "cat": "cpu_op", "name": "aten::op{kind}", "pid": 9, "tid": 9, "ts": {at}.125,
 "dur": 9.5, "args": {{"External id": {n}, "Sequence number": {n}, "Fwd thread id": 0, \
"Ev Idx": {n}}}}},
{{"ph": "X", "cat": "cpu_op", "name": "aten::empty", "pid": 9, "tid": 9, "ts": {at}.25, "dur": 0.25,
 "args": {{"External id": {n}, "Record function id": 0, "Ev Idx": {n}}}}},
{{"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": 9, "tid": 9, "ts": {at}.375,
 "args": {{"Total Allocated": {n}, "Bytes": 1, "Addr": {at}, "Device Id": 0, "Device Type": 1}}}},
{{"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "ts": {at}.75,
 "dur": 4.0, "args": {{"External id": {n}, "cbid": 211, "correlation": {n}}}}},
{{"ph": "X", "cat": "kernel", "name": "{kernel}", "pid": 0, "tid": 7, "ts": {at}.875, "dur": 7.0,
 "args": {{"device": 0, "stream": 7, "correlation": {n}, "grid": [64, 1, 1]}}}},
"""
TIMELINE_OP = """\
{{"ph": "X", "cat": "Op", "name": "MatMul", "pid": 1, "tid": 0, "ts": {at}, "dur": 9,
 "args": {{"name": "layer{n}/MatMul", "op": "MatMul", "input0": "relu{kind}", "input1": "w"}}}},
{{"ph": "s", "cat": "DataFlow", "name": "relu{kind}", "pid": 1, "tid": 1, "ts": {at}, "id": {n}}},
{{"ph": "t", "cat": "DataFlow", "name": "relu{kind}", "pid": 1, "tid": 0, "ts": {at}, "id": {n}}},
"""
CPU = {"name": "/job:localhost/replica:0/task:0/device:CPU:0 Compute"}
# The text for one op, the rows of `ops` that it makes, and an event that closes the list.
KINDS = {
    "pytorch": (PYTORCH_OP, 3, {"ph": "i", "name": "Record Window End"}),
    "timeline": (TIMELINE_OP, 1, {"ph": "M", "name": "process_name", "pid": 1, "args": CPU}),
}


def write_trace(path, kind, size_bytes, zipped):
    """Returns the number of ops in it."""
    template, rows, last = KINDS[kind]
    with gzip.open(path, "wt", compresslevel=1) if zipped else path.open("w") as file:
        written = file.write('{"traceEvents": [\n')
        n = 0
        while written < size_bytes:
            n += 1
            at, kernel = START_MICROS + 10 * n, KERNEL.format(n % 200)
            written += file.write(template.format(n=n, at=at, kind=n % 200, kernel=kernel))
        file.write(json.dumps(last) + "]}")
    return n * rows


def measure(kind, size_bytes, zipped):
    """No server runs, so the one process reads, publishes, consumes and holds DuckDB."""
    with tempfile.TemporaryDirectory() as folder, closing(Site(Path(folder))) as site:
        path = Path(folder) / "trace"
        ops = write_trace(path, kind, size_bytes, zipped)
        began = time.monotonic()
        process = subprocess.Popen([*COMMAND, "import", path, "--job", "large"], env=site.env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        stored = site.sql("SELECT count(*) AS ops, (SELECT count(*) FROM steps) AS steps FROM ops")
    if process.returncode or stored != [{"ops": ops, "steps": 1}]:
        sys.exit(f"expected one step of {ops:,} ops, but found {stored}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{kind}, {size_bytes / 1e6:,.0f} MB of JSON{', gzipped' if zipped else ''}, {ops:,} ops: "
        f"peak {peak_bytes / 1e6:,.0f} MB (target {TARGET_BYTES / 1e6:,.0f}), {seconds:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} CPU s"
    )
    return peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000, help="of JSON, before any gzip")
    parser.add_argument("--kind", choices=KINDS, default="pytorch")
    parser.add_argument("--gzip", action="store_true")
    options = parser.parse_args()
    peak_bytes = measure(options.kind, options.megabytes * 1e6, options.gzip)
    sys.exit(peak_bytes >= TARGET_BYTES)


if __name__ == "__main__":
    main()
