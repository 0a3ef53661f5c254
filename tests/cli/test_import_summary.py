import itertools
import random
import re
from datetime import UTC, datetime, timedelta

import pytest

from stepwatch.alert_settings import AlertSettings
from stepwatch.cli.import_summary import summarize
from stepwatch.cli.import_tally import Tally
from stepwatch.units import format_bytes
from tests.support.logs import MIB, make_log, send_log
from tests.support.programs import DATA

LEAK = [1000 + 2 * n for n in range(1000)]


def conclude(pieces, alerts=None):
    tally = Tally(AlertSettings())
    for piece in pieces:
        tally.add(piece)
    tally.flush()
    return "\n".join(summarize(tally, alerts))


def test_the_verdict_and_the_alert_agree_at_any_spacing_with_any_clock(pipeline):
    noise = random.Random(0)
    flat = [5000 + noise.randrange(40) for _ in LEAK]
    clocks = [*itertools.product(["dated", "elapsed"], [0.1, 1, 30, 300]), ("none", 1)]
    cases = dict(enumerate(itertools.product(clocks, [None, 4000], [LEAK, flat])))
    logs = {
        n: make_log(mibs, *clock, limit and (limit if mibs is LEAK else 16000), run=str(n))
        for n, (clock, limit, mibs) in cases.items()
    }
    send_log(pipeline, itertools.chain(*logs.values()))
    pipeline.evaluate()
    for n, ((clock, apart), limit, mibs) in cases.items():
        alerts = pipeline.rows("FROM alerts WHERE run = $run", run=str(n))
        said = conclude(logs[n], alerts)
        if mibs is flat:
            assert not alerts
            assert "It is steady" in said
            continue
        [alert] = alerts
        assert (alert["rule"], alert["state"]) == ("memory_growth", "firing")
        per_hour = alert["bytes_per_hour"]
        assert per_hour == (
            None if clock == "none" else pytest.approx(2 * MIB * 3600 / apart, 0.01)
        )
        rate = "2.0 MiB a reading" if clock == "none" else f"{format_bytes(per_hour)} an hour"
        assert f"It grows by {rate}, from the start." in said
        assert f"has grown by {rate}" in alert["summary"]
        assert not re.search(r"step\b|2000-", said + alert["summary"])
        assert (alert["limit_at"] is not None) == (clock == "dated" and bool(limit))
        if limit and clock != "dated":
            assert re.search(r"It reaches its limit.*\.", said)[0] in alert["summary"]
        if limit and clock != "none":
            # 1,002 MiB are left, which is 501 readings.
            left = {0.1: "50 seconds", 1: "8 minutes", 30: "4 hours", 300: "42 hours"}[apart]
            assert f"about {left} after the log ends" in said


@pytest.mark.parametrize(
    ("ending", "words"), [([0] * 60, "It fell to 0 B"), ([2998] * 2000, "That had stopped by")]
)
def test_growth_that_ended_before_the_log_did_is_still_told(pipeline, ending, words):
    log = make_log(LEAK + ending, limit_mib=3000)
    send_log(pipeline, log)
    pipeline.evaluate()
    alerts = pipeline.rows("FROM alerts ORDER BY rule")
    growth, limit = alerts
    assert growth["state"] == "resolved"
    assert "of its limit of 2.9 GiB" in limit["summary"]
    said = conclude(log, alerts)
    assert f"It grew by 7.0 GiB an hour, from the start. {words}" in said
    assert "grew by 7.0 GiB an hour" in growth["summary"]


@pytest.mark.parametrize(("apart", "needed"), [(0.1, 600), (1, 190), (30, 65), (300, 12)])
def test_a_short_log_is_told_how_many_readings_are_enough(apart, needed):
    assert f"takes about {needed} such readings" in conclude(make_log([900] * 3, apart=apart))
    assert "It is steady" in conclude(make_log([900] * needed, apart=apart))


def test_hundreds_of_series_take_a_few_lines_with_the_growing_one_first():
    logs = (make_log(LEAK[:300] if n == 150 else [9000] * 200, worker=str(n)) for n in range(200))
    lines = conclude(itertools.chain(*logs)).splitlines()
    assert len(lines) == 9
    assert lines[0].startswith("job/run, worker 150, cuda:0 memory: 300 readings over 5 minutes")
    assert lines[-1] == "And 196 more series: 196 steady."


def test_the_end_of_a_run_is_told_of_the_alert_that_the_whole_has(pipeline):
    send_log(pipeline, make_log(LEAK))
    pipeline.evaluate()
    said = conclude(make_log(LEAK[:5]), pipeline.rows("FROM alerts"))
    assert "The run as a whole has an alert (firing): cuda:0 memory (peak) has grown" in said


def write_table(site, start=None):
    rows = ["step,duration_ms,peak_bytes,limit_bytes" + ",started_at" * bool(start)]
    for n, mib in enumerate(LEAK):
        at = f",{(start + timedelta(seconds=n)).isoformat()}" if start else ""
        rows.append(f"{n},250,{mib * MIB},{4000 * MIB}{at}")
    (path := site.folder / "leak.csv").write_text("\n".join(rows))
    return path


def test_import_says_the_same_again_and_through_a_server_and_only_counts_without_waiting(site):
    path = write_table(site)
    first = site.run("import", path, "--job", "j").stderr.splitlines()
    assert first[:3] == [
        "Imported 1 of 1 file(s).",
        "j/leak: 1,000 steps (0 to 999), typically 250 ms.",
        "j/leak, worker 0, host memory: 1,000 readings of steps 0 to 999, "
        "peak 2.9 GiB of 3.9 GiB (75%).",
    ]
    assert first[3].startswith("  It grows by 2.0 MiB a step, from step 0. It reaches its limit")
    server = site.start(env={"STEPWATCH_DELETE_STEPS_DAYS": "365"})
    assert site.run("import", path, "--job", "j", "--url", server.url).stderr.splitlines() == first
    published = site.run("import", path, "--job", "j", "--no-wait").stderr.splitlines()
    assert published == ["Published 1 of 1 file(s).", *first[1:3]]

    old = write_table(site, datetime.now(UTC) - timedelta(days=400))
    trace = DATA / "cnn_bfc-train-step1.pb"
    said = site.run("import", old, trace, "--job", "old").stderr
    assert "delete_steps_days is 365, so the next retention pass deletes" in said
    assert re.search(r"1 traced step, of [\d.]+ ms", said)


def test_a_rise_that_the_end_of_the_job_cut_short_is_not_called_steady():
    rise = [1000] * 1000 + [1000 + n for n in range(138)]
    assert "the rise is too short to judge" in conclude(make_log(rise + [0] * 50))
    assert "It is steady" in conclude(make_log(rise + rise[-1:] * 1000 + [0] * 50))
