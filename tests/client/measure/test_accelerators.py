import os
import random
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest

from stepwatch.client.measure.accelerators import FINDERS, torch_limit
from stepwatch.client.measure.gauge import Level
from tests.support.accelerators import GIB, Card, install_jax, install_tensorflow, install_torch
from tests.support.programs import ROOT, torch_python


@pytest.fixture
def setitem(monkeypatch):
    """Hides any real framework that another test has imported."""
    for name in ("torch", "jax", "tensorflow"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return monkeypatch.setitem


@pytest.fixture
def card(setitem):
    [card] = install_torch(setitem)
    card.allocate(10 * GIB)
    return card


@pytest.fixture
def cuda(card):
    return sys.modules["torch"].cuda


def find(known=None):
    known, found = set() if known is None else known, {}
    for finder in FINDERS:
        for gauge in finder(known):
            known.add(gauge.allocator)
            found[gauge.allocator] = gauge
    return found


def read_peak(gauge, may_reset=False):
    level = gauge.read(may_reset)
    return level.peak_bytes / GIB, level.is_exact


def run_program(python, source):
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'services'}{os.pathsep}{ROOT}"}
    command = [python, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_finders_import_no_framework():
    source = """
        import sys
        from stepwatch.client.measure.accelerators import FINDERS
        assert not [gauge for finder in FINDERS for gauge in finder(set())]
        assert not {"torch", "jax", "tensorflow", "numpy"} & set(sys.modules)
    """
    run_program(sys.executable, source)


def test_framework_is_left_alone_until_its_import_ends(card):
    torch = sys.modules["torch"]
    torch.__spec__ = SimpleNamespace(_initializing=True)
    assert not find()
    torch.__spec__._initializing = False
    assert list(find()) == ["cuda:0"]


def test_torch_is_left_alone_until_it_has_started(cuda):
    cuda.is_initialized = lambda: False
    assert not find()


@pytest.mark.parametrize("kind", ["cuda", "xpu", "npu"])
def test_only_used_devices_are_touched_and_each_is_found_once(setitem, kind):
    cards, known = install_torch(setitem, count=3, kind=kind), set()
    cards[1].allocate(GIB)
    assert find(known)[f"{kind}:1"].read(False) == Level(GIB, GIB, True, 80 * GIB, GIB)
    assert [(card.driver_calls, card.resets) for card in cards[::2]] == [(0, 0), (0, 0)]
    cards[2].spike(GIB)
    assert list(find(known)) == [f"{kind}:2"]


def test_torch_peaks_are_exact_below_the_jobs_own(card, cuda):
    card.spike(50 * GIB)
    gauge = find()["cuda:0"]
    for size in (5, 3, 0):
        card.spike(size * GIB)
        assert read_peak(gauge) == (10 + size, True)
    assert cuda.max_memory_allocated() == 60 * GIB


def test_job_and_gauge_each_see_what_they_would_alone(card, cuda):
    alone, choices = Card(), random.Random(0)
    alone.allocate(10 * GIB)
    gauge, most = find()["cuda:0"], 10
    for _ in range(2000):
        match choices.choice(["spike", "spike", "empty", "reset", "read", "reopen"]):
            case "spike":
                size = choices.randrange(60)
                card.spike(size * GIB)
                alone.spike(size * GIB)
                most = max(most, 10 + size)
            case "empty":
                card.empty_cache()
                alone.empty_cache()
            case "reset":
                cuda.reset_peak_memory_stats()
                alone.reset_peaks()
            case "read":
                assert read_peak(gauge) == (most, True)
                most = 10
            case "reopen":
                gauge.close()
                gauge, most = find()["cuda:0"], 10
        assert sys.modules["torch"]._C._cuda_memoryStats(0) == alone.read_stats()


def test_job_keeps_its_peak_and_its_resets_after_close(card, cuda):
    gauge = find()["cuda:0"]
    card.spike(5 * GIB)
    gauge.read(False)
    gauge.close()
    assert cuda.max_memory_allocated() == 15 * GIB
    card.spike(GIB)
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == 10 * GIB


def test_job_never_sees_our_reset_from_another_thread(card, cuda):
    seen, threads, reset = [], [], card.reset_peaks
    gauge = find()["cuda:0"]

    def reset_while_job_reads():
        reset()
        threads.append(threading.Thread(target=lambda: seen.append(cuda.max_memory_allocated())))
        threads[0].start()
        threads[0].join(0.2)

    card.reset_peaks = reset_while_job_reads
    card.spike(5 * GIB)
    gauge.read(False)
    threads[0].join()
    assert seen == [15 * GIB]


def test_job_that_allows_resets_sees_them(card, cuda):
    card.spike(20 * GIB)
    gauge = find()["cuda:0"]
    card.spike(5 * GIB)
    assert read_peak(gauge, may_reset=True) == (15, True)
    assert cuda.max_memory_allocated() == 10 * GIB


@pytest.mark.parametrize("build", [{"kind": "npu"}, {"backend": "cudaMallocAsync"}])
def test_backend_that_cannot_be_hooked_is_reset_only_when_allowed(setitem, build):
    [card] = install_torch(setitem, **build)
    card.allocate(GIB)
    [gauge] = find().values()
    card.spike(5 * GIB)
    assert read_peak(gauge) == (6, True)
    card.spike(3 * GIB)
    assert read_peak(gauge) == (1, False)
    assert card.resets == 0
    card.reset_peaks()
    card.spike(2 * GIB)
    assert read_peak(gauge, may_reset=True) == (3, False)
    card.spike(2 * GIB)
    assert read_peak(gauge, may_reset=True) == (3, True)


@pytest.mark.parametrize(
    ("others", "fraction", "reserved", "split", "peak", "limit"),
    [
        pytest.param(30, 1.0, 20, 0, 20, 50, id="shared card"),
        pytest.param(1, 0.5, 20, 0, 20, 40, id="fraction"),
        pytest.param(1, 0.1, 20, 0, 20, 20, id="fraction below what was reached"),
        pytest.param(1, 1.0, 79, 0, 40, 79, id="whole card cached"),
        pytest.param(1, 1.0, 79, 28, 40, 79, id="split blocks that each step fills"),
        pytest.param(1, 1.0, 79, 67, 53, 55, id="split blocks left over at the peak"),
    ],
)
def test_limit_is_what_could_be_allocated(card, others, fraction, reserved, split, peak, limit):
    card.others_bytes, card.fraction = others * GIB, fraction
    gauge = find()["cuda:0"]
    card.spike((peak - 10) * GIB)
    card.reserve(reserved * GIB, split * GIB)
    assert gauge.read(False) == Level(10 * GIB, peak * GIB, True, limit * GIB, reserved * GIB)
    if fraction > 0.1:
        assert gauge.read(False).limit_bytes == limit * GIB, "the same between steps"


def test_old_peak_stops_excusing_split_blocks_once_the_allocator_runs_out(card):
    card.spike(65 * GIB)
    gauge = find()["cuda:0"]
    card.allocate(40 * GIB)
    card.reserve(80 * GIB, 25 * GIB)
    assert gauge.read(False).limit_bytes == 80 * GIB
    card.retries += 1
    assert gauge.read(False).limit_bytes == 55 * GIB


def test_driver_is_asked_once_a_second(card, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(torch_limit, "time", clock)
    gauge = find()["cuda:0"]
    gauge.read(False)
    card.others_bytes = 30 * GIB
    assert gauge.read(False).limit_bytes == 80 * GIB
    clock.monotonic = lambda: 1.0
    assert gauge.read(False).limit_bytes == 50 * GIB
    assert card.driver_calls == 2


def test_card_is_only_asked_in_the_mode_that_spares_a_graph_capture(setitem, monkeypatch):
    [card] = install_torch(setitem, backend="cudaMallocAsync")
    card.allocate(GIB)
    thread, modes = SimpleNamespace(mode=0), {}

    def exchange(pointer):
        thread.mode, pointer[0] = pointer[0], thread.mode
        return 0

    def record(call):
        return lambda: modes.setdefault(call.__name__, set()).add(thread.mode) or call()

    for call in (card.read_stats, card.reset_peaks, card.read_free_and_total):
        setattr(card, call.__name__, record(call))
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange)
    monkeypatch.setattr("ctypes.PyDLL", lambda name: driver)
    sys.modules["torch"].version = SimpleNamespace(hip=None)
    find()["cuda:0"].read(True)
    assert modes == {"read_stats": {2}, "reset_peaks": {2}, "read_free_and_total": {2}}
    assert thread.mode == 0


def test_card_that_cannot_say_what_is_free_has_its_size_as_limit(cuda):
    def refuse(index):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    cuda.mem_get_info = refuse
    assert find()["cuda:0"].read(False).limit_bytes == 80 * GIB


def test_real_torch_functions_give_the_job_what_they_would_without_us():
    source = """
        import torch
        from torch.cuda import max_memory_allocated, reset_peak_memory_stats
        from stepwatch.client.measure.accelerators.torch import find_torch
        from tests.support.accelerators import GIB, simulate_cuda

        assert not list(find_torch(set()))
        card, twin, unused = simulate_cuda(torch, 3)
        card.allocate(GIB)
        card.fraction = 0.5
        [gauge] = find_torch(set())
        twin.allocate(GIB)

        def view(index):
            return (
                max_memory_allocated(index),
                torch.cuda.max_memory_reserved(f"cuda:{index}"),
                torch.cuda.memory_stats(index),
                torch.cuda.memory_summary(index).replace(f"ID {index}", ""),
                torch.accelerator.max_memory_allocated(index),
                torch.accelerator.memory_stats(index),
            )

        for reset in (reset_peak_memory_stats, torch.accelerator.reset_peak_memory_stats):
            for size, job_resets in ((9, False), (4, False), (6, True), (2, False)):
                for index, each in enumerate((card, twin)):
                    each.spike(size * GIB)
                    each.empty_cache()
                    if job_resets:
                        reset(index)
                assert gauge.read(False) == (GIB, (1 + size) * GIB, True, 40 * GIB, GIB)
                assert view(0) == view(1)
        gauge.close()
        assert view(0) == view(1)
        assert (unused.driver_calls, unused.resets) == (0, 0)
    """
    run_program(torch_python(), source)


def test_compiled_function_reads_and_resets_the_jobs_peak():
    source = """
        import torch, torch._dynamo
        from stepwatch.client.measure.accelerators.torch import find_torch
        from tests.support.accelerators import GIB, simulate_cuda

        find_accelerator = torch._C._accelerator_getAccelerator
        [card] = simulate_cuda(torch, 1)
        card.allocate(GIB)
        [gauge] = find_torch(set())
        # The compiler would look for the rest of CUDA.
        torch._C._accelerator_getAccelerator = find_accelerator
        torch.cuda._initialized = False
        torch.cuda.mem_get_info = lambda index: card.read_free_and_total()
        torch.cuda.get_per_process_memory_fraction = lambda index: 1.0
        graphs = []

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def step(x):
            x = x.sin()
            peak = torch.accelerator.max_memory_allocated(0)
            torch.accelerator.reset_peak_memory_stats(0)
            return x.cos(), peak

        for size in (9, 4, 6, 2):
            card.spike(size * GIB)
            assert gauge.read(False).peak_bytes == (1 + size) * GIB
            assert step(torch.ones(2))[1] == (1 + size) * GIB
        assert len(graphs) == 2, graphs
    """
    run_program(torch_python(), source)


@pytest.mark.parametrize(("ratio", "limit"), [("", 17 * GIB), ("0.5", 5 * GIB), ("0", None)])
def test_mps_is_sampled(setitem, monkeypatch, ratio, limit):
    monkeypatch.setenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO", ratio)
    mps = SimpleNamespace(
        _is_in_bad_fork=lambda: False,
        current_allocated_memory=lambda: 0,
        driver_allocated_memory=lambda: 3 * GIB,
        recommended_max_memory=lambda: 10 * GIB,
    )
    backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: True))
    native = SimpleNamespace(_has_mps=True)
    setitem(sys.modules, "torch", SimpleNamespace(_C=native, mps=mps, backends=backends))
    assert not find()
    mps.current_allocated_memory = lambda: GIB
    assert find()["mps:0"].read(True) == Level(GIB, GIB, False, limit, 3 * GIB)


