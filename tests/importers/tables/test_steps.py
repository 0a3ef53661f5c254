import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels
from stepwatch.wire.envelope import Origin
from stepwatch.wire.v1.envelope_pb2 import TOPIC_OPERATIONS, TOPIC_STEP_STATS, TOPIC_STEPS
from stepwatch.wire.v1.payload_pb2 import PHASE_INFER, PHASE_TRAIN

HEADER = "step,started_at,duration_ms,peak_bytes,held_bytes\n"
FIRST = "999,2026-12-13T09:00:00Z,10.432,317947904,317000000\n"
SECOND = "1000,2026-12-13T09:00:01.5Z,6.621,320114688,\n"
CSV = HEADER + FIRST + SECOND
RECORDS = [
    {"step": 999, "started_at": "2026-12-13T09:00:00Z", "duration_ms": 10.432}
    | {"peak_bytes": 317947904, "held_bytes": 317000000},
    {"peakBytes": "320114688", "Step": 1000.0, "started_at": "2026-12-13T09:00:01.5Z"}
    | {"duration_ms": 6.621, "held_bytes": None, "operation": "fit", "loss": {"a": 1}},
]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
OPERATION = '{"operation": "café", "start_time": 1800000000000, "duration_ms": 4.5}\n'
LABELS = Labels("job")


def pieces(content, labels=LABELS, name="nightly.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(Path(name), labels)


def steps(content):
    return [step for piece in pieces(content) for step in piece.payload.steps]


def moment(step):
    return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=step.started_at_micros)


def peaks(content):
    return [(s.number, {m.allocator: m.peak_bytes for m in s.memory}) for s in steps(content)]


def with_column(name, *cells, separator=";"):
    rows = [f'{number}{separator}1{separator}"{cell}"\n' for number, cell in enumerate(cells)]
    return separator.join(["step", "peak_bytes", name]) + "\n" + "".join(rows)


def test_rows_become_steps_and_an_empty_cell_stays_unknown():
    [piece] = pieces(gzip.compress(CSV.encode()), name="nightly.csv.gz")
    assert (piece.origin, piece.topic) == (Origin("job", "nightly", "0"), TOPIC_STEPS)
    first, second = piece.payload.steps
    assert (first.number, first.phase, first.duration_nanos) == (999, PHASE_TRAIN, 10_432_000)
    assert moment(second) == datetime(2026, 12, 13, 9, 0, 1, 500_000, UTC)
    [memory] = first.memory
    assert (memory.allocator, memory.method) == ("host", "imported")
    assert (memory.peak_bytes, memory.held_bytes) == (317947904, 317000000)
    assert not memory.HasField("limit_bytes")
    assert not second.memory[0].HasField("held_bytes")


