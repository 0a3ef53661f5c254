"""Hold the accelerator gauges and CUDA diagnosis against known figures. Needs a GPU or a TPU.

Each framework runs in a process of its own, and takes up to 2 GiB (JAX: a tenth of the card).
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from check_cuda_history import check_history, check_leaking_job

from stepwatch.client.measure.accelerators import FINDERS
from stepwatch.client.measure.accelerators.torch_limit import REFRESH_SECONDS
from stepwatch.client.measure.cards import OwnCards, load_nvml
from stepwatch.client.measure.gauge import Gauge
from stepwatch.client.measure.utilization import UtilizationMeter

MIB = 1 << 20
CAP_BYTES = 2048 * MIB
NO_ACCELERATOR = 77
failures: list[str] = []


def check(name: str, ours: Any, expected: Any, within: float = 0) -> None:
    is_near = bool(within) and ours is not None and abs(ours - expected) <= within
    passed = ours == expected or is_near
    print(f"  {'ok  ' if passed else 'FAIL'} {name}: {ours}, expected {expected}", flush=True)
    if not passed:
        failures.append(name)


def find_gauges() -> dict[str, Gauge]:
    known: set[str] = set()
    gauges = {}
    for finder in FINDERS:
        for gauge in finder(known):
            known.add(gauge.allocator)
            gauges[gauge.allocator] = gauge
    return gauges


def find_gauge(name: str) -> Gauge:
    gauges = find_gauges()
    check("the used device has a gauge", name in gauges, True)
    return gauges[name]


def in_thread(function: Callable[[], object]) -> None:
    """As the client's background thread calls it: on a thread that has chosen no device."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    check("a read from another thread returns", len(results), 1)


