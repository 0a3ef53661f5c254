import re

import pytest

from stepwatch.errors import BadInputError
from tests.support.programs import ROOT

MIB = 2**20
MMENGINE = (
    "2026/03/04 10:0{n}:00 - mmengine - INFO - Epoch(train)  [{n}][ 50/50]  lr: 1.0e-03  "
    "eta: 0:10:00  time: 0.2500  data_time: 0.0100  memory: 100{n}  loss: 1.5\n"
    "2026/03/04 10:0{n}:30 - mmengine - INFO - Epoch(val) [{n}][5/5]  time: 0.1  memory: 300\n"
)
MMENGINE_CONSOLE = (
    "03/04 10:0{n}:00 - mmengine - \x1b[4m\x1b[97mINFO\x1b[0m - Iter(train) [  {step}/9000]  "
    "eta: 0:10:00  time: 0.2500  data_time: 0.0100  memory: 100{n}  loss: 1.5\n"
)
MMCV = (
    "2026-03-04 10:0{n}:00,120 - mmdet - INFO - Epoch [{n}][50/50]\tlr: 1.0e-03, eta: 0:10:00, "
    "time: 0.250, data_time: 0.010, memory: 100{n}, loss: 1.5\n"
)
DETECTRON2 = (
    "\x1b[32m[03/04 10:0{n}:00 d2.utils.events]: \x1b[0m eta: 0:10:00  iter: {step}  "
    "total_loss: 1.5    time: 0.2500  last_time: 0.3  data_time: 0.01  max_mem: 100{n}M\n"
)
NANOGPT = "step {step}: train loss 4.2\niter {step}: loss 1.5000, time 250.00ms, mfu 3.10%\n"
MODDED = (
    "step:{step}/150 train_time:{total}ms step_avg:1.00ms\n"
    "step:{step}/150 val_loss:3.2 train_time:{total}ms step_avg:1.00ms\n"
)


def documented_flags(heading):
    page = (ROOT / "docs/step-tables.md").read_text()
    section = page.partition(f"### {heading}\n")[2]
    return re.search(r"stepwatch import \S+ (.*?)```", section, re.DOTALL)[1].replace("\\\n", "")


@pytest.mark.parametrize(
    ("heading", "template"),
    [
        ("mmengine and mmcv", MMENGINE),
        ("mmengine and mmcv", MMENGINE_CONSOLE),
        ("mmengine and mmcv", MMCV),
        ("detectron2", DETECTRON2),
        ("nanoGPT", NANOGPT),
        ("modded-nanogpt", MODDED),
    ],
    ids=lambda value: value[:20],
)
def test_documented_pattern_reads_its_log_and_is_the_advised_one(read, heading, template):
    rows = (template.format(n=n, step=n * 50, total=n * 12_500) for n in (1, 2, 3))
    log = b"[setup] \xff\x81 \x01\n 10%|\xe2\x96\x88 |\r 20%|\r" + "".join(rows).encode()
    readings = read(log, documented_flags(heading))
    # One total alone does not tell a step's time.
    durations = [None if template is MODDED else 250_000_000, 250_000_000, 250_000_000]
    has_memory = "mem" in template
    assert [(r.step, r.duration_nanos, r.allocator, r.peak_bytes) for r in readings] == [
        (n * 50, nanos, *(("cuda:0", (1000 + n) * MIB) if has_memory else (None, None)))
        for n, nanos in enumerate(durations, start=1)
    ]
    assert [r._replace(job="demo") for r in read.as_advised(log)] == readings


def test_unit_may_be_a_group(read):
    pattern = r"--pattern 'used (?P<memory>\S+) (?P<memory_unit>\w+)'"
    readings = read("used 1.5 GiB\nnothing\nused 1600 MiB\n", pattern)
    assert [(r.line, r.peak_bytes / MIB) for r in readings] == [(1, 1536), (3, 1600)]


def test_total_that_was_reset_gives_no_duration(read):
    pattern = r"--pattern '(?P<step>\d+) (?P<total_duration_s>\d+)'"
    durations = [r.duration_nanos for r in read("1 9\n2 1\n4 7\n", pattern)]
    assert durations == [9 * 10**9, None, 3 * 10**9]


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("(", "not a regular expression"),
        (r"(?P<step>\d+)", "needs a group for memory or a duration"),
        (r"(?P<size>\d+)", "group 'size' must be one of"),
        (r"(?P<memory>\d+)", "line 1: memory '5' has no unit.*memory_mib"),
        (r"rss (?P<memory_mib>\d+)", "no line has a reading.*'used 5'"),
    ],
)
def test_bad_pattern_is_refused_with_its_cause(read, pattern, reason):
    with pytest.raises(BadInputError, match=reason):
        read("used 5\n", f"--pattern '{pattern}'")
