import gzip
import json
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest

from stepwatch.errors import BadInputError
from stepwatch.importers import content
from stepwatch.importers.files import read_file
from stepwatch.importers.traces.placement import Labels

MIB = 2**20
MIBS = [1000, 1100, 1200]
START = int(datetime(2026, 3, 4, 10, tzinfo=UTC).timestamp()) * 10**6
NO_DATE = int(datetime(2000, 1, 1, tzinfo=UTC).timestamp()) * 10**6


def lines(header, *rows, mibs=MIBS):
    filled = (row.format(n=n, mib=m, b=m * MIB) for n, m in enumerate(mibs) for row in rows)
    return "".join(f"{line}\n" for line in (*filter(None, [header]), *filled))


def series(readings, by="allocator"):
    found = {}
    for reading in readings:
        found.setdefault(getattr(reading, by), []).append(reading.peak_bytes / MIB)
    return found


SMI_HEADER = "timestamp, name, memory.total [MiB], memory.used [MiB]"
SMI_ROW = "2026/03/04 10:00:0{n}.250, Tesla T4, 16000 MiB, {mib} MiB"
SMI = lines(SMI_HEADER, SMI_ROW)
SMI_FORMS = {
    "plain": SMI,
    "nounits": SMI.replace("0 MiB", "0"),
    "a header for each row": lines("", SMI_HEADER, SMI_ROW),
    "PowerShell": SMI.replace("\n", "\r\n").encode("utf-16"),
    "banner and padding": "Wed Mar  4\n+---+\n| NVIDIA-SMI |\n" + SMI.replace("\n2", "\n\0\0002"),
    "no value": SMI + "2026/03/04 10:00:03.250, Tesla T4, [N/A], [N/A]\n",
    "stray line": SMI + "No devices were found\n",
    "no last line end": SMI.rstrip(),
    "restart in mid-line": SMI.replace("MiB\n2", f"MiB\n2026/03/04 10:0{SMI_HEADER}\n2", 1),
    "gzip": gzip.compress(SMI.encode()),
}


@pytest.mark.parametrize("form", SMI_FORMS)
def test_nvidia_smi_gives_used_memory_by_time(read, form):
    readings = read(SMI_FORMS[form])
    assert series(readings) == {"cuda:0": MIBS}
    assert [(r.step, r.at_micros, r.limit_bytes) for r in readings] == [
        (None, START + 250_000 + n * 10**6, 16000 * MIB) for n in range(3)
    ]


@pytest.mark.parametrize("unit", ["", " MiB"])
def test_line_that_ctrl_c_cut_anywhere_is_never_a_smaller_reading(read, unit):
    whole = SMI.replace("0 MiB", f"0{unit}")
    last = f"2026/03/04 10:00:03.250, Tesla T4, 16000{unit}, 1300{unit}"
    for length in range(1, len(last)):
        read.notes.clear()
        assert series(read(whole + last[:length])) == {"cuda:0": MIBS}
        assert read.notes == ["left out 1 incomplete row(s), the first on line 5"]


@pytest.mark.parametrize(
    ("field", "ids", "names"),
    [
        ("index", ("2", "5"), ("cuda:2", "cuda:5")),
        ("uuid", ("GPU-a1", "GPU-b2"), ("cuda:GPU-a1", "cuda:GPU-b2")),
        ("pci.bus_id", ("0:3B:00.0", "0:AF:00.0"), ("cuda:0:3B:00.0", "cuda:0:AF:00.0")),
        ("pstate", ("P0", "P0"), ("cuda:0", "cuda:1")),
    ],
)
def test_several_gpus_are_told_apart_by_a_column_or_by_their_times(read, field, ids, names):
    table = lines(
        f"memory.used [MiB], {field}, timestamp",
        f"{{mib}} MiB, {ids[0]}, 2026/03/04 10:00:0{{n}}.250",
        f"20 MiB, {ids[1]}, 2026/03/04 10:00:0{{n}}.254",
    )
    assert series(read(table)) == {names[0]: MIBS, names[1]: [20] * 3}


def test_sweep_that_a_restart_cut_short_does_not_swap_the_gpus(read):
    rows = [
        f"2026/03/04 10:00:{s:02}.25{gpu}, {gpu + 1} MiB" for s in range(20) for gpu in range(3)
    ]
    del rows[7:9]
    found = series(read("\n".join(["timestamp, memory.used [MiB]", *rows, ""])))
    assert found == {"cuda:0": [1] * 20, "cuda:1": [2] * 19, "cuda:2": [3] * 19}


