import ctypes
import itertools
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace
from uuid import UUID

import pytest

import stepwatch
from stepwatch.client.measure import cards, cpu, utilization
from stepwatch.client.measure.cpu import CpuUse, is_other_rank
from stepwatch.client.measure.utilization import UtilizationMeter
from tests.support.accelerators import GIB, install_torch
from tests.support.programs import wait_until

# For each line, it burns that many seconds of processor time, and says so.
BURNER = """
import sys, time
print(flush=True)
for line in sys.stdin:
    until = time.process_time() + float(line)
    while time.process_time() < until:
        pass
    print(flush=True)"""


@pytest.fixture
def start_burner():
    with ExitStack() as started:

        def start(**env):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            child = subprocess.Popen([sys.executable, "-c", BURNER], env=os.environ | env, **pipes)
            started.enter_context(child).stdout.readline()
            return child

        yield start


def burn(child, seconds):
    child.stdin.write(f"{seconds}\n".encode())
    child.stdout.readline()


@pytest.fixture
def seconds_apart(monkeypatch):
    """Readings are one second apart, so that a percent is a hundredth of a second of work."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(cpu, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def read(use):
        clock.now += 1
        return use.read()

    return read


def test_children_count_once_whether_they_live_end_or_were_never_seen(start_burner, seconds_apart):
    child = start_burner()
    burn(child, 0.4)
    use = CpuUse(os.getpid())
    burn(child, 0.4)
    assert seconds_apart(use) == pytest.approx(40, abs=12)
    burn(child, 0.3)
    child.communicate()
    assert seconds_apart(use) == pytest.approx(30, abs=12)
    unseen = start_burner()
    burn(unseen, 0.4)
    unseen.communicate()
    assert 35 < seconds_apart(use) < 70
    assert seconds_apart(use) == pytest.approx(0, abs=12)


def test_another_process_is_measured_until_it_is_gone(start_burner, seconds_apart):
    measured, other = start_burner(), start_burner()
    use = CpuUse(measured.pid)
    burn(measured, 0.2)
    burn(other, 0.3)
    assert seconds_apart(use) == pytest.approx(20, abs=4)
    assert use.read() is None
    measured.communicate()
    assert seconds_apart(use) is None


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are told by /proc")
def test_ranks_that_this_one_started_are_not_its_load(start_burner, seconds_apart):
    use = CpuUse(os.getpid(), is_other_rank)
    rank = start_burner(LOCAL_RANK="1")
    for _ in range(2):
        burn(rank, 0.3)
        assert seconds_apart(use) < 15
    rank.communicate()
    assert seconds_apart(use) < 15


def test_short_job_reports_when_it_ends(stored):
    with stepwatch.init("job"):
        until = time.process_time() + 0.5
        while time.process_time() < until:
            pass
    assert stored("SELECT DISTINCT device, percent BETWEEN 2 AND 150 FROM utilization") == [
        ("cpu", True)
    ]


class NVMLError(Exception):
    pass


class Nvml:
    """pynvml on a machine of four cards. The last is cut into MIG slices."""

    NVMLError = NVMLError

    def __init__(self):
        self.is_started = False
        self.cards = [
            SimpleNamespace(uuid=UUID(int=(n + 1) << 120), model=model, busy=busy, pids=[])
            for n, (model, busy) in enumerate(
                [
                    ("NVIDIA T4", itertools.repeat(5)),
                    ("NVIDIA L4", itertools.repeat(90)),
                    ("NVIDIA H100", itertools.cycle([0, 100])),
                    ("NVIDIA A100", None),
                ]
            )
        ]

    def nvmlInit(self):
        self.is_started = True

    def nvmlDeviceGetCount(self):
        assert self.is_started
        return len(self.cards)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.cards[index]

    def nvmlDeviceGetHandleByUUID(self, uuid):
        assert self.is_started
        for card in self.cards:
            if uuid == f"GPU-{card.uuid}".encode():
                return card
        raise NVMLError("Not Found")

    def nvmlDeviceGetUUID(self, handle):
        return f"GPU-{handle.uuid}"

    def nvmlDeviceGetName(self, handle):
        return handle.model

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        if handle.busy is None:
            raise NVMLError("Insufficient Permissions")
        return [SimpleNamespace(pid=pid, usedGpuMemory=GIB) for pid in handle.pids]

    def nvmlDeviceGetUtilizationRates(self, handle):
        if handle.busy is None:
            raise NVMLError("Not Supported")
        return SimpleNamespace(gpu=next(handle.busy), memory=1)


class Driver:
    """libcuda, in a process that sees the given cards. It has no function that starts CUDA."""

    def __init__(self, visible):
        self.visible = visible

    def cuDeviceGet(self, device, ordinal):
        ctypes.cast(device, ctypes.POINTER(ctypes.c_int))[0] = ordinal
        return 0 if ordinal < len(self.visible) else 101

    def cuDeviceGetName(self, name, size, device):
        name.value = self.visible[device.value].model.encode()
        return 0

    def cuDeviceGetUuid_v2(self, uuid, device):
        uuid.raw = self.visible[device.value].uuid.bytes
        return 0


@pytest.fixture
def nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", nvml := Nvml())
    monkeypatch.setattr(utilization, "LOOK_SECONDS", 0.01)
    cards.load_nvml.cache_clear()
    yield nvml
    cards.load_nvml.cache_clear()


def show_cuda(monkeypatch, *visible):
    library = SimpleNamespace(**vars(ctypes) | {"CDLL": lambda name, mode: Driver(visible)})
    monkeypatch.setattr(cards, "ctypes", library)


def measure(**arguments):
    """The model, and the last reading of each card."""
    records = []
    earlier = set(threading.enumerate())
    meter = UtilizationMeter(records.append, **arguments)
    meter.close()
    wait_until(lambda: earlier.issuperset(threading.enumerate()))
    found = {device: percent for record in records for device, percent in record.percents.items()}
    found.pop("cpu", None)
    return meter.gpu_model, found


def test_only_the_used_card_is_stored_and_by_cudas_number(stored, nvml, monkeypatch):
    show_cuda(monkeypatch, nvml.cards[2], nvml.cards[0], nvml.cards[1])
    monkeypatch.setattr(utilization, "REPORT_SECONDS", 0.05)
    used = install_torch(monkeypatch.setitem, count=3)[2]
    with stepwatch.init("job") as run:
        with run.step():
            used.allocate(GIB)
        wait_until(lambda: len(stored("FROM utilization WHERE device <> 'cpu'")) > 1)
    assert stored("SELECT DISTINCT device, percent FROM utilization WHERE device <> 'cpu'") == [
        ("cuda:2", 90)
    ]
    assert stored("SELECT gpu_model FROM workers") == [("NVIDIA L4",)]


def test_reading_is_the_mean_of_the_looks(nvml, monkeypatch):
    show_cuda(monkeypatch, nvml.cards[2])
    records, looks = [], []
    meter = UtilizationMeter(records.append, list_allocators=lambda: looks.append(1) or ["cuda:0"])
    wait_until(lambda: len(looks) > 10)
    meter.close()
    [percent, *_] = wait_until(
        lambda: [record.percents["cuda:0"] for record in records if "cuda:0" in record.percents]
    )
    assert percent == pytest.approx(50, abs=5)


def test_job_that_uses_no_card_starts_no_nvml(nvml):
    assert measure(list_allocators=lambda: ["host", "heap", "tpu:0"]) == ("", {})
    assert not nvml.is_started


def test_two_frameworks_on_a_card_and_two_models(nvml, monkeypatch):
    show_cuda(monkeypatch, *nvml.cards)
    assert measure(list_allocators=lambda: ["cuda:0", "cuda:0/jax", "cuda:1"]) == (
        "NVIDIA L4, NVIDIA T4",
        {"cuda:0": 5, "cuda:1": 90},
    )


def test_mig_slice_has_a_model_and_no_reading(nvml, monkeypatch, caplog):
    piece = SimpleNamespace(uuid=UUID(int=9), model="NVIDIA A100 MIG 1g.5gb")
    for visible in (piece, nvml.cards[3]):
        show_cuda(monkeypatch, visible)
        assert measure(list_allocators=lambda: ["cuda:0"]) == (visible.model, {})
    assert not caplog.records


def test_model_needs_no_nvidia_ml_py(nvml, monkeypatch, caplog):
    show_cuda(monkeypatch, nvml.cards[0])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert measure(list_allocators=lambda: ["cuda:0"]) == ("NVIDIA T4", {})
    assert not caplog.records


@pytest.mark.parametrize(
    ("visible", "device"), [(None, "cuda:1"), ("1", "cuda:0"), ("GPU-03,GPU-01,GPU-02", "cuda:2")]
)
def test_cards_of_another_process(nvml, start_burner, visible, device):
    child = start_burner(**({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    nvml.cards[0].pids, nvml.cards[1].pids = [os.getpid()], [child.pid]
    assert measure(pid=child.pid) == ("NVIDIA L4", {device: 90})
