import os
import subprocess
import sys
import textwrap

from stepwatch.client.diagnose.cuda import CudaHistory
from tests.support.accelerators import install_torch
from tests.support.programs import ROOT, torch_python

PRELUDE = """
import torch
from torch.cuda.memory import _record_memory_history as record
from stepwatch.client.diagnose.cuda import CudaHistory
from tests.support.cuda_history import History
"""


def run_with_torch(source):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "services"), str(ROOT)])}
    command = [torch_python(), "-c", PRELUDE + textwrap.dedent(source)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_history_without_torch_or_its_private_functions(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert CudaHistory.start() is None
    assert "torch" not in sys.modules
    install_torch(monkeypatch.setitem)
    assert CudaHistory.start() is None


def test_line_keeps_one_stack_while_its_blocks_come_and_go():
    run_with_torch("""
        from stepwatch.client.measure.accelerators.frameworks import claim_name

        cuda = History(torch, 3)
        natives = dict(vars(torch._C))
        def leak(size): return cuda.allocate(size, device=1)
        leak(4096)
        history = CudaHistory.start()
        assert cuda.settings == ("state", "state", "python", 1)
        assert history.measure() == {"cuda:1": {}}
        leak(512)
        [(stack, held)] = history.measure()["cuda:1"].items()
        assert [frame.function for frame in stack] == ["<module>", "leak"]
        assert (stack[-1].line, held) == (leak.__code__.co_firstlineno, (512, 1))
        leak(2048)
        leak(1024)["state"] = "inactive"
        assert history.measure() == {"cuda:1": {stack: (2560, 2)}}
        claim_name("jax", "cuda:1", 1 << 30, set())
        assert list(history.measure()) == ["cuda:1/torch"]
        history.stop()
        assert cuda.settings is None and vars(torch._C) == natives
        assert not cuda.event_reads and not any(card.driver_calls for card in cuda.cards)
    """)


def test_jobs_recording_is_left_alone_whenever_it_began():
    run_with_torch("""
        from torch._inductor.cudagraph_trees import enable_history_recording

        cuda = History(torch)
        for begin in (
            lambda: record(max_entries=50),
            lambda: record(True, trace_alloc_max_entries=50),
            lambda: record("state", "state", "python", 1),
        ):
            for is_first in (True, False):
                history = None if is_first else CudaHistory.start()
                cuda.allocate(1)
                begin()
                settings = cuda.settings
                assert cuda.events == []
                cuda.allocate(2)
                history = history or CudaHistory.start()
                assert history.measure()["cuda:0"] and torch._C._cuda_isHistoryEnabled()
                history.stop()
                history.stop()
                assert settings and (cuda.settings, cuda.events) == (settings, [2])
                record(None)

        history = CudaHistory.start()
        with enable_history_recording():
            history.stop()
            assert cuda.settings[0] == "all"
        assert cuda.settings is None
    """)


def test_other_allocators_and_releases_raise_nothing_and_keep_no_hooks():
    run_with_torch("""
        assert CudaHistory.start() is None and not torch.cuda.is_initialized()
        cuda = History(torch)
        for name, other in (
            ("_cuda_getAllocatorBackend", lambda: "cudaMallocAsync"),
            ("_cuda_record_memory_history", lambda enabled: None),
        ):
            usual = getattr(torch._C, name)
            setattr(torch._C, name, other)
            natives = dict(vars(torch._C))
            assert CudaHistory.start() is None
            assert cuda.settings is None and vars(torch._C) == natives
            setattr(torch._C, name, usual)

        history = CudaHistory.start()
        cuda.allocate(512)
        torch.cuda.memory_snapshot = lambda: torch.cuda.memory._snapshot()["segments"]
        assert list(history.measure()["cuda:0"].values()) == [(512, 1)]
        del torch._C._cuda_memorySnapshot
        assert history.measure() == {}
        history.stop()
        assert cuda.settings is None
    """)


def test_every_call_relaxes_graph_capture_and_restores_it():
    run_with_torch("""
        from stepwatch.client.diagnose import cuda as module

        History(torch)
        mode, seen = [0], []
        def exchange(pointer):
            mode[0], pointer[0] = pointer[0], mode[0]
            return 0
        module.find_exchange_mode = lambda torch: exchange
        for name in ("isHistoryEnabled", "record_memory_history", "memorySnapshot"):
            def spy(*arguments, real=getattr(torch._C, f"_cuda_{name}")):
                seen.append(mode[0])
                return real(*arguments)
            setattr(torch._C, f"_cuda_{name}", spy)
        history = CudaHistory.start()
        history.measure()
        history.stop()
        assert (seen, mode) == ([2, 2, 2, 2], [0]), (seen, mode)
    """)
