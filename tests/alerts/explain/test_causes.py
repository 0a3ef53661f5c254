"""An alert takes its cause from a diagnosis only if that explains its growth."""

from contextlib import closing

import pytest

from stepwatch.consumer.loop import Consumer
from stepwatch.wire.v1.envelope_pb2 import TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import Payload
from tests.support.pipeline import ORIGIN, START_MICROS, make_step

GIB, MIB = 1 << 30, 1 << 20
CAUSE = "SELECT cause_line, cause_holder FROM alerts WHERE rule = 'memory_growth'"


def site(kind, line, mib, holder="", held_mib=None):
    """At a step a second."""
    stack = [
        {"file": "/src/train.py", "line": line, "code": "x.append(y)", "is_user": True},
        {"file": "/site-packages/torch/x.py", "line": 999},
    ]
    return {
        "kind": f"SITE_KIND_{kind}",
        "stack": stack if line else [],
        "holder": holder,
        "contents": holder and "a list of 500 tensors",
        "held_bytes": round((held_mib or 500 * (mib or 1)) * MIB),
        "bytes_per_step": mib and mib * MIB,
        "bytes_per_second": mib and mib * MIB,
    }


def seal(pipeline, **payload):
    return pipeline.sealer.seal(ORIGIN, TOPIC_STEPS, Payload(**payload))


def leak(pipeline, numbers, allocator="host"):
    memory = [
        [{"allocator": allocator, "held_bytes": GIB + n * MIB, "limit_bytes": 1700 * MIB}]
        for n in numbers
    ]
    pipeline.send_steps([make_step(n, n, memory=m) for n, m in zip(numbers, memory, strict=True)])
    pipeline.evaluate()


def diagnose(pipeline, sites, allocator="host", micros=0):
    at = START_MICROS + 500_000_000 + micros
    diagnosis = {"at_micros": at, "step": 500, "allocator": allocator, "sites": sites}
    pipeline.send(seal(pipeline, diagnoses=[diagnosis]))
    pipeline.evaluate()


@pytest.mark.parametrize(
    ("sites", "cause", "words"),
    [
        (
            [site("KEEPS", 88, 1, "Probe.outputs"), site("ALLOCATES", 41, 1, "Probe.outputs")],
            (88, "Probe.outputs"),
            "train.py:88 `x.append(y)` keeps 1.0 MiB a step in `Probe.outputs`, a list of 500 "
            "tensors. It is allocated at train.py:41.",
        ),
        (
            [site("KEEPS", 5, 1, "slower_then", held_mib=100) | {"bytes_per_second": MIB / 5}],
            (5, "slower_then"),
            "keeps 1.0 MiB a step",
        ),
        ([site("KEEPS", 0, 1, "kept"), site("ALLOCATES", 41, 1, "kept")], (41, "kept"), "is kept"),
        ([site("ALLOCATES", 41, 0.9), site("ALLOCATES", 7, None)], (41, None), "never freed"),
        ([site("KEEPS", 5, 0.4, "a"), site("KEEPS", 6, 0.35, "b")], (5, "a"), "keeps 410 KiB"),
        ([site("KEEPS", 5, 0.1, "losses")], (None, None), "or 10% of it. The cause may be fragm"),
        ([site("KEEPS", 5, 1, "this_epoch", held_mib=30)], (None, None), "does not explain"),
        ([site("ALLOCATES", 5, 8)], (None, None), "does not explain"),
        ([site("UNEXPLAINED", 0, 1)], (None, None), "no object or line that grows"),
    ],
)
def test_cause_stays_through_revisions_and_the_end(pipeline, sites, cause, words):
    leak(pipeline, range(510))
    diagnose(pipeline, sites)
    leak(pipeline, range(510, 600))
    assert pipeline.tuples(CAUSE) == [cause]
    assert (
        pipeline.value("SELECT summary FROM alerts WHERE rule = 'memory_growth'").count(words) == 1
    )
    heartbeat = {"at_micros": START_MICROS + 601_000_000, "status": "STATUS_FAILED"}
    pipeline.send(seal(pipeline, heartbeat=heartbeat | {"error": "MemoryError"}))
    pipeline.evaluate()
    assert pipeline.tuples(CAUSE) == [cause]
    if cause[0]:
        died = "SELECT cause_line, summary FROM alerts WHERE rule = 'worker_died'"
        [(line, summary)] = pipeline.tuples(died)
        assert (line, words in summary) == (cause[0], True)


def test_children_explain_it_together_and_another_allocators_sites_do_not(pipeline):
    leak(pipeline, range(510), "children")
    diagnose(pipeline, [site("KEEPS", 5, 1, "parents")])
    for child in range(4):
        assert pipeline.tuples(CAUSE) == [(9 if child > 2 else None, None)]
        diagnose(pipeline, [site("ALLOCATES", 9, 0.2)], "children", micros=child + 1)


def test_store_keeps_no_source_text_if_its_settings_forbid(pipeline):
    traceback = 'Traceback:\n  File "a.py", line 1, in f\n    secret()\n    ^^^^^^^^\nKeyError\n'
    heartbeat = {"at_micros": START_MICROS, "status": "STATUS_FAILED", "traceback": traceback}
    diagnosis = {"at_micros": START_MICROS, "allocator": "host", "sites": [site("KEEPS", 5, 1)]}
    pipeline.publisher.publish([seal(pipeline, heartbeat=heartbeat, diagnoses=[diagnosis])])
    with closing(pipeline.transport.reader()) as reader:
        Consumer(reader, pipeline.store, keeps_source=False).drain()
    assert pipeline.tuples(
        "SELECT line, code, stack[1].code, traceback FROM memory_sites, workers"
    ) == [(5, None, "", 'Traceback:\n  File "a.py", line 1, in f\nKeyError\n')]
