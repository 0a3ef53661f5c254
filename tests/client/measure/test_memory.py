"""Each job is a fresh process, since the kernel's high-water mark lasts as long as one."""

import mmap
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import stepwatch
from stepwatch.client.measure import budget, pool
from stepwatch.client.measure.heap import HeapSampler
from stepwatch.client.measure.host import HostGauge
from tests.support.accelerators import GIB, install_torch
from tests.support.cgroup import write_tree
from tests.support.programs import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
MIB = 1 << 20
IMPORTS = "import mmap, os, resource, signal, sys, time, stepwatch\nMIB = 1 << 20\n"
HOST = """SELECT step, peak_bytes // 1048576, held_bytes // 1048576, method FROM step_memory
          WHERE allocator = 'host' ORDER BY started_at"""


@pytest.fixture
def start(launch):
    return lambda program: launch(IMPORTS + textwrap.dedent(program))


def finish(job):
    output, errors = job.communicate("\n")
    assert (job.returncode, errors) == (0, "")
    return output.split()


@pytest.mark.parametrize("reset_peaks", [None, True])
def test_peaks_are_exact_where_the_mark_allows_and_the_job_keeps_its_own(
    start, stored, reset_peaks
):
    job = start(f"""
        with stepwatch.init("job", reset_peaks={reset_peaks}) as run:
            for size in (600, 0, 0):
                with run.step():
                    b"x" * (size * MIB)
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])""")
    assert (int(finish(job)[0]) > 600 << 10) == (not reset_peaks)
    spike, _, calm = [row for row in stored(HOST) if row[0] is not None]
    assert (spike[1] - spike[2], spike[3]) == (pytest.approx(600, abs=5), "high_water_mark")
    assert calm[1] - calm[2] < 5
    assert (calm[3] == "high_water_mark") == bool(reset_peaks)


def test_spike_between_steps_is_a_sample_even_under_an_earlier_mark(start, stored):
    job = start("""
        with stepwatch.init("job") as run:
            for size, seconds in ((0, 0), (400, 0), (0, 0), (300, 0.6), (0, 0), (500, 0)):
                with run.step():
                    pass
                checkpoint = b"x" * (size * MIB)
                time.sleep(seconds)
                del checkpoint""")
    finish(job)
    rows = stored(HOST)
    base = rows[0][2]
    assert max(peak for step, peak, *_ in rows if step is not None) < base + 10
    for size in (400, 300, 500):
        assert pytest.approx(base + size, abs=10) in [row[1] for row in rows if row[0] is None]


def test_overlapping_step_does_not_erase_anothers_peak(start, stored):
    job = start("""
        with stepwatch.init("job", reset_peaks=True) as run, run.step(step=0):
            b"x" * (200 * MIB)
            with stepwatch.init("other", reset_peaks=True) as other, other.step(step=1):
                pass""")
    finish(job)
    peaks = {row[0]: row[1] for row in stored(HOST)}
    assert peaks[0] - peaks[1] > 180


def test_mapped_file_counts_for_neither_the_job_nor_its_child(start, stored, tmp_path):
    (tmp_path / "data.bin").write_bytes(b"1" * 300 * MIB)
    job = start("""
        file = open("data.bin", "rb")
        os.fsync(file.fileno())
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if (child := os.fork()) == 0:
            own = b"x" * (20 * MIB)
            data[:: 4096], time.sleep(60), os._exit(0)
        with stepwatch.init("job") as run:
            for n in range(300):
                with run.step():
                    data[n * MIB : (n + 1) * MIB : 4096], time.sleep(0.005)
        os.kill(child, 9)""")
    finish(job)
    peaks = dict(stored("SELECT allocator, max(peak_bytes) FROM step_memory GROUP BY ALL"))
    assert peaks["host"] < 60 * MIB
    assert 20 * MIB < peaks["children"] < 60 * MIB


@pytest.mark.parametrize("block", ["run.step()", "open(os.devnull)"], ids=["in a step", "no steps"])
def test_memory_is_seen_though_no_step_ends(start, stored, block):
    job = start(f"""
        with stepwatch.init("job") as run, {block}:
            kept = b"x" * (300 * MIB)
            input()""")
    wait_until(lambda: [row for row in stored(HOST) if row[0] is None and row[2] > 300])
    assert stored("FROM steps") == []
    finish(job)


@pytest.mark.parametrize(
    "growth", ["kept.append(b'x' * MIB)", "inherited[n * MIB : (n + 1) * MIB] = b'y' * MIB"]
)
def test_child_is_followed_as_it_allocates_or_copies_its_parents_pages(start, stored, growth):
    job = start(f"""
        inherited, kept = bytearray(b"x") * (200 * MIB), []
        if (child := os.fork()) == 0:
            for n in range(200):
                {growth}
                time.sleep(0.02)
            time.sleep(60), os._exit(0)
        with stepwatch.init("job") as run:
            os.set_blocking(0, False)
            while not sys.stdin.buffer.read():
                with run.step():
                    time.sleep(0.02)
        os.kill(child, 9)""")
    query = "SELECT held_bytes // 1048576 FROM step_memory WHERE allocator = 'children' ORDER BY 1"
    wait_until(lambda: [size for (size,) in stored(query) if size >= 200])
    finish(job)
    sizes = [size for (size,) in stored(query)]
    assert sizes[0] < 100 < 200 <= sizes[-1] < 230


