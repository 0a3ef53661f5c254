"""Runs the demo, and tells its story in the terminal."""

import logging
import shlex
import shutil
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from stepwatch.access.remote import RemoteAccess
from stepwatch.demo import fleet
from stepwatch.errors import UnavailableError
from stepwatch.http.app import listen, local_url
from stepwatch.server.gateway import run_everything
from stepwatch.server.process import start_logging
from stepwatch.settings import Settings, reveal
from stepwatch.store.render import plain_rows
from stepwatch.terminal import print_table, printable

_PASS_SECONDS = 2.0

_FLEET = """
    WITH latest AS (
        SELECT job, run, worker, phase, allocator, count(*) AS steps,
               format_bytes(arg_max(peak_bytes, started_at)) AS peak
        FROM step_memory
        WHERE peak_bytes IS NOT NULL AND allocator NOT IN ('heap', 'pool') AND step IS NOT NULL
          AND run IN ($run, 'recorded')
        GROUP BY ALL
    ),
    times AS (
        SELECT job, run, worker, phase, round(arg_max(p95_ms, window_end), 2) AS p95_ms
        FROM rollup_latency WHERE window_minutes = 5 GROUP BY ALL
    )
    SELECT job, worker, phase, steps, p95_ms, peak, allocator, coalesce(rule, '') AS alert
    FROM latest
    JOIN times USING (job, run, worker, phase)
    LEFT JOIN (SELECT job, run, worker, phase, rule FROM alerts WHERE state = 'firing')
        USING (job, run, worker, phase)
    ORDER BY job DESC, phase DESC, worker"""
_ALERTS = """
    SELECT job, worker, rule, summary FROM alerts
    WHERE state = 'firing' AND run = $run AND rule = 'memory_growth' AND cause_line > 0"""
_TRY = (
    "select op_type, count(*) as calls, sum(duration_ns) / 1e6 as ms "
    "from ops group by all order by ms desc limit 5"
)


def run_demo(settings: Settings, seconds: int, stop: threading.Event) -> None:
    """Leaves its data folder behind, to be queried."""
    deadline = time.monotonic() + (seconds or float("inf"))
    start_logging(logging.WARNING)
    with _listen(settings) as listener, ThreadPoolExecutor(1) as background:
        data = settings.data
        if not settings.was_given("data"):
            data = Path(tempfile.mkdtemp(prefix="stepwatch-demo-"))
        quick = {"data": data, "rollup_seconds": _PASS_SECONDS, "alert_seconds": _PASS_SECONDS}
        if not settings.was_given("grpc"):
            quick["grpc"] = "127.0.0.1:0"
        ready, finished = threading.Event(), threading.Event()
        server = background.submit(
            run_everything, settings.model_copy(update=quick), listener, finished, ready.set
        )
        try:
            while not ready.wait(0.1) and not stop.is_set():
                if server.done():
                    server.result()
            if not stop.is_set():
                _watch(local_url(listener), settings, data, deadline, stop)
        finally:
            finished.set()
    print("Stopped. To see the dashboard again:")
    print(f"  {_command()} serve --data {shlex.quote(str(data))}", flush=True)


def _listen(settings: Settings) -> socket.socket:
    try:
        return listen(settings.http)
    except UnavailableError:
        if settings.was_given("http"):
            raise
        return listen("127.0.0.1:0")


def _watch(
    url: str, settings: Settings, data: Path, deadline: float, stop: threading.Event
) -> None:
    run = time.strftime("demo-%Y%m%d-%H%M%S")
    print(f"The dashboard is at {url}, and the store in {data}.")
    print(f"{fleet.WORKERS} workers are training, and one of them leaks. Watching...", flush=True)
    publish_token = reveal(settings.publish_token or settings.admin_token)
    fleet.publish_recorded_steps(url, publish_token)
    access = RemoteAccess(url, reveal(settings.admin_token))
    with closing(access), fleet.training(url, run, publish_token):
        shown = False
        while not stop.wait(0.5) and time.monotonic() < deadline:
            if not shown and access.query(_ALERTS, {"run": run}).table.num_rows:
                _report(access, run, data)
                print(f"The fleet trains on: see {url}. Ctrl-C stops it.", flush=True)
                shown = True
        # Before the workers end, and their alerts with them.
        access.drain()
        _report(access, run, data)


def _report(access: RemoteAccess, run: str, data: Path) -> None:
    print()
    table = access.query(_FLEET, {"run": run}).table
    print_table(table.column_names, plain_rows(table))
    for job, worker, rule, summary in plain_rows(access.query(_ALERTS, {"run": run}).table):
        print("\n" + printable(f"ALERT {rule} on {job}, worker {worker}: {summary}"))
    print(f'\nTry:\n  {_command()} sql --data {shlex.quote(str(data))} "{_TRY}"\n', flush=True)


def _command() -> str:
    """How to run this installation from another terminal, where its folder may be off the PATH."""
    script = shutil.which("stepwatch", path=str(Path(sys.executable).parent))
    return shlex.quote(script) if script else f"{shlex.quote(sys.executable)} -m stepwatch"
