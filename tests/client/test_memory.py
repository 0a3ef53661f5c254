"""The GPU probes run against stand-ins that follow the frameworks' documented calls."""

import subprocess
import sys
from types import SimpleNamespace as Stub

import numpy as np
import pytest

import stepwatch
from stepwatch.client.memory.gauge import measure
from stepwatch.client.memory.heap import HeapSampler
from stepwatch.client.memory.host import HostGauge, find_limit_bytes
from stepwatch.client.memory.meter import Meter
from tests.support.programs import wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
MIB = 1 << 20
GPU = """SELECT allocator, peak_bytes, held_bytes, limit_bytes, method FROM step_memory
         WHERE allocator LIKE 'cuda%' ORDER BY step"""


@linux_only
def test_peak_holds_a_spike_inside_the_step_and_forgets_it_after(stored):
    with stepwatch.init("job") as run:
        for size in (200 * MIB, 0):
            with run.step():
                np.ones(size, np.uint8)
    [spike, calm] = stored(
        """SELECT peak_bytes - held_bytes, method, limit_bytes > peak_bytes FROM step_memory
           WHERE allocator = 'host' ORDER BY step"""
    )
    assert spike[0] > 180 * MIB > 20 * MIB > calm[0]
    assert spike[1:] == ("high_water_mark", True)


@linux_only
def test_resetting_can_be_turned_off(stored):
    np.ones(300 * MIB, np.uint8)
    mark = HostGauge().read()[0]
    with stepwatch.init("job", reset_peaks=False) as run, run.step():
        pass
    assert HostGauge().read()[0] >= mark
    [(peak, method)] = stored("SELECT peak_bytes, method FROM step_memory WHERE allocator = 'host'")
    assert (peak < mark - 200 * MIB, method) == (True, "before_and_after")


@linux_only
def test_overlapping_step_does_not_erase_anothers_peak():
    meter = Meter(reset_peaks=True)
    outer = meter.begin()
    np.ones(200 * MIB, np.uint8)
    inner = meter.end(meter.begin())[0]
    assert meter.end(outer)[0][1] - inner[1] > 180 * MIB


@linux_only
def test_step_left_open_by_a_closed_run_does_not_cost_later_runs_their_exact_peaks(stored):
    with stepwatch.init("job", run="first") as run:
        # As a Keras callback does when `fit` raises.
        abandoned = run.step()
        abandoned.__enter__()
        np.ones(200 * MIB, np.uint8)
    with stepwatch.init("job", run="second") as run, run.step():
        pass
    query = "SELECT run, method FROM step_memory WHERE allocator = 'host'"
    assert stored(query) == [("second", "high_water_mark")]


def test_without_proc_it_falls_back_and_says_so(tmp_path):
    gauge = HostGauge(tmp_path)
    assert not gauge.reset()
    before = gauge.read()
    kept = np.ones(100 * MIB, np.uint8)
    _, peak, held, limit, method = measure(gauge, before)
    assert limit > peak == held > before[1] + kept.nbytes * 0.9
    assert method == "before_and_after"


@linux_only
def test_heap_follows_malloc_and_a_slow_sample_is_paid_off_before_the_next(monkeypatch):
    before = HeapSampler().sample()
    kept = np.empty(50 * MIB, np.uint8)
    assert HeapSampler().sample() - before == pytest.approx(kept.nbytes, rel=0.1)
    clock = iter(range(0, 10**12, 12_000_000))
    monkeypatch.setattr("stepwatch.client.memory.heap.time", Stub(perf_counter_ns=clock.__next__))
    sampler = HeapSampler()
    assert [step for step in range(2500) if sampler.sample()] == [0, 1000, 2000]


@linux_only
def test_childs_memory_is_a_series_of_its_own(stored):
    program = f"kept = b'x' * {150 * MIB}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as child:
        child.stdout.readline()
        with stepwatch.init("job") as run:

            def sampled():
                with run.step():
                    return stored("SELECT held_bytes FROM step_memory WHERE allocator = 'children'")

            assert wait_until(sampled)[0][0] > 150 * MIB
        child.communicate(b"\n")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/memory.max": "4096\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/box\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096\n",
        },
    ],
)
def test_limit_is_the_tightest_cgroups(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert find_limit_bytes(tmp_path) == 4096


class Card:
    """Device 1 of two. The job never touches device 0."""

    peak = current = 10

    def use(self, spike, keep):
        self.peak = max(self.peak, self.current + spike)
        self.current += keep

    def reset(self, device):
        assert device in (1, "GPU:1")
        self.peak = self.current

    def counters(self, device):
        mine = device in (1, "GPU:1")
        return {"peak": self.peak * mine, "current": self.current * mine}


def torch_modules(card):
    cuda = Stub(
        is_initialized=lambda: True,
        device_count=lambda: 2,
        max_memory_allocated=lambda index: card.counters(index)["peak"],
        memory_stats_as_nested_dict=lambda index: {
            "allocated_bytes": {"all": card.counters(index)}
        },
        reset_peak_memory_stats=card.reset,
        get_device_properties=lambda index: Stub(total_memory=1000),
    )
    return {"torch": Stub(cuda=cuda)}


def tensorflow_modules(card):
    experimental = Stub(get_memory_info=card.counters, reset_memory_stats=card.reset)
    devices = [Stub(name="/device:GPU:1", memory_limit=1000)]
    return {
        "tensorflow": Stub(
            config=Stub(list_logical_devices=lambda _: "ab", experimental=experimental)
        ),
        "tensorflow.python.eager.context": Stub(context_safe=lambda: Stub(_initialized=True)),
        "tensorflow.python.client.device_lib": Stub(list_local_devices=lambda: devices),
    }


def jax_modules(card):
    def memory_stats():
        return {"peak_bytes_in_use": card.peak, "bytes_in_use": card.current, "bytes_limit": 1000}

    device = Stub(platform="gpu", local_hardware_id=1, memory_stats=memory_stats)
    return {
        "jax": Stub(local_devices=lambda: [device]),
        "jax._src.xla_bridge": Stub(backends_are_initialized=lambda: True),
    }


@pytest.mark.parametrize(
    ("modules", "second"),
    [
        (torch_modules, (65, 20, 1000, "high_water_mark")),
        (tensorflow_modules, (65, 20, 1000, "high_water_mark")),
        (jax_modules, (20, 20, 1000, "before_and_after")),
    ],
)
def test_accelerator_through_the_imported_framework(stored, monkeypatch, modules, second):
    card = Card()
    with monkeypatch.context() as patched, stepwatch.init("job") as run:
        for name, module in modules(card).items():
            patched.setitem(sys.modules, name, module)
        for spike in (500, 50):
            with run.step(), run.operation("work"):
                card.use(spike, keep=5)
    assert stored(GPU) == [("cuda:1", 510, 15, 1000, "high_water_mark"), ("cuda:1", *second)]
    assert stored("SELECT gpu_memory_used FROM operations ORDER BY step") == [(15,), (20,)]


def test_broken_probe_costs_one_warning_and_no_step(stored, monkeypatch, caplog):
    modules = torch_modules(Card())
    modules["torch"].cuda.memory_stats_as_nested_dict = lambda index: 1 / 0
    with monkeypatch.context() as patched, stepwatch.init("job") as run:
        patched.setitem(sys.modules, "torch", modules["torch"])
        for _ in range(3):
            with run.step():
                pass
    assert (stored(GPU), stored("SELECT count(*) FROM steps")) == ([], [(3,)])
    assert len(caplog.records) == 1