EXPORTS = {
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "thousands spaces": CSV.replace(",", ";")
    .replace(".", ",")
    .replace("317947904", "317 947 904")
    .replace("317000000", "317 000 000")
    .replace("320114688", "320\u00a0114\u00a0688"),
    "typed keywords": f"allocator,phase,{HEADER}Host.,Train.,{FIRST}\uff48ost,\uff54rain,{SECOND}",
    "tabs": CSV.replace(",", "\t"),
    "spaces": "# " + CSV.replace(",", "   "),
    "padding": CSV.replace(",", " , "),
    "markdown": f"```\n|{HEADER}|---|---|\n|{FIRST}|{SECOND}```\n".replace(",", "|"),
    "sep line": "sep=~\n" + CSV.replace(",", "~"),
    "title": 'Memory by step, "nightly\nstep peak_bytes\n\n' + CSV,
    "words": "STEP,Started At,Duration (ms),Peak Bytes ,held-bytes\n" + FIRST + SECOND,
    "units row": HEADER + ",UTC,ms,bytes,bytes\n" + FIRST + SECOND,
    "units in cells": CSV.replace("10.432", "10.432 ms").replace("688", "688 B"),
    "empty rows": HEADER + "\n" + FIRST + " \n,,,,\n# resumed\n" + SECOND + ",,,,",
    "index": f",{HEADER}0,{FIRST}1,{SECOND}",
    "joined files": f"\ufeff{HEADER}{FIRST}\ufeff{HEADER}{FIRST}{SECOND}",
    "newest first": HEADER + SECOND + FIRST,
    "thousands": CSV.replace("1000,", '"1,000",').replace("317947904", '"317,947,904"'),
    "exponents": CSV.replace("317947904", "3.17947904E+08").replace("999,", "999.0,"),
    "not a number": CSV.replace(",\n", ",NaN\n"),
    "old line ends": CSV.replace("\n", "\r"),
    "utf-16": CSV.replace("\n", "\r\n").encode("utf-16"),
    "bare utf-16": CSV.encode("utf-16-le"),
    "windows-1252": ("Mémoire\n" + CSV).encode("cp1252"),
    "json lines": JSONL,
    "json list": json.dumps(RECORDS, indent=2),
    "pasted json": '```json\n// log\n{"lr": 0.1}\n' + JSONL.replace("\n", ",\n") + "```",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_steps(name):
    assert steps(EXPORTS[name]) == steps(CSV)


@pytest.mark.parametrize(
    ("cells", "milliseconds"),
    [
        (["1.234", "12,5"], [1234, 12.5]),
        (["1.234", "12.5"], [1.234, 12.5]),
        (["1,234", "1,234.5"], [1234, 1234.5]),
        (["1,234", "0,125"], [1.234, 0.125]),
        (["1\u00a0234,5", "1'000", "1,5E+3"], [1234.5, 1000, 1500]),
    ],
)
def test_the_whole_column_decides_its_decimal_mark(cells, milliseconds):
    assert [
        s.duration_nanos / 1e6 for s in steps(with_column("duration_ms", *cells))
    ] == milliseconds


@pytest.mark.parametrize(
    "cell",
    [
        "2026-12-13 21:30:05",
        "2026-12-14T03:00:05+0530",
        "2026-12-13 21:30:05 UTC",
        "2026-12-13 22:30:05.000 +0100 CET",
        "2026/12/13 21:30:05",
        "13.12.2026 21:30:05",
        "13/12/2026, 21:30:05",
        "12/13/26 9:30:05 PM",
        "Dec 13, 2026 at 9:30:05 p.m.",
        "Sun, 13 Dec 2026 16:30:05 -0500",
        "Sun Dec 13 21:30:05 UTC 2026",
        "Sun Dec 13 2026 22:30:05 GMT+0100 (Central European Standard Time)",
        "20261213213005",
        "13/Dec/2026:21:30:05 +0000",
        "21:30:05 2026/12/13",
        "2026-12-14 00:30:05 +03 MSK",
        "1797197405",
        "1797197405,0",
        "1.797197405e12",
        "1797197405000000",
        "1797197405000000000",
    ],
)
def test_spellings_of_one_moment(cell):
    [step] = steps(with_column("started_at", cell))
    assert moment(step) == datetime(2026, 12, 13, 21, 30, 5, tzinfo=UTC)


@pytest.mark.parametrize(("later", "month"), [("13/02/2026", 2), ("01/13/2026", 1)])
def test_a_later_row_shows_whether_the_day_is_first(later, month):
    assert moment(steps(with_column("started_at", "01/02/2026", later))[0]).month == month


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (with_column("started_at", "01/02/2026"), "line 2: .*'01/02/2026' .*month first.*write"),
        (with_column("started_at", "13/02/2026", "02/13/2026"), "line 3: .*another order"),
        (with_column("started_at", "2026-12-13 09:00 CST"), "line 2: .*offset"),
        (with_column("started_at", "13 Dec 2026 09:00 CST"), "line 2: .*offset"),
        (with_column("started_at", "09:00:00"), "not a whole date"),
        (with_column("started_at", "13 Dec 09:00"), "not a whole date"),
        (with_column("started_at", "46369.375"), "since 1970"),
        (with_column("started_at", "1797197405", "1797197405000"), "line 3: .*in seconds"),
        (with_column("started_at", "2026-12-13", ""), "line 3: .*other rows have one"),
        (with_column("started_at", "2300-01-01"), "between 1970 and 2200"),
        (with_column("held_bytes", "1.234"), "line 2: held_bytes '1.234' could be 1234 .*export"),
        (with_column("duration_ms", "1,234", separator=","), "could be 1234"),
        (with_column("duration_ms", "1.5", "2,5"), "line 3: .*decimal mark"),
        (with_column("duration_ms", "#DIV/0!"), "not a number"),
        (with_column("duration_ms", "2 MiB"), "not a number"),
        (with_column("duration_ms", "1e17"), "too large"),
        (with_column("gap_ms", "-1"), "line 2: gap_ms '-1' is negative"),
        (with_column("held_bytes", "1.5"), "in bytes"),
        (with_column("held_bytes", "-1"), "negative"),
        (with_column("held_bytes", "9" * 5000), "too large"),
        (with_column("phase", "train", "warm"), "line 3: 'warm' is not a phase"),
        (with_column("run", "a", "b" * 300), "line 3: the run name is longer"),
        (with_column("Peak Bytes", "1"), "two columns mean peak_bytes"),
        ("step,peak_mb\n1,2\n", "peak_mb '2' is in MB.*--column peak=peak_mb:MiB"),
        ("step,duration_ms,peak_mb\n1,2,3\n", "peak_mb '3' is in MB"),
        ("1,2\n3,4\n", "a table of a known layout"),
        (HEADER, "no rows"),
        (CSV + ",,1,2,3\n", "line 4 has no step"),
        (CSV + "Total,,1,2,3\n", "line 4: step 'Total'"),
        (CSV.replace("10.432", "10,432"), "line 2 has 6 cells"),
        (CSV + "1001,2026-12-13T09:00", "line 4 is cut short"),
        ('step,peak_bytes,note\n1,2,"a\n2,3,b\n', "line 2: a quote"),
        ("step,peak_bytes\n1,2\npeak_bytes,step\n3,2\n", "line 3: this header differs"),
        (JSONL + '{"step": 1, "peak_bytes": true}', "line 3: peak_bytes 'true'"),
        (JSONL + '{"step": 1, "peak_', "cut short.*line 3"),
        (json.dumps(RECORDS)[:-1], "cut short"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_table_is_refused_before_its_first_piece(content, reason):
    with pytest.raises(BadInputError, match=reason) as refusal:
        next(pieces(content))
    assert "\n" not in str(refusal.value)


def test_flags_win_over_columns_but_a_job_column_wins_over_its_flag():
    table = "step,peak_bytes,job,run,worker,phase\n1,5,bert,a,1.0,Eval\n2,5,,,,\n"

    def labelled(labels):
        return [(piece.origin, piece.payload.steps[0].phase) for piece in pieces(table, labels)]

    assert labelled(LABELS) == [
        (Origin("bert", "a", "1"), PHASE_INFER),
        (Origin("job", "nightly", "0"), PHASE_TRAIN),
    ]
    assert labelled(Labels("job", "r", "w", PHASE_TRAIN)) == [
        (Origin("bert", "r", "w"), PHASE_TRAIN),
        (Origin("job", "r", "w"), PHASE_TRAIN),
    ]


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (0, 2, 4, 1, 3, 5)])
def test_allocators_share_a_step_and_a_restart_makes_another(order):
    rows = ["1,10,", "1,11,cuda:0", "2,20,", "2,21,cuda:0", "1,30,host", "1,31,cuda:0"]
    assert peaks("\n".join(["step,peak_bytes,allocator", *(rows[n] for n in order)])) == [
        (1, {"host": 10, "cuda:0": 11}),
        (2, {"host": 20, "cuda:0": 21}),
        (1, {"host": 30, "cuda:0": 31}),
    ]