def test_gpu_with_no_value_keeps_its_turn(read):
    cells = ("{mib} MiB", "[N/A]", "20 MiB")
    rows = (f"2026/03/04 10:00:0{{n}}.25{gpu}, {cell}" for gpu, cell in enumerate(cells))
    table = lines("timestamp, memory.used [MiB]", *rows)
    assert series(read(table)) == {"cuda:0": MIBS, "cuda:2": [20] * 3}


def test_one_gpu_at_uneven_times_is_one_series(read):
    rows = [f"2026/03/04 10:00:{s:02}.250, {s} MiB\n" for s in (1, 2, 40, 41)]
    assert series(read("timestamp, memory.used [MiB]\n" + "".join(rows))) == {
        "cuda:0": [1, 2, 40, 41]
    }


def test_sizes_that_alternate_with_no_times_need_the_users_word(read):
    table = lines("memory.used [MiB]", "{mib} MiB", "20 MiB")
    assert series(read.as_advised(table)) == {"cuda:0": MIBS, "cuda:1": [20] * 3}
    assert list(series(read(table, "--gpus 1"))) == ["cuda:0"]


@pytest.mark.parametrize(
    "table",
    [
        lines("", "memory.used [MiB]", "{mib} MiB", "990 MiB"),
        lines("name, memory.used [MiB]", "T4, {mib} MiB", "L4, 990 MiB"),
    ],
    ids=["headers", "models"],
)
def test_gpus_with_no_times_are_told_apart_by_what_repeats(read, table):
    assert series(read(table)) == {"cuda:0": MIBS, "cuda:1": [990] * 3}


def test_each_process_of_compute_apps_is_a_worker(read):
    table = lines("pid, process_name, used_gpu_memory [MiB]", "71, a, {mib} MiB", "72, b, 9 MiB")
    assert series(read(table), by="worker") == {"71": MIBS, "72": [9] * 3}
    assert list(series(read(table, "--worker w"), by="worker")) == ["w/71", "w/72"]


def chart(axis, cell, *names, value="{b}"):
    header = [axis, *(name + bound for name in names for bound in ("", "__MIN", "__MAX"))]
    row = [cell, *[value] * (len(header) - 1)]
    return lines(*('"' + '","'.join(cells) + '"' for cells in (header, row)))


@pytest.mark.parametrize(
    ("axis", "cell", "step", "micros"),
    [
        ("Step", "{n}", 2, None),
        ("trainer/global_step", "{n}", 2, None),
        ("Relative Time (Process)", "{n}.125", None, NO_DATE + 2_125_000),
        ("Wall Time", "177261840{n}.5", None, START + 2_500_000),
    ],
)
def test_wandb_chart_by_any_axis(read, axis, cell, step, micros):
    readings = read(chart(axis, cell, "a - _step", "a - system/gpu.1.memoryAllocatedBytes"))
    assert series(readings) == {"cuda:1": MIBS}
    assert (readings[2].run, readings[2].step, readings[2].at_micros) == ("a", step, micros)


def test_wandb_runs_and_gpus_are_series_and_the_peak_is_the_highest_in_a_row(read):
    names = [f"lr - {r} - system/gpu.{n}.memoryAllocatedBytes" for r, n in ("10", "11", "20")]
    table = chart("Step", "{n}", *names).split("\n")[0] + "\n1,5,4,6,7,7,7,,,\n2,,,,,,,8,8,8\n"
    assert [(r.run, r.allocator, r.step, r.held_bytes, r.peak_bytes) for r in read(table)] == [
        ("lr - 1", "cuda:0", 1, 5, 6),
        ("lr - 1", "cuda:1", 1, 7, 7),
        ("lr - 2", "cuda:0", 2, 8, 8),
    ]
    assert {r.run for r in read(table, "--run x")} == {"x/lr - 1", "x/lr - 2"}


def test_wandb_percentages_are_not_bytes_and_its_mb_is_mib(read):
    table = chart("Step", "{n}", "a - system/gpu.0.memoryAllocated", value="12.5")
    assert series(read.as_advised(table, "--limit 8000MiB")) == {
        "cuda:0": [pytest.approx(1000)] * 3
    }
    rss = chart("Step", "{n}", "a - system/proc.memory.rssMB", value="{mib}")
    assert series(read(rss)) == {"host": MIBS}


