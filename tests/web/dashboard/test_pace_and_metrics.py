"""Time a step, throughput, logged numbers and workers' context on the pages."""

import math

import numpy as np

from stepwatch.rollups.refresh import refresh_rollups
from stepwatch.web.dashboard.run.lines import SLOTS
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.reports.made_up import looped
from tests.support.pipeline import START_MICROS, make_log, make_step
from tests.web.dashboard.test_fleet_and_run import RUN, connect, read


def send(pipeline, steps, run="run", worker="0", numbers=None, **payload):
    if numbers:
        payload["logs"] = [make_log(step, **numbers) for step in steps]
    origin = Origin("job", run, worker)
    pipeline.send(pipeline.sealer.seal(origin, TOPIC_STEPS, Payload(steps=steps, **payload)))


def test_run_page_says_where_the_time_goes_and_who_is_waited_for(pipeline):
    pause = np.where(np.arange(400) == 200, 5000, 0)
    for worker in "02":
        send(pipeline, looped(100 + pause, 0, 60 + pause), worker=worker, numbers={"tokens": 50})
    send(pipeline, looped([40] * 400, 60 + pause, 0), worker="1", numbers={"tokens": 50})
    page = read(pipeline, "/run", **RUN)
    for expected in (
        "Time a step 100 ms 10/s",
        "Of which waiting for ranks 40.0 ms",
        "Between steps 20.0 ms",
        "In pauses 5.00 s",
        "Tokens 1,500/s",
    ):
        assert expected in page
    assert "Worker 1, up to 2.50 times" in connect(pipeline).get("/run", params=RUN).text
    [line] = read(pipeline, "/chart", measure="gap", worker="1", **RUN)["lines"]
    assert (min(line["y"]), max(line["y"])) == (60, 5060)


def test_headline_follows_the_whole_step_and_the_throughput(pipeline):
    send(pipeline, looped([100] * 200, 1), "base", numbers={"samples": 32})
    send(pipeline, looped([100] * 200, 300), "starved", numbers={"samples": 32})
    send(pipeline, looped([130] * 200, 1), "doubled", numbers={"samples": 64})
    send(pipeline, looped([100] * 200, 1 + 9000 * (np.arange(200) == 99)), "saving")
    for run, headline in {
        "starved": "B is slower B is",
        "doubled": "B has higher throughput B is",
        "saving": "No change beyond noise, pauses aside",
    }.items():
        assert headline in read(pipeline, "/compare", b_job="job", a_run="base", b_run=run)


def test_metric_chart_keeps_a_spike_and_marks_what_is_not_finite(pipeline):
    steps = [make_step(n, n * 15) for n in range(2000)]
    odd = {700: math.nan, 1200: 50, 1500: -math.inf}
    send(pipeline, steps, logs=[make_log(s, loss=odd.get(s.number, 1), lr=99) for s in steps])
    refresh_rollups(pipeline.store)
    # By time, the run is long enough to be drawn from its rollups.
    for axis, zero, unit, slack in (("step", 0, 1, 0), ("time", START_MICROS / 1000, 15_000, 4)):
        chart = read(pipeline, "/chart", measure="metric", metric="loss", axis=axis, **RUN)
        [line] = chart["lines"]
        assert set(line["y"]) == {1, 50}
        assert len(line["x"]) <= 2 * (SLOTS + 1)
        marks = (np.array(chart["non_finite"]) - zero) / unit
        np.testing.assert_allclose(marks, [700, 1500], atol=slack)


def test_metric_list_has_old_names_and_new_with_the_loss_first(pipeline):
    send(pipeline, [make_step(0, 0)], numbers={"early": 1})
    refresh_rollups(pipeline.store)
    send(pipeline, [make_step(1, 900)], numbers={"loss": 1, "accuracy": 1})
    assert "Metric loss accuracy early By" in read(pipeline, "/run", **RUN)


def test_run_page_has_each_workers_context_and_utilization(pipeline):
    at = START_MICROS + 1_000_000
    for worker in "01":
        beat = {"at_micros": at, "status": "STATUS_FINISHED", "host": f"node-{worker}"}
        beat |= {"command": "python train.py", "git_commit": "c0ffee", "gpu_model": "H100"}
        use = {"cpu": 250, "cuda:0": 90, "cuda:1": 70}
        readings = [{"at_micros": at, "device": d, "percent": p} for d, p in use.items()]
        send(pipeline, [make_step()], worker=worker, heartbeat=beat, utilization=readings)
    page = read(pipeline, "/run", **RUN)
    assert page.count("python train.py") == 1
    assert "1 finished node-1 c0ffee H100 80% 250%" in page
    for measure, percent in (("cpu", 250), ("gpu", 80)):
        lines = read(pipeline, "/chart", measure=measure, **RUN)["lines"]
        assert [line["y"] for line in lines] == [[percent]] * 2