@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_limit_is_the_level_at_which_an_rlimit_refuses(start, stored, kind):
    job = start(f"""
        with stepwatch.init("job") as run:
            time.sleep(1)
            resource.setrlimit(resource.{kind}, (1000 * MIB, 1000 * MIB))
            kept = []
            try:
                while True:
                    with run.step():
                        kept.append(b"x" * (10 * MIB))
            except MemoryError:
                kept.clear()""")
    finish(job)
    [(limit, reached)] = stored(
        """SELECT arg_min(limit_bytes, step), max(held_bytes) FROM step_memory
           WHERE allocator = 'host'"""
    )
    assert limit == pytest.approx(reached, abs=15 * MIB)


def test_without_proc_it_falls_back_and_says_so(tmp_path):
    gauge = HostGauge(str(tmp_path))
    before = gauge.read(may_reset=True)
    # Not from malloc, which may hand out pages that this process already holds.
    with mmap.mmap(-1, 100 * MIB, mmap.MAP_PRIVATE) as pages:
        pages.write(bytes(100 * MIB))
        after = gauge.read(may_reset=True)
    assert after.peak_bytes == after.held_bytes > before.held_bytes + 90 * MIB
    assert not after.is_exact


def test_heap_follows_malloc():
    before = HeapSampler().sample()
    kept = np.empty(50 * MIB, np.uint8)
    assert HeapSampler().sample() - before == pytest.approx(kept.nbytes, rel=0.1)


def test_budget_is_spent_by_cpu_time_and_not_by_waiting(monkeypatch):
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    fake = SimpleNamespace(monotonic=lambda: clock.wall, thread_time=lambda: clock.cpu)
    monkeypatch.setattr(budget, "time", fake)
    share = budget.Budget(0.01)
    share.spend(lambda: setattr(clock, "wall", 5.0))
    assert share.allows()
    share.spend(lambda: setattr(clock, "cpu", 0.12))
    clock.wall += 9
    assert not share.allows()
    clock.wall += 2
    assert share.allows()


V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
SWAP = "MemTotal: 1000 kB\nMemAvailable: 900 kB\nSwapTotal: 4 kB\nSwapFree: 3 kB\n"
TREES = {
    "the machine": ({"proc/self/cgroup": "0::/\n"}, (8 * GIB, 64 * GIB), 64 * GIB),
    "a pod that is fuller than its container": (
        {
            "proc/self/cgroup": "0::/pod/box\n",
            f"{V2}/pod/memory.max": "9000\n",
            f"{V2}/pod/memory.stat": "anon 7000\nfile 19\nshmem 900\nanon_thp 5\npagetables 100\n",
            f"{V2}/pod/box/memory.max": "4096\n",
            f"{V2}/pod/box/memory.stat": "anon 1000\n",
        },
        (8000, 9000),
        4096,
    ),
    "version 1, with the host's path": (
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/box\n0::/\n",
            f"{V1}/memory.limit_in_bytes": "4096\n",
            f"{V1}/memory.stat": "rss 1\ntotal_cache 3000\ntotal_rss 500\ntotal_shmem 20\n",
        },
        (520, 4096),
        4096,
    ),
    "no limit": (
        {"proc/self/cgroup": "0::/a\n", f"{V2}/a/memory.max": "max\n"},
        (8 * GIB, 64 * GIB),
        64 * GIB,
    ),
    "swap": (
        {
            "proc/meminfo": SWAP,
            "proc/self/cgroup": "0::/\n",
            f"{V2}/memory.max": 9000,
            f"{V2}/memory.stat": "anon 7000\n",
            f"{V2}/memory.swap.max": 1000,
            f"{V2}/memory.swap.current": 600,
        },
        (7600, 10_000),
        10_000,
    ),
}


@pytest.mark.parametrize(("files", "use", "least_limit"), TREES.values(), ids=TREES)
def test_pool_is_the_one_with_the_least_room(
    stored, tmp_path, monkeypatch, files, use, least_limit
):
    write_tree(tmp_path, files)
    monkeypatch.setattr(pool, "ROOT", str(tmp_path))
    shared = pool.Pool()
    assert (shared.read(), shared.least_limit_bytes) == (use, least_limit)
    with stepwatch.init("job") as run, run.step():
        pass
    query = "SELECT DISTINCT held_bytes, limit_bytes FROM step_memory WHERE allocator = 'pool'"
    assert stored(query) == [use]


def test_accelerator_is_stored_with_what_it_reserved(stored, monkeypatch):
    [card] = install_torch(monkeypatch.setitem)
    card.allocate(GIB)
    card.others_bytes = 10 * GIB
    with stepwatch.init("job") as run:
        for spike in (5, 2):
            with run.step(), run.operation("work"):
                card.spike(spike * GIB)
    assert sys.modules["torch"].cuda.max_memory_allocated() == 6 * GIB
    assert stored(
        """SELECT peak_bytes, held_bytes, reserved_bytes, limit_bytes, method FROM step_memory
           WHERE allocator = 'cuda:0' AND step IS NOT NULL ORDER BY step"""
    ) == [(peak * GIB, GIB, 6 * GIB, 70 * GIB, "high_water_mark") for peak in (6, 3)]
    assert stored("SELECT gpu_memory_used FROM operations") == [(GIB,), (GIB,)]


def test_broken_probe_costs_one_warning_and_no_step(stored, monkeypatch, caplog):
    [card] = install_torch(monkeypatch.setitem)
    card.allocate(GIB)
    with stepwatch.init("job") as run:
        for _ in range(3):
            with run.step():
                card.read_stats = lambda: 1 / 0
    assert stored("FROM step_memory WHERE allocator = 'cuda:0' AND step IS NOT NULL") == []
    assert stored("SELECT count(*) FROM steps") == [(3,)]
    assert len(caplog.records) == 1
