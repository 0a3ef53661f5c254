"""Real leaking processes diagnose themselves, with nothing but `init` and `step`."""

import math
import subprocess
import textwrap

import httpx
import numpy as np
import pytest

from stepwatch.client.diagnose.sites import Keeper, Window, choose_sites
from stepwatch.client.diagnose.trigger import Point, Trend
from stepwatch.wire.frames import Frame
from stepwatch.wire.v1.payload_pb2 import SITE_KIND_ALLOCATES, SITE_KIND_UNEXPLAINED
from tests.support.programs import torch_python, wait_until

KIB, MIB = 1 << 10, 1 << 20
# It takes steps until its input closes, and then says whether anything was left switched on.
LOOP = """
import os, select, sys, threading, time, stepwatch
with stepwatch.init("job", **globals().get("options", {})) as run:
    while not select.select([0], [], [], 0.01)[0]:
        with run.step():
            step()
    time.sleep(0.3)
    with run.step():
        pass
print(sys.gettrace(), sys.getprofile(), threading.getprofile())
"""
PROBE = """
import collections, numpy as np
class Probe:
    def __init__(self):
        self.outputs, self.losses = [], []
        self.replay = collections.deque([np.ones(1 << 17) for _ in range(60)], maxlen=60)
    def remember(self, out):
        self.outputs.append(out[:1])
probe = Probe()
def step():
    out = np.ones(1 << 15)
    probe.replay.append(np.ones(1 << 17))
    probe.losses.append(float(out.sum()))
    probe.remember(out)
"""
RATED = """SELECT kind, code, holder, bytes_per_step, contents FROM memory_sites
           WHERE bytes_per_step > 0 AND kind <> 'unexplained'
           QUALIFY reported_at = min(reported_at) OVER () ORDER BY kind DESC"""


def diagnose(job, stored, query=RATED):
    rows = wait_until(lambda: job.poll() is not None or stored(query), 90)
    output, errors = job.communicate("")
    assert (job.returncode, errors) == (0, "")
    return rows, output


def test_both_lines_are_found_beside_decoys_and_nothing_stays_switched_on(launch, stored):
    [keeps, allocates], output = diagnose(launch(PROBE + LOOP), stored)
    rate = pytest.approx(256 * KIB, rel=0.25)
    assert keeps[:4] == ("keeps", "self.outputs.append(out[:1])", "Probe.outputs", rate)
    assert keeps[4].startswith("a list of ")
    assert allocates[:4] == ("allocates", "out = np.ones(1 << 15)", "Probe.outputs", rate)
    assert output == "None None None\n"


def test_without_memray_or_source_text_the_keeping_line_is_still_found(launch, stored):
    before = "import os, sys; sys.modules['memray'] = None\n"
    before += "os.environ['STEPWATCH_DEBUG_SOURCE_TEXT'] = 'false'\n"
    [keeps], _ = diagnose(launch(before + PROBE + LOOP), stored)
    assert keeps[:3] == ("keeps", None, "Probe.outputs")
    assert stored("SELECT DISTINCT line, stack[-1].code FROM memory_sites WHERE line > 0") == [
        (10, "")
    ]


def test_native_library_is_named_by_the_line_that_calls_it(launch, stored):
    program = """
        import sqlite3
        db = sqlite3.connect(":memory:")
        db.execute("CREATE TABLE seen (x)")
        def step():
            db.execute("INSERT INTO seen VALUES (zeroblob(200000))")"""
    [site], _ = diagnose(launch(textwrap.dedent(program) + LOOP), stored)
    assert (site[0], site[1][:23], site[2]) == ("allocates", 'db.execute("INSERT INTO', None)


def test_forked_worker_reports_under_its_parent(launch, stored):
    program = """
        import multiprocessing
        def load(pipe):
            cache = []
            while pipe.recv():
                cache.append(b"x" * int(3e5))
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=load, args=[theirs], daemon=True)
        def step():
            child.pid or child.start()
            ours.send(True)"""
    query = "SELECT worker, allocator, code FROM memory_sites WHERE line > 0 AND bytes_per_step > 0"
    rows, _ = diagnose(launch(textwrap.dedent(program) + LOOP), stored, query)
    assert rows[0] == ("0", "children", 'cache.append(b"x" * int(3e5))')


@pytest.mark.parametrize(
    "before",
    ["options = {'diagnose': False}", "import sys; sys.settrace(tracer := lambda *_: None)"],
    ids=["turned off", "under a debugger"],
)
def test_it_does_not_look(launch, stored, before):
    job = launch(before + PROBE + LOOP)
    wait_until(lambda: stored("FROM steps WHERE step = 1400"), 90)
    assert job.communicate("")[0].startswith("<function" if "settrace" in before else "None")
    assert stored("FROM memory_sites") == []


def test_jobs_own_memray_starts_even_while_we_track(launch, stored, tmp_path):
    own = """
        def step(leak=step):
            leak()
            if threading.getprofile() and "memray" not in sys.modules:
                import memray
                with memray.Tracker("own.bin"):
                    leak()"""
    diagnose(launch(PROBE + textwrap.dedent(own) + LOOP), stored)
    assert (tmp_path / "own.bin").stat().st_size