def check_limit(gauge: Gauge, allocate: Callable[[int], object], error: type[Exception]) -> None:
    time.sleep(REFRESH_SECONDS)
    limit_bytes = gauge.read(False).limit_bytes or 0
    block_bytes = max(32 * MIB, limit_bytes // 64 // MIB * MIB)
    blocks = []
    try:
        # Bounded, so that a cap that does not hold cannot fill the machine.
        while len(blocks) * block_bytes < 1.25 * limit_bytes:
            blocks.append(allocate(block_bytes))
    except error:
        pass
    reached = gauge.read(False).held_bytes
    check("limit is where memory ran out", limit_bytes, reached, within=3 * block_bytes)


def check_torch() -> bool:
    import torch

    check("no gauge before the job uses a device", list(find_gauges()), [])
    check("no card before the job uses one", OwnCards(lambda: ["cuda:0"]).find()[0].model, "")
    check("finders do not start CUDA", torch.cuda.is_initialized(), False)
    if torch.cuda.is_available():
        kind = "cuda"
    elif hasattr(torch, "accelerator") and torch.accelerator.is_available():
        kind = torch.accelerator.current_accelerator().type
    else:
        return False
    backend = getattr(torch, kind)
    # The last card, because a careless probe opens the first.
    index = backend.device_count() - 1
    device = f"{kind}:{index}"
    if hasattr(backend, "set_device"):
        backend.set_device(index)

    def allocate(size: int) -> Any:
        return torch.empty(size, dtype=torch.uint8, device=device)

    weights = allocate(64 * MIB)
    allocate(512 * MIB)
    check("only the used device has a gauge", list(gauges := find_gauges()), [device])
    gauge = gauges[device]
    in_thread(lambda: gauge.read(False))
    if kind == "mps":
        level = gauge.read(False)
        check("held", level.held_bytes, backend.current_allocated_memory())
        check("reserved", level.reserved_bytes, backend.driver_allocated_memory())
        return True

    held = backend.memory_allocated(index)
    is_hooked = kind == "xpu" or (kind == "cuda" and backend.get_allocator_backend() == "native")
    allocate(128 * MIB)
    before = backend.memory_stats(index)
    level = gauge.read(False)
    check("held", level.held_bytes, held)
    check("reserved", level.reserved_bytes, backend.memory_reserved(index))
    expected = (held + 128 * MIB, True) if is_hooked else (held, False)
    check("spike below the job's peak", (level.peak_bytes, level.is_exact), expected)
    check("job's peak", backend.max_memory_allocated(index), held + 512 * MIB)
    check("job's statistics are unchanged", backend.memory_stats(index) == before, True)
    if hasattr(getattr(torch, "accelerator", None), "max_memory_allocated"):
        generic_peak = torch.accelerator.max_memory_allocated(index)
        check("job's peak through torch.accelerator", generic_peak, held + 512 * MIB)

    allocate(256 * MIB)
    backend.reset_peak_memory_stats(index)
    check("job's reset works", backend.max_memory_allocated(index), held)
    if is_hooked:
        check("job's reset leaves our peak", gauge.read(False).peak_bytes, held + 256 * MIB)
    allocate(128 * MIB)
    gauge.read(False)
    gauge.close()
    check("job's peak after close", backend.max_memory_allocated(index), held + 128 * MIB)

    gauge = find_gauge(device)
    allocate(128 * MIB)
    gauge.read(True)
    check("reset_peaks=True resets", backend.max_memory_allocated(index), held)
    if kind == "cuda":
        check_cuda(torch, gauge, weights)
    if hasattr(backend, "get_per_process_memory_fraction"):
        backend.empty_cache()
        total_bytes = backend.get_device_properties(index).total_memory
        backend.set_per_process_memory_fraction(min(CAP_BYTES / total_bytes, 0.5), index)
        check_limit(gauge, allocate, torch.cuda.OutOfMemoryError)
    return True


def check_cuda(torch: Any, gauge: Gauge, tensor: Any) -> None:
    index = tensor.device.index
    tensor.zero_().add_(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.add_(1)
        # Long enough that each read is due to ask for the card's free memory.
        time.sleep(REFRESH_SECONDS)
        gauge.read(False)
        time.sleep(REFRESH_SECONDS)
        in_thread(lambda: gauge.read(False))
    graph.replay()
    check("graph captured across reads replays", tensor[0].item(), 1)
    check_history(torch, str(tensor.device), check)

    torch.cuda.empty_cache()
    time.sleep(REFRESH_SECONDS)
    reachable = torch.cuda.mem_get_info(index)[0] + torch.cuda.memory_reserved(index)
    check("limit is reserved plus free", gauge.read(False).limit_bytes, reachable, 64 * MIB)
    check_utilization(torch, index)
    opened = [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]
    check("cards with a context", opened, [index])
    if torch.cuda.get_allocator_backend() == "native":
        check_leaking_job(check)


def check_utilization(torch: Any, index: int) -> None:
    """Other jobs on the card would spoil the idle reading."""
    device, properties = f"cuda:{index}", torch.cuda.get_device_properties(index)

    def measure(work: Callable[[], object], **whose: Any) -> tuple[str, dict[str, float]]:
        records: list[Any] = []
        meter = UtilizationMeter(records.append, **whose)
        until = time.monotonic() + 6
        while time.monotonic() < until:
            work()
        meter.close()
        percents = {name: value for record in records for name, value in record.percents.items()}
        percents.pop("cpu", None)
        return meter.gpu_model, percents

    def multiply() -> None:
        for _ in range(20):
            matrix @ matrix
        torch.cuda.synchronize(index)

    model, idle = measure(lambda: time.sleep(0.1), list_allocators=lambda: [device])
    check("model", model, properties.name)
    nvml = load_nvml()
    if nvml is None or "MIG" in properties.name:
        check("no utilization without nvidia-ml-py, or on a MIG slice", idle, {})
        return
    matrix = torch.ones(4096, 4096, device=device)
    _, busy = measure(multiply, list_allocators=lambda: [device])
    check("idle card", idle.get(device), 0, within=15)
    check("busy card", busy.get(device), 100, within=25)
    check("only the used card has utilization", list(busy), [device])

    handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}".encode())
    if os.getpid() in [user.pid for user in nvml.nvmlDeviceGetComputeRunningProcesses(handle)]:
        _, seen = measure(multiply, pid=os.getpid())
        check("busy card, as `stepwatch run` sees it", seen.get(device), 100, within=25)
    else:
        print("  NVML hides this container's process ids, so `stepwatch run` cannot see the card")


def check_tensorflow() -> bool:
    import tensorflow as tf

    check("no gauge before the job uses a device", list(find_gauges()), [])
    cards = tf.config.list_physical_devices("GPU")
    if not cards:
        return False
    # These fail if a finder has started TensorFlow.
    tf.config.set_visible_devices(cards[-1], "GPU")
    cap = tf.config.LogicalDeviceConfiguration(memory_limit=CAP_BYTES // MIB)
    tf.config.set_logical_device_configuration(cards[-1], [cap])

    def allocate(size: int) -> Any:
        with tf.device("GPU:0"):
            return tf.fill([size // 4], 1.0)

    def read_own() -> Any:
        return tf.config.experimental.get_memory_info("GPU:0")

    _weights = allocate(64 * MIB)
    opened = list_cuda_contexts()
    gauge = find_gauge(f"cuda:{len(cards) - 1}")
    in_thread(lambda: gauge.read(False))
    check("cards with a context", list_cuda_contexts(), opened)
    allocate(512 * MIB)
    own = read_own()
    level = gauge.read(False)
    check("held", level.held_bytes, own["current"], within=MIB)
    check("spike", (level.peak_bytes, level.is_exact), (own["peak"], True))
    check("job's peak", read_own()["peak"], own["peak"])
    allocate(128 * MIB)
    check("spike below the job's peak is exact", gauge.read(False).is_exact, False)

    tf.config.experimental.reset_memory_stats("GPU:0")
    gauge.read(False)
    allocate(256 * MIB)
    peak = read_own()["peak"]
    tf.config.experimental.reset_memory_stats("GPU:0")
    check("job's reset works", read_own()["peak"], read_own()["current"], within=MIB)
    check("job's reset leaves our peak", gauge.read(False).peak_bytes, peak)
    allocate(128 * MIB)
    gauge.read(True)
    check("reset_peaks=True resets", read_own()["peak"], read_own()["current"], within=MIB)
    check_limit(gauge, allocate, tf.errors.ResourceExhaustedError)
    return True


def list_cuda_contexts() -> list[int] | None:
    """The cards on which this process has a context. None without NVIDIA's driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    opened = []
    for index in range(count.value):
        driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            opened.append(index)
    return opened


def check_jax() -> bool:
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")
    import jax
    from jax._src import xla_bridge

    check("no gauge before the job uses a device", list(find_gauges()), [])
    check("finders do not start JAX", xla_bridge.backends_are_initialized(), False)
    devices = jax.local_devices()
    device = devices[-1]
    if device.platform == "cpu":
        return False

    def allocate(size: int) -> Any:
        with jax.default_device(device):
            return jax.numpy.zeros(size // 4, "float32").block_until_ready()

    _weights = allocate(64 * MIB)
    opened = list_cuda_contexts()
    is_card = device.platform == "gpu"
    gauge = find_gauge(
        f"cuda:{device.local_hardware_id}" if is_card else f"{device.platform}:{len(devices) - 1}"
    )
    in_thread(lambda: gauge.read(False))
    check("cards with a context", list_cuda_contexts(), opened)
    allocate(256 * MIB).delete()
    # Buffers are freed on another thread.
    time.sleep(0.5)
    own = device.memory_stats()
    level = gauge.read(False)
    scratch = max(own.get("bytes_reserved", 0), 0)
    check("held", level.held_bytes, own["bytes_in_use"] + scratch)
    check("spike", level.peak_bytes, own["peak_bytes_in_use"] + scratch, within=scratch)
    if is_card:
        check("reserved", level.reserved_bytes, own.get("pool_bytes"))
    check("job's peak", device.memory_stats()["peak_bytes_in_use"], own["peak_bytes_in_use"])
    check("interval below the job's peak is exact", gauge.read(False).is_exact, False)
    check_limit(gauge, allocate, Exception)
    return True


CHECKS = {"torch": check_torch, "tensorflow": check_tensorflow, "jax": check_jax}


def check_all() -> int:
    codes = []
    for framework in CHECKS:
        if importlib.util.find_spec(framework) is None:
            print(f"{framework}: not installed")
            continue
        print(f"{framework}:", flush=True)
        code = subprocess.run([sys.executable, __file__, framework], check=False).returncode
        print("  " + {0: "passed", NO_ACCELERATOR: "sees no accelerator"}.get(code, "FAILED"))
        if code != NO_ACCELERATOR:
            codes.append(code)
    if not codes:
        print(f"Nothing was checked: no framework in {sys.executable} sees an accelerator.")
    return int(not codes or any(codes))


def check_one(framework: str) -> int:
    has_accelerator = CHECKS[framework]()
    if failures:
        return 1
    return 0 if has_accelerator else NO_ACCELERATOR


if __name__ == "__main__":
    sys.exit(check_one(sys.argv[1]) if sys.argv[1:] else check_all())