def test_tpu_counts_its_programs_scratch_space(setitem):
    sizes = {"bytes_in_use": 2.648, "peak_bytes_in_use": 2.648, "bytes_limit": 31.246}
    sizes |= {"bytes_reserved": 27.251, "peak_bytes_reserved": 27.251}
    install_jax(setitem, "tpu", {0: {key: int(size * GIB) for key, size in sizes.items()}})
    level = find()["tpu:0"].read(False)
    assert round(100 * level.peak_bytes / level.limit_bytes) == 96
    assert level.held_bytes == level.peak_bytes == level.reserved_bytes


def test_tpu_peaks_of_different_moments_are_not_added(setitem):
    stats = {"bytes_in_use": GIB, "peak_bytes_in_use": GIB, "bytes_reserved": 0}
    install_jax(setitem, "tpu", {0: stats})
    gauge = find()["tpu:0"]
    stats.update(peak_bytes_in_use=20 * GIB, peak_bytes_reserved=25 * GIB)
    assert read_peak(gauge) == (26, False)


def test_jax_peak_is_exact_only_when_its_mark_vouches_for_it(setitem):
    stats = {"bytes_in_use": GIB, "peak_bytes_in_use": 5 * GIB}
    stats |= {"pool_bytes": 60 * GIB, "bytes_limit": 60 * GIB, "bytes_reserved": 0}
    install_jax(setitem, "gpu", {2: {"bytes_in_use": 0, "peak_bytes_in_use": 0}, 3: stats})
    [(name, gauge)] = find().items()
    assert name == "cuda:3"
    assert gauge.read(True) == Level(GIB, GIB, False, 60 * GIB, 60 * GIB)
    stats["peak_bytes_in_use"] = 7 * GIB
    assert read_peak(gauge) == (7, True)
    assert read_peak(gauge) == (1, False)