def test_made_up_times_and_ids_survive_growth():
    before = "step,peak_bytes\n7,1\n8,1\n"
    grown = steps(before + "7,1\n")
    assert grown[:2] == steps(before)
    assert len({step.id for step in grown}) == 3
    assert list(map(moment, grown)) == [datetime(2000, 1, 1, 0, 0, s, tzinfo=UTC) for s in range(3)]


def test_long_table_is_cut_into_payloads_and_checked_first():
    table = "step,peak_bytes\n" + "".join(f"{number},1\n" for number in range(10_001))
    assert [len(piece.payload.steps) for piece in pieces(table)] == [10_000, 1]
    with pytest.raises(BadInputError, match="line 10003"):
        next(pieces(table + ",1\n"))


def test_trace_that_mentions_a_step_is_still_a_trace():
    trace = 'dev_stats { node_stats { node_name: "a" timeline_label: "a = AddN(x, step, y)" } }'
    assert [piece.topic for piece in pieces(trace)] == [TOPIC_STEP_STATS]


@pytest.mark.parametrize(
    "content",
    [
        f"```json\n{OPERATION}```\n",
        "// exported\n" + OPERATION.replace("\n", ",\n"),
        OPERATION.replace("é", "e\u0301"),
        OPERATION.encode("cp1252"),
        OPERATION.replace("{", '{"tags": {"a": 1}, "memory_after": "", '),
        OPERATION.replace("start_time", "Start Time"),
    ],
)
def test_exported_operation_metrics_give_the_same_record(content):
    [piece] = pieces(content)
    [operation] = piece.payload.operations
    assert (piece.topic, operation.name) == (TOPIC_OPERATIONS, "café")
    assert operation.ended_at_micros == 1_800_000_000_004_500
    assert piece == next(pieces(OPERATION))


