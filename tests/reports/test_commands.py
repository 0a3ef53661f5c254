import csv
import json
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from stepwatch.cli.main import main
from stepwatch.store.guard import Result
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata
from tests.reports.made_up import op, send, timed
from tests.support.programs import DATA

MARKUP = "=[bold]a/b\x1b[2J"


@pytest.fixture
def command(pipeline, query, monkeypatch, capsys):
    """Runs in this process, on the pipeline's open store."""
    for run, ms in (("base", 10), (MARKUP, 20)):
        send(pipeline, query, run, timed([ms] * 9, [1 << 20] * 9), [[op(MARKUP, ms, 64)]] * 9)
    access = SimpleNamespace(query=lambda sql, params: Result(query(sql, params), False))
    monkeypatch.setattr("stepwatch.server.access.connect", lambda settings: nullcontext(access))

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


def test_two_recorded_traces_are_compared_without_judging_noise(command, pipeline):
    for run in ("mlp_bfc", "cnn_bfc"):
        stats = RunMetadata.FromString((DATA / f"{run}-train-step1.pb").read_bytes()).step_stats
        pipeline.send_trace(stats, origin=Origin("job", run, "0"))
    printed = command("compare", "mlp_bfc", "cnn_bfc")
    assert "Conv2D" in printed.out
    assert "noise cannot be judged" in printed.err
