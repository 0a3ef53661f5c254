"""Real ranks under one made-up cgroup."""

import time

import pytest

from tests.support.cgroup import MIB, Cgroup
from tests.support.programs import wait_until

RANK = """
import os, time, stepwatch
with stepwatch.init(os.environ["JOB"], run="r") as run:
    kept, start = [], time.monotonic()
    while True:
        with run.step():
            kept.append(b"x" * int(os.environ["LEAK"]))
        time.sleep(max(start + len(kept) * 0.02 - time.monotonic(), 0))
"""
FORECASTS = """FROM alerts WHERE rule = 'memory_growth' AND state = 'firing' ORDER BY worker"""


@pytest.mark.long
def test_four_leaking_ranks_share_a_forecast_and_their_neighbour_is_no_leaker(site, tmp_path):
    server = site.start(env={"STEPWATCH_ALERT_SECONDS": "0.5"})
    with Cgroup(tmp_path / "root", 1200 * MIB) as cgroup:
        for worker, (job, leak) in enumerate([("ranks", 200_000)] * 4 + [("neighbour", 0)]):
            env = {"STEPWATCH_URL": server.url, "RANK": str(worker), "JOB": job, "LEAK": str(leak)}
            cgroup.processes.append(site.job(cgroup.preamble + RANK, env=env))
        alerts = wait_until(lambda: len(rows := server.rows(FORECASTS)) == 4 and rows)
        warned_at = time.time()
        wait_until(lambda: cgroup.used_bytes >= cgroup.limit_bytes, 60)
        full_at = time.time()
        near = server.rows("SELECT DISTINCT job, allocator FROM alerts WHERE rule = 'memory_limit'")
        for process in cgroup.processes:
            process.kill()
    for alert in alerts:
        forecast = alert["limit_at"].timestamp() - warned_at
        assert forecast == pytest.approx(full_at - warned_at, rel=0.25)
        assert "The pool that it shares" in alert["summary"]
    assert {"job": "ranks", "allocator": "pool"} in near
    assert server.rows("FROM alerts WHERE job = 'neighbour' AND rule = 'memory_growth'") == []
