import csv
import json
import math
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from stepwatch.cli.main import main
from stepwatch.queries.guard import Result
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from tests.reports.made_up import looped, op, send, timed
from tests.support.pipeline import make_log
from tests.support.programs import DATA

MARKUP = "=[bold]a/b\x1b[2J"


@pytest.fixture
def command(pipeline, query, monkeypatch, capsys):
    """Runs in this process, on the pipeline's open store."""
    for run, ms in (("base", 10), (MARKUP, 20)):
        send(pipeline, query, run, timed([ms] * 9, [1 << 20] * 9), [[op(MARKUP, ms, 64)]] * 9)
    access = SimpleNamespace(query=lambda sql, params: Result(query(sql, params), False))
    monkeypatch.setattr("stepwatch.access.connect.connect", lambda settings: nullcontext(access))

    def command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["stepwatch", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    return command


def test_listing_says_when_it_cuts(command):
    printed = command("runs", "--limit", "1", "--format", "json")
    assert len(json.loads(printed.out)) == 1
    assert "1 of 2 runs" in printed.err
    assert command("runs", "--status", "lost") == ("", "No runs match.\n")


def test_names_stay_text_in_every_format(command):
    for arguments in (["runs"], ["show", MARKUP], ["compare", "base", f"job/{MARKUP}"]):
        table = command(*arguments).out
        assert "=[bold]a/b\\x1b[2J" in table
        assert "\x1b" not in table
        assert json.dumps(MARKUP) in json.dumps(
            json.loads(command(*arguments, "--format=json").out)
        )
        rows = list(csv.reader(command(*arguments, "--format=csv").out.splitlines()))
        assert len({len(row) for row in rows}) == 1
        assert any(f"'{MARKUP}" in row for row in rows)


def test_exit_status_follows_the_thresholds(command):
    failed = command("compare", "base", MARKUP, "--max-slowdown=10%", "--format=json", status=1)
    assert json.loads(failed.out)["passed"] is False
    assert "Regressed: train p50 step time changed by +100.0%" in failed.err
    assert "Passed" in command("compare", MARKUP, "base", "--max-slowdown=10").err
    assert "percentage" in command("compare", "a", "b", "--max-slowdown=nan", status=2).err
    unknown = command("show", "bsae", status=1)
    assert unknown.out == ""
    assert "the nearest are 'job/base'" in unknown.err


def test_compare_leads_with_the_headline(command):
    headline = "B is slower; op {} takes 100% longer"
    printed = command("compare", "base", MARKUP).out.splitlines()[3]
    assert printed == headline.format("=[bold]a/b\\x1b[2J") + "."
    answer = json.loads(command("compare", "base", MARKUP, "--format=json").out)
    assert answer["headline"] == headline.format(MARKUP)


def test_show_prints_the_context_and_the_latest_loss(command, pipeline):
    steps = looped([40] * 50, 10)
    for worker, losses in (("0", (1, 2)), ("1", (3, 6))):
        beat = {"at_micros": steps[-1].started_at_micros, "status": "STATUS_FINISHED"}
        beat |= {"host": f"node-{worker}", "command": MARKUP, "git_commit": "c0ffee"}
        logs = [make_log(steps[0], loss=99, early=math.nan)]
        logs += [make_log(steps[-1], loss=loss) for loss in losses]
        payload = Payload(steps=steps, logs=logs, heartbeat=beat | {"gpu_model": "H100"})
        pipeline.send(pipeline.sealer.seal(Origin("job", "r", worker), TOPIC_STEPS, payload))
    lines = [" ".join(line.split()) for line in command("show", "r").out.splitlines()]
    for expected in (
        "1 finished node-1 c0ffee H100",
        "0, 1 =[bold]a/b\\x1b[2J",
        "train 50.0 ms 40.0 ms 10.0 ms",
        "train loss 49 3",
    ):
        assert expected in lines
    shown = json.loads(command("show", "r", "--format=json").out)
    assert [metric["value"] for metric in shown["metrics"]] == [3, "nan"]


def test_two_recorded_traces_are_compared_without_judging_noise(command, pipeline):
    for run in ("mlp_bfc", "cnn_bfc"):
        stats = RunMetadata.FromString((DATA / f"{run}-train-step1.pb").read_bytes()).step_stats
        pipeline.send_trace(stats, origin=Origin("job", run, "0"))
    printed = command("compare", "mlp_bfc", "cnn_bfc")
    assert "Conv2D" in printed.out
    assert "noise cannot be judged" in printed.err