def test_mprof_has_children_and_no_reading_after_the_exit(read):
    log = lines(
        "CMDLINE python fit.py --step 1",
        "MEM {mib}.000000 177261840{n}.2500",
        "CHLD 0 7.500000 177261840{n}.2600",
        "FUNC fit.load 1.0000 1772618400.0000 2.0000 1772618401.0000 0",
    )
    readings = read(log + "MEM 0.000000 1772618403.2500\nMEM 1300.000000 17726")
    assert series(readings, by="worker") == {"0": MIBS, "CHLD 0": [7.5] * 3}
    assert readings[0].at_micros == START + 250_000


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        ("step,peak_bytes", "{n},{mib} MiB", {"host": MIBS}),
        ("step,peak_bytes\n,MiB", "{n},{mib}", {"host": MIBS}),
        ("iter;Memory (KiB)", "{n};2048", {"host": [2] * 3}),
        ("elapsed_s,rss_bytes,gpu1_mem_mib", "{n},{b},5", {"host": MIBS, "cuda:1": [5] * 3}),
        ("step,gpu,mem_mib", "{n},0,{mib}\n{n},1,5", {"cuda:0": MIBS, "cuda:1": [5] * 3}),
        ("index,step,mem_mib", "{n},{n},{mib}", {"host": MIBS}),
    ],
)
def test_names_and_cells_that_give_their_units_need_no_flags(read, header, row, expected):
    assert series(read(lines(header, row))) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["café", "€5"])
def test_names_keep_their_letters_in_every_encoding(read, encoding, name):
    assert read(f"step,peak_bytes,run\n1,2,{name}".encode(encoding))[0].run == name


def test_windows_1252_is_read_though_its_first_accent_comes_late(read):
    padding = "x" * 2000
    rows = [f"{n},2,{'plain' if n < 600 else 'café'},{padding}" for n in range(601)]
    table = "\n".join(["step,peak_bytes,run,note", *rows])
    assert read(table.encode("cp1252"))[-1].run == "café"


def test_total_that_memory_exceeds_is_not_advised_as_its_limit(read):
    table = "step,rss,heapTotal\n1,199163904,113213440\n2,209163904,123213440\n"
    first, _ = read.as_advised(table)
    assert (first.peak_bytes, first.limit_bytes) == (199163904, None)


def test_durations_need_no_memory(read):
    readings = read(lines("step,step_time_s", "{n},0.250"))
    assert [(r.allocator, r.duration_nanos) for r in readings] == [(None, 250_000_000)] * 3


@pytest.mark.parametrize(("header", "cell"), [("mem_mb", "3"), ("mem", "3 MB")])
def test_mb_in_a_file_means_what_the_user_says(read, header, cell):
    table = f"step,{header}\n1,{cell}\n"
    assert read.as_advised(table)[0].peak_bytes == 3 * MIB
    assert read(table, f"--column memory={header}:MB")[0].peak_bytes == 3_000_000


ADVISED = {
    "no header": lines("", "2026/03/04 10:00:0{n}.250, 80 %, 16000 MiB, {mib} MiB, 120.50 W"),
    "free before used": lines("", "15{n}00 MiB, {mib} MiB"),
    "no header and no units": lines("", "2026/03/04 10:00:0{n}.250, 8{n}, {mib}, 16000"),
    "one column": lines("", "{mib} MiB"),
    "no units": lines("timestamp,memory_used,memory_total", "177261840{n}.5, {mib}, 16000"),
    "seconds as timestamp": lines("timestamp,rss_mib", "{n}.5,{mib}"),
    "date beside time": lines("Date,Time,Memory Used", "04-03-2026,10:00:0{n},{mib}"),
    "hostile name": lines("t,it's $(mem) `x`", "{n},{mib}"),
    "unknown memory beside durations": lines("step,duration_ms,vram_now", "{n},5,{mib}"),
    "TensorBoard": lines("Wall time,Step,Value", "177261840{n}.5,{n},{mib}"),
    "log": lines("[I] go", "[I] 10:00:0{n} step {n}, loss is 0.5, GPU mem: {mib}MB, ok"),
    "log after JSON": lines('{"lr": 1}\n{"seed": 2}', "[I] rss: {mib} MiB"),
    "Python dicts": lines("", "{{'loss': 0.5, 'step': {n}}} then used {mib} MiB"),
}


@pytest.mark.parametrize("name", ADVISED)
def test_refusal_ends_with_a_command_that_reads_the_file(read, name):
    assert list(series(read.as_advised(ADVISED[name])).values()) == [MIBS]