def test_operation_phase_is_read_however_it_was_typed():
    [piece] = pieces(OPERATION.replace("{", '{"phase": "\uff29nfer.", '))
    assert piece.payload.operations[0].phase == PHASE_INFER


@pytest.mark.parametrize("style", ["csv", "json"])
def test_stores_own_steps_come_back_with_their_gaps(site, style):
    table = "step,peak_bytes,duration_ms,gap_ms,sync_wait_ms\n0,1,10,,\n1,1,10,1.234,0\n"
    Path("first.csv").write_text(table)
    site.run("import", "first.csv", "--job", "j")
    Path("steps.out").write_text(site.run("sql", "FROM steps", "--format", style).stdout)
    site.run("import", "steps.out", "--job", "j", "--run", "second")
    rows = site.sql("SELECT run, step, gap_ms, sync_wait_ms FROM steps ORDER BY ALL")
    assert [tuple(row.values()) for row in rows] == [
        (run, *values) for run in ("first", "second") for values in ((0, None, None), (1, 1.234, 0))
    ]


def test_joined_tables_of_gaps_may_repeat_their_header():
    joined = "step,gap_ms\n1,2\nstep,gap_ms\n2,3\n"
    assert [step.gap_nanos for step in steps(joined)] == [2_000_000, 3_000_000]


def test_import_stores_each_step_once_and_nothing_of_a_bad_file(site):
    Path("nightly.csv").write_text(HEADER + FIRST)
    site.run("import", "nightly.csv", "--job", "resnet")
    Path("nightly.jsonl").write_text(JSONL)
    Path("bad.csv").write_text(CSV + "1001,soon,1,2,3\n")
    done = site.run("import", "nightly.jsonl", "bad.csv", "--job", "resnet", status=1)
    assert "bad.csv: line 4: started_at 'soon'" in done.stderr
    rows = site.sql(
        "SELECT run, s.step, duration_ms, peak_bytes, held_bytes, method"
        " FROM steps s JOIN step_memory USING (run, step_id) ORDER BY 2"
    )
    assert [tuple(row.values()) for row in rows] == [
        ("nightly", 999, 10.432, 317947904, 317000000, "imported"),
        ("nightly", 1000, 6.621, 320114688, None, "imported"),
    ]