def test_jax_plugin_may_count_next_to_nothing(setitem):
    install_jax(setitem, "neuron", {0: {"bytes_in_use": GIB, "peak_bytes_in_use": -1}})
    assert find()["neuron:0"].read(False) == Level(GIB, GIB, False, None, None)


def test_jax_is_not_waited_for_while_it_starts(setitem):
    bridge = install_jax(setitem, "gpu", {0: {"bytes_in_use": GIB}})
    with bridge._backend_lock:
        assert not find()
    assert find()


@pytest.mark.parametrize("tf_data_starts_first", [False, True])
def test_jax_gets_the_plain_name_beside_tf_data(setitem, tf_data_starts_first):
    stats, known = {"bytes_in_use": 0}, set()
    install_jax(setitem, "gpu", {0: stats})
    install_tensorflow(setitem).stats["GPU:0"].set(1280)
    if tf_data_starts_first:
        assert not find(known)
    stats["bytes_in_use"] = 55 * GIB
    held = {name: gauge.read(False).held_bytes for name, gauge in find(known).items()}
    assert held == {"cuda:0": 55 * GIB, "cuda:0/tensorflow": 1280}
    assert not find(known)


def test_tensorflow_rank_is_named_after_its_card(setitem):
    install_tensorflow(setitem, visible=[3]).stats["GPU:0"].set(1280)
    assert find()["cuda:3"].read(False) == Level(1280, 1280, True, 18 * GIB, None)


