import json
import os
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest

from stepwatch.consumer import weight
from stepwatch.consumer.dead_letters import evict, replay
from stepwatch.errors import BadInputError
from stepwatch.wire import envelope as wire
from stepwatch.wire.v1.payload_pb2 import Payload, Trace
from stepwatch.wire.v1.step_stats_pb2 import RunMetadata, StepStats
from tests.support.pipeline import Pipeline, make_step, seal_steps, seal_trace
from tests.support.programs import DATA
from tests.support.site import COMMAND

STATS = RunMetadata.FromString((DATA / "cnn_bfc-train-step1.pb").read_bytes()).step_stats


def refuse_as_an_older_release_would(pipeline, monkeypatch, *envelopes):
    with monkeypatch.context() as older:
        older.setattr(wire, "VERSION", 0)
        pipeline.send(*envelopes)


@pytest.mark.parametrize("served", [False, True])
def test_letters_are_listed_shown_and_replayed(site, monkeypatch, served):
    large = StepStats(dev_stats=[{"node_stats": [{"node_name": os.urandom(1 << 20).hex()}]}])
    with closing(Pipeline(site.data, site.transport)) as pipeline:
        pipeline.put_raw(b"\xffjunk\x1b[2J", topic=f"{site.prefix}.steps")
        good = [seal_steps(pipeline.sealer, [make_step()]), seal_trace(pipeline.sealer, large)]
        refuse_as_an_older_release_would(pipeline, monkeypatch, *good)
    if served:
        site.start("consumer")
    letters = json.loads(site.run("dead-letters", "--format", "json").stdout)
    [junk] = [letter["id"] for letter in letters if letter["size_bytes"] == 9]
    assert len(letters) == 4
    shown = site.run("dead-letters", "show", junk).stdout
    assert "not a protobuf Envelope" in shown
    assert "\x1b" not in shown
    raw = [*COMMAND, "dead-letters", "show", junk, "--raw"]
    assert subprocess.check_output(raw, env=site.env) == b"\xffjunk\x1b[2J"
    assert (
        "Stored 2; 1 still refused" in site.run("dead-letters", "replay", "--all", status=1).stderr
    )
    counts = "SELECT count(*) AS steps, (SELECT count(*) FROM dead_letters) AS dead FROM steps"
    assert site.sql(counts) == [{"steps": 2, "dead": 1}]


def test_letter_that_is_still_bad_comes_back_once(pipeline):
    pipeline.send_steps([make_step(id=0)])
    with pytest.raises(BadInputError, match=r"no dead letter stepwatch\.steps:0:7"):
        replay(pipeline.store, pipeline.publisher, ["stepwatch.steps:0:7"])
    replay(pipeline.store, pipeline.publisher, ["stepwatch.steps:0:0"])
    pipeline.drain()
    assert pipeline.tuples("SELECT position, reason FROM dead_letters") == [(1, "a step has no id")]


def test_flood_alerts_and_the_oldest_go_with_a_record(pipeline):
    state = "SELECT list(state) FROM alerts WHERE rule = 'dead_letters'"
    pipeline.put_raw(*[b"\xff" * 744] * 99)
    pipeline.drain()
    pipeline.evaluate()
    assert pipeline.value(state) is None
    pipeline.put_raw(b"\xff" * 744)
    pipeline.drain()
    evict(pipeline.store, 10_000)
    assert pipeline.value("SELECT list(position) FROM dead_letters") == list(range(90, 100))
    assert pipeline.tuples("SELECT worker, reason, count FROM drops") == [
        ("stepwatch.steps:0", "dead letters over dead_letters_mb, from offset 0 to 89", 90)
    ]
    pipeline.evaluate()
    assert pipeline.value(state) == ["firing"]
    pipeline.evaluate(datetime.now(UTC) + timedelta(minutes=6))
    assert pipeline.value(state) == ["resolved"]


def test_large_letters_beyond_the_stores_memory_are_kept_exported_and_thrown_away(site):
    contents = [b"\xff" + os.urandom(900_000) for _ in range(200)]
    with closing(Pipeline(site.data, site.transport)) as pipeline:
        pipeline.put_raw(*contents, topic=f"{site.prefix}.steps")
    site.env |= {"STEPWATCH_STORE_MEMORY_MB": "160", "STEPWATCH_DEAD_LETTERS_MB": "150"}
    site.run("consumer", "--drain")
    site.run("export", site.folder / "out", "--table", "dead_letters")
    exported = pq.read_table(site.folder / "out" / "dead_letters").sort_by("position")
    assert exported["position"].to_pylist() == list(range(26, 200))
    assert exported["bytes"].to_pylist() == contents[26:]


def test_payload_of_countless_empty_nodes_is_refused_before_it_is_decoded(pipeline, monkeypatch):
    monkeypatch.setattr(weight, "MOST_ITEMS", 1000)
    bomb = StepStats(dev_stats=[{"node_stats": [{}] * 10_000}])
    pipeline.send(seal_trace(pipeline.sealer, bomb), seal_trace(pipeline.sealer, StepStats()))
    assert "over 1,000 nodes" in pipeline.value("SELECT reason FROM dead_letters")
    assert pipeline.value("SELECT count(*) FROM steps") == 1


def test_exact_weight_is_the_number_of_nested_messages(monkeypatch):
    def count(message):
        inner = [v for field, v in message.ListFields() if field.message_type]
        lists = [[v] if hasattr(v, "ListFields") else v for v in inner]
        return sum(1 + (count(m) if hasattr(m, "ListFields") else 0) for ms in lists for m in ms)

    payload = Payload(traces=[Trace(step=make_step(), step_stats=STATS)])
    monkeypatch.setattr(weight, "MOST_ITEMS", count(payload))
    assert weight.weigh(payload.SerializeToString(), 1) == count(payload)


@pytest.mark.parametrize("field", ["memory", "output", "referenced_tensor"])
def test_quick_weight_counts_every_item_of_a_list(field):
    stats = StepStats(dev_stats=[{"node_stats": [{field: [{}] * 1000}] * 7}])
    payload = Payload(traces=[Trace(step_stats=stats)]).SerializeToString()
    assert 7009 <= weight.weigh(payload, 1) < 7100


@pytest.mark.parametrize(
    "fields",
    [{"logs": [{}] * 2000}, {"logs": [{"metrics": [{}] * 2000}]}, {"utilization": [{}] * 2000}],
    ids=["logs", "metrics", "utilization"],
)
def test_logged_numbers_and_readings_are_weighed(monkeypatch, fields):
    payload = Payload(**fields).SerializeToString()
    assert weight.weigh(payload, 1) >= 2000
    monkeypatch.setattr(weight, "MOST_ITEMS", 1999)
    with pytest.raises(BadInputError, match="over 1,999"):
        weight.weigh(payload, 1)