def test_headerless_gpu_numbers_are_advised(read):
    table = lines("", "0, {mib} MiB", "1, 20 MiB")
    assert series(read.as_advised(table)) == {"cuda:0": MIBS, "cuda:1": [20] * 3}


def test_json_records_without_memory_are_left_out(read):
    train = '{{"time": 0.25, "data_time": 0.1, "memory": {mib}, "step": 1{n}}}'
    readings = read.as_advised(lines("", train, '{{"top1": 5, "time": 0.1, "step": {n}}}'))
    assert [(r.step, r.duration_nanos) for r in readings] == [(n, 250e6) for n in (10, 11, 12)]


def test_named_columns_of_a_wide_table_are_allocators_and_keep_no_strangers_limit(read):
    table = lines("t,a,b,mem_total_mib", "0:00:0{n},{mib},1,64")
    readings = read(table, "--column elapsed=t --column memory=a:MiB --column memory=3:GiB")
    assert series(readings) == {"a": MIBS, "b": [1024] * 3}
    assert (readings[-1].at_micros, readings[-1].limit_bytes) == (NO_DATE + 2 * 10**6, None)


def test_times_of_day_pass_midnight_and_have_no_date(read):
    readings = read("at,m\n23:59:59,1\n00:00:01,1\n", "--column time=at --column memory=m:B")
    assert [reading.at_micros - NO_DATE for reading in readings] == [0, 2 * 10**6]


@pytest.mark.parametrize(
    ("table", "flags", "reason"),
    [
        ("a,b\n1,2\n", "--column memory=c:MiB", r"no one column is called 'c'.*'a' \(1\), 'b'"),
        ("a,b\n1,2 MiB\n2,oops\n", "--column memory=b", "line 3: b 'oops' is not a number"),
        ("a,b\n1,2\n", "--column size=a", "must be ROLE=NAME"),
        ("a,b\n1,2\n", "--column memory=a:ms", "cannot be in ms"),
        ("a,b\n1,2\n", "--column memory=a:%", "percentage.*--limit"),
        ("step,gpu,mem_mib\n1,97,1\n2,97,1\n3,97,1\n4,3,1\n", "", "may not be a GPU's number"),
        ("Line #  Mem usage\n=====\n  10  1000.0 MiB  def fit():\n", "", "no series of sizes"),
        (json.dumps({"memory": {"values": {"1": 5}}}, indent=1), "", "None looks like a series"),
    ],
)
def test_refusal_names_its_cause(read, table, flags, reason):
    with pytest.raises(BadInputError, match=reason):
        read(table, flags)


def test_records_and_conventions_are_found_past_the_first_chunk(read):
    pad = "x" * 1000
    records = [{"step": n, "peak_bytes": 1, "note": pad} for n in range(1500)]
    readings = read(json.dumps([*records, {"step": 1500, "peak_bytes": 1, "held_bytes": 7}]))
    assert [r.step for r in readings] == list(range(1501))
    assert readings[-1].held_bytes == 7
    table = "step;peak_bytes;duration_ms;note\n" + f"1;1;1.234;{pad}\n" * 1500 + "2;1;2,5;\n"
    assert read(table)[0].duration_nanos == 1234 * 10**6


def test_content_past_a_limit_is_refused(read, monkeypatch):
    with pytest.raises(BadInputError, match="line 2 is longer than the limit"):
        read(gzip.compress(b"step,peak_bytes\n" + b"1" * 6 * MIB))
    monkeypatch.setattr(content, "MAX_FILE_BYTES", 2 * MIB)
    Path("bomb").write_bytes(gzip.compress(b"step,peak_bytes\n" + b"bad row\n" * MIB))
    with pytest.raises(BadInputError, match="more than the limit"):
        next(read_file(Path("bomb"), Labels("j")))


def test_advised_command_stores_the_readings_and_a_pipe_does_too(site):
    Path("it's.csv").write_text(ADVISED["no units"])
    refused = site.run("import", "it's.csv", "--job", "a b", "--run", "file", status=1)
    site.run("import", *shlex.split(refused.stderr.partition("stepwatch import")[2]))
    site.run("import", "/dev/stdin", "--job", "a b", "--run", "pipe", input=SMI)
    rows = site.sql("SELECT job, run, step, peak_bytes, limit_bytes FROM step_memory ORDER BY ALL")
    assert [tuple(row.values()) for row in rows] == [
        ("a b", run, None, mib * MIB, 16000 * MIB) for run in ("file", "pipe") for mib in MIBS
    ]
