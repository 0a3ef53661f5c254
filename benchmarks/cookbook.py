"""The release's cookbook, timed here and in the release, on recent rows and on archived ones.

    python -m benchmarks.cookbook [--steps N] [--nodes N] [--folder KEPT]

The release fills a store, and each side opens a copy in a process of its own. They take turns at
each query, and must give the same rows. Time is that of `run_query`, as a server would call it.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.targets import report
from tests.store.test_releases import COMMITS
from tests.support.programs import ROOT

MOST = {"recent": 2, "archived": 1.1}

# These two run in the release's checkout, and so name its modules.
FILL = """
import shutil, sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from benchmarks.archive import COPY, START, STEPS, Ages, Retention, archive, send_run
from benchmarks.fleet_load import fill_past
from benchmarks.recording import count_nodes, record_steps
from stepwatch.rollups.refresh import refresh_rollups
from tests.support.history import fill_history
from tests.support.pipeline import Pipeline

folder, steps, nodes = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
traced, names = record_steps(STEPS), [table.name for table in archive.DETAIL[0]]
with closing(Pipeline(folder / "recent")) as pipeline:
    fill_past(pipeline, max(steps // 3600, 1), 60, START.timestamp())
    send_run(pipeline, traced, "run0", 0)
    with pipeline.store.cursor() as db:
        for name in names:
            db.execute(f"CREATE TEMP TABLE original_{name} AS FROM internal.{name}")
        for copy in range(1, round(nodes / count_nodes(traced))):
            for name in names:
                renamed = f", 'run{copy}' AS run" if name == "traces" else ""
                params = {"copy": copy << 32, "seconds": copy * STEPS}
                db.execute(COPY.format(name=name, names=renamed), params)
    fill_history(pipeline)
    refresh_rollups(pipeline.store)
    for table in ("steps", "step_memory", "node_stats"):
        print(f"{pipeline.value(f'SELECT count(*) FROM {table}'):,} rows of {table}")
shutil.copytree(folder / "recent", folder / "archived")
with closing(Pipeline(folder / "archived")) as pipeline:
    Retention(pipeline.store).run(Ages(1, 1), START + timedelta(days=30))
    for table in ("steps", "nodes"):
        assert pipeline.value(f"SELECT count(*) FROM internal.{table}") == 0"""
LIST = """
import json
from stepwatch.web.cookbook import read_cookbook
print(json.dumps({recipe.name: recipe.sql for recipe in read_cookbook()}))"""

ANSWER = """
import json, sys, time
from pathlib import Path
import psutil
from stepwatch.store.database import Store
from {module} import Limits, run_query

def count_cpu():
    children = psutil.Process().children()
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)

store = Store(Path(sys.argv[1]))
for line in sys.stdin:
    cpu, began = count_cpu(), time.perf_counter()
    table = run_query(store, json.loads(line), {{}}, Limits(600, 100_000)).table
    seconds = time.perf_counter() - began
    rows = [[f"{{v:.9g}}" if isinstance(v, float) else str(v) for v in row.values()]
            for row in table.to_pylist()]
    print(json.dumps([seconds, count_cpu() - cpu, rows]), flush=True)
store.close()"""


def start(source, program, *arguments, **options):
    env = os.environ | {"PYTHONPATH": str(source / "services")}
    # DuckDB takes a program without a file for a prompt, and prints progress bars there.
    command = [sys.executable, "-c", f"__file__ = 'cookbook'{program}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=source, env=env, text=True, **options)


def ask(side, sql):
    print(json.dumps(sql), file=side.stdin, flush=True)
    return json.loads(side.stdout.readline())


def compare(folder, tier, recipes, rounds):
    sides, medians, cpu = [], [], [0, 0]
    with ExitStack() as stack:
        for source, module in ((ROOT, "queries.guard"), (folder / "release", "store.guard")):
            data = Path(stack.enter_context(tempfile.TemporaryDirectory()), "data")
            shutil.copytree(folder / tier, data)
            program = ANSWER.format(module=f"stepwatch.{module}")
            side = start(source, program, data, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            sides.append(stack.enter_context(side))
        for name, sql in recipes.items():
            ours, theirs = (ask(side, sql)[2] for side in sides)
            assert ours == theirs, (name, ours, theirs)
            answers = list(zip(*([ask(s, sql) for s in sides] for _ in range(rounds)), strict=True))
            ms = [1000 * statistics.median(answer[0] for answer in each) for each in answers]
            cpu_ms = [1000 * statistics.mean(answer[1] for answer in each) for each in answers]
            print(
                f"{tier}, {name}: {ms[0]:.1f} ms, and the release {ms[1]:.1f} "
                f"(of CPU, {cpu_ms[0]:.0f} and {cpu_ms[1]:.0f})"
            )
            medians.append(ms)
            cpu = [total + more for total, more in zip(cpu, cpu_ms, strict=True)]
    ours, theirs = map(sum, zip(*medians, strict=True))
    mean = statistics.geometric_mean(ours / theirs for ours, theirs in medians)
    print(f"{tier} rows, CPU over the release's: {cpu[0] / cpu[1]:.2f}")
    met = [
        report(f"{tier} rows, total time over the release's", ours / theirs, most=MOST[tier]),
        report(f"{tier} rows, geometric mean of the queries' ratios", mean, most=MOST[tier]),
    ]
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--nodes", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the stores here, for another run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (given.folder or Path(temporary)).resolve()
        release = folder / "release"
        if not (folder / "archived").exists():
            source = subprocess.check_output(["git", "-C", ROOT, "archive", COMMITS["0.1.0"]])
            with tarfile.open(fileobj=io.BytesIO(source)) as tar:
                tar.extractall(release, filter="data")
            assert start(release, FILL, folder, given.steps, given.nodes).wait() == 0
        recipes = json.loads(start(release, LIST, stdout=subprocess.PIPE).communicate()[0])
        met = [compare(folder, tier, recipes, given.rounds) for tier in MOST]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