@pytest.mark.parametrize(("may_reset", "peak"), [(False, (1, False)), (True, (4, True))])
def test_tensorflow_is_reset_only_when_allowed(setitem, may_reset, peak):
    stat = install_tensorflow(setitem).stats["GPU:0"]
    stat.set(GIB)
    gauge = find()["cuda:0"]
    for size, expected in ((6, (6, True)), (4, peak)):
        stat.set(size * GIB)
        stat.set(GIB)
        assert read_peak(gauge, may_reset) == expected
    assert stat.peak == (GIB if may_reset else 6 * GIB)


def test_tensorflow_jobs_resets_do_not_lower_our_peaks(setitem):
    context = install_tensorflow(setitem, visible=[0, 1])
    original, stat = context.reset_memory_stats, context.stats["GPU:0"]
    for each in context.stats.values():
        each.set(GIB)
    gauges = find()
    for _ in range(3):
        stat.set(6 * GIB)
        stat.set(GIB)
        context.reset_memory_stats("/device:GPU:0")
        assert stat.peak == GIB
        assert read_peak(gauges["cuda:0"]) == (6, True)
    for gauge in gauges.values():
        gauge.close()
    assert context.reset_memory_stats == original


def test_real_tensorflow_is_read_with_the_jobs_device_settings():
    source = """
        import tensorflow as tf
        from tensorflow.python.eager import context
        from stepwatch.client.measure.accelerators import tensorflow as probes

        probes.KINDS["CPU"] = "cpu"
        assert not list(probes.find_tensorflow(set()))
        # This fails once TensorFlow has started.
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
        )
        tf.constant(1.0)
        # The CPU's allocator keeps no statistics.
        info = {"current": 1 << 20, "peak": 1 << 20}
        idle = {"current": 0, "peak": 0}
        native = context.pywrap_tfe
        native.TFE_GetMemoryInfo = lambda _, device: dict(info if device == "CPU:2" else idle)
        native.TFE_ResetMemoryStats = lambda _, device: info.update(peak=info["current"])

        [gauge] = probes.find_tensorflow(set())
        info["peak"] = 5 << 20
        tf.config.experimental.reset_memory_stats("CPU:2")
        assert tf.config.experimental.get_memory_info("CPU:2")["peak"] == 1 << 20
        assert gauge.allocator == "cpu:2"
        assert gauge.read(False) == (1 << 20, 5 << 20, True, 256 << 20, None)
    """
    run_program(sys.executable, source)