def test_job_that_dies_too_near_its_limit_to_look_names_its_largest_holder(
    launch, stored, pipeline
):
    job = launch("""
        import psutil, resource, time, stepwatch
        batches = []
        with stepwatch.init("job") as run:
            time.sleep(1)
            limit = psutil.Process().memory_info().vms + (90 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            while True:
                with run.step():
                    batches.append(b"x" * int(2e5))
                time.sleep(0.01)""")
    assert job.communicate()[1].endswith("MemoryError\n")
    [(holder, size, rate)] = stored("SELECT holder, bytes, bytes_per_step FROM memory_sites")
    assert (holder.endswith("batches"), size > 60 * MIB, rate) == (True, True, None)
    pipeline.evaluate()
    summary = pipeline.value("SELECT summary FROM alerts WHERE rule = 'worker_died'")
    assert "The largest holder was `" in summary


@pytest.mark.long
def test_pytorch_hook_is_named_in_the_alert_show_and_the_run_page(site):
    program = """
        import torch
        torch.set_num_threads(1)
        model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Tanh())
        class Probe:
            def hook(self, module, inputs, out):
                self.outputs.append(out.detach())
        probe = Probe()
        probe.outputs = []
        model[1].register_forward_hook(probe.hook)
        def step():
            model(torch.randn(128, 64)).square().mean().backward()"""
    server = site.start(env={"STEPWATCH_ALERT_SECONDS": "0.5"})
    env = {"STEPWATCH_URL": server.url, "STEPWATCH_RUN": "r"}
    job = site.job(textwrap.dedent(program) + LOOP, torch_python(), env, stdin=subprocess.PIPE)
    [alert] = wait_until(lambda: server.rows("FROM alerts WHERE cause_line > 0"), 120)
    job.communicate("")
    assert (alert["cause_line"], alert["cause_holder"]) == (7, "Probe.outputs")
    assert ".py:7 `self.outputs.append(out.detach())` keeps 2" in alert["summary"]
    assert "KiB a step in `Probe.outputs`, a list of " in alert["summary"]
    shown = site.run("show", "r", "--url", server.url, env={"COLUMNS": "400"}).stdout
    page = httpx.get(f"{server.url}/run?job=job&run=r", trust_env=False).text
    for text, stack in ((shown, "Its stack"), (page, "in hook")):
        for words in ("self.outputs.append(out.detach())", "Probe.outputs", stack):
            assert words in text


SECONDS = np.arange(0, 30, 0.1)


@pytest.mark.parametrize(
    ("mib", "rate"),
    [
        (2 * SECONDS + 30 * (SECONDS % 1), 2),
        (20 * (SECONDS // 4), 5),
        (0.1 * SECONDS, None),
        (300 * (SECONDS > 12), None),
        (300 * (1 - np.exp(-SECONDS / 4)), None),
        (100 * (SECONDS % 3), None),
    ],
    ids=["under garbage", "in jumps", "tiny", "one jump", "a cache", "garbage"],
)
def test_trigger(mib, rate):
    trend = Trend()
    for seconds, size in zip(SECONDS, mib, strict=True):
        trend.add(Point(seconds, int(seconds * 10), int((500 + size) * MIB)))
    rise = trend.find_rise(math.inf)
    assert (rise and rise.bytes_per_second / MIB) == (rate and pytest.approx(rate, rel=0.3))


@pytest.mark.parametrize(
    ("room_mib", "steps", "is_found"), [(500, 10, True), (5000, 10, False), (500, 0, False)]
)
def test_young_rise_counts_only_if_steps_are_taking_it_to_the_limit(room_mib, steps, is_found):
    trend = Trend()
    for seconds in SECONDS[:30]:
        trend.add(Point(seconds, int(seconds * steps), int((500 + 20 * seconds) * MIB)))
    assert bool(trend.find_rise(room_mib * MIB)) == is_found


def line(number):
    return (Frame("train.py", number, "step"),)


def windows(**rates):
    """Each line leaves that much a step, and line 9 the last step's gradients."""
    return [
        Window(n, {line(9): (3000, 4)} | {line(int(k[1])): (n * r, n) for k, r in rates.items()})
        for n in (20, 40)
    ]


@pytest.mark.parametrize(
    ("keepers", "turnover", "seen", "blamed"),
    [
        ([], [], windows(l1=100), [1]),
        ([], [900], windows(l1=100, l2=900), [1]),
        ([], [100], windows(l2=100), []),
        ([], [], windows(l1=100, l2=110), []),
        ([], [], windows(l1=10), []),
        ([], [], windows(), []),
        ([Keeper("kept", "", 1, 100, line(1))], [100], windows(l1=100, l2=100), [1]),
    ],
)
def test_line_gets_a_rate_only_if_nothing_else_could_be_the_growth(keepers, turnover, seen, blamed):
    sites = choose_sites(100, keepers, turnover, seen)
    rated = [s.stack[-1].line for s in sites if s.kind == SITE_KIND_ALLOCATES and s.rate]
    assert rated == blamed
    assert any(site.kind == SITE_KIND_UNEXPLAINED for site in sites) == (not blamed)
