"""Real leaks in real processes, on this Python (settrace) and PyTorch's (sys.monitoring)."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.support.programs import ROOT, torch_python

SIZE = 100_000
PRELUDE = f"""
import collections, functools, gc, io, logging, queue, sys, threading, time, weakref
import numpy as np
from tests.support.leaking import steps
SIZE = {SIZE}
def block(): return np.ones(SIZE, np.uint8)
"""


@pytest.fixture(params=["own", "torch"])
def python(request):
    return sys.executable if request.param == "own" else torch_python()


@pytest.fixture
def diagnose(tmp_path):
    def run(python, source):
        program = tmp_path / "train.py"
        program.write_text(PRELUDE + dedent(source))
        environment = os.environ | {"PYTHONPATH": f"{ROOT / 'services'}{os.pathsep}{ROOT}"}
        command = [python, "-W", "error:::stepwatch", program]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return json.loads(done.stdout)

    return run


def assert_leaks(found, *names, size=SIZE):
    """Exactly these grow by about `size` a step, each at the line that is marked with its name."""
    heavy = {name: holder for name, holder in found.items() if holder["grown"] > size / 5}
    assert set(heavy) == set(names), found
    for name, holder in heavy.items():
        assert holder["grown"] == pytest.approx(size, rel=0.2), (name, holder)
        assert (holder["line"] or "").endswith(f"# keeps {name}"), (name, holder)


def test_each_kind_of_container_is_named_weighed_and_traced(python, diagnose):
    source = """
        class Probe:
            __slots__ = ("outputs",)
            def see(self, value):
                self.outputs.append(value)  # keeps Probe.outputs
        @functools.lru_cache(None)
        def embed(i): return block()
        probe = Probe(); probe.outputs = []
        by_key, seen, recent = {}, set(), collections.deque()
        ordered, waiting = collections.OrderedDict(), queue.Queue()
        raw, text, stream = bytearray(), io.StringIO(), io.BytesIO()
        for i in steps():
            probe.see(block())
            by_key[f"secret{i}"] = block()  # keeps train.by_key
            seen.add(bytes([i]) * SIZE)  # keeps train.seen
            recent.append(block()[:1])  # keeps train.recent
            ordered[i] = {"x": [block()]}  # keeps train.ordered
            waiting.put(block())  # keeps train.waiting
            embed(i)  # keeps embed's cache
            raw += bytes(SIZE)  # keeps train.raw
            text.write("x" * SIZE)  # keeps train.text
            stream.write(bytes(SIZE))  # keeps train.stream
    """
    found = diagnose(python, source)
    names = ["by_key", "seen", "recent", "ordered", "waiting", "raw", "text", "stream"]
    assert_leaks(found, "Probe.outputs", "embed's cache", *(f"train.{name}" for name in names))
    assert found["Probe.outputs"]["contents"] == "a list of 40 arrays"
    assert found["Probe.outputs"]["bytes"] == {"host": pytest.approx(40 * SIZE, rel=0.05)}
    assert "secret" not in json.dumps([(name, found[name]["contents"]) for name in found])


def test_locals_nesting_rebinding_and_hidden_references(python, diagnose):
    source = """
        class State: pass
        class Handler(logging.Handler):
            def __init__(self):
                super().__init__()
                self.buffer = block()
        def fail():
            big = block()
            raise ValueError
        def closure():
            big = block()
            return lambda: big
        def main():
            kept, errors, callbacks, late = {}, [], [], []
            history = {"loss": [], "out": []}
            users = {key: [] for key in range(300)}
            state = State(); state.all = block(); state.copied = []
            for i in steps():
                kept[i] = block()  # keeps kept
                history["loss"].append(i / 3)
                history["out"].append(block())  # keeps history
                users[i % 40].append(block())  # keeps users
                state.all = np.concatenate([state.all, block()])  # keeps State.all
                state.copied = state.copied + [block()]  # keeps State.copied
                callbacks.append(closure())  # keeps callbacks
                try:
                    fail()
                except ValueError as error:
                    errors.append(error)  # keeps errors
                if i >= 20:
                    late.append(block())  # keeps late
                logging.getLogger("a").addHandler(Handler())  # keeps logging.Logger.handlers
        main()
    """
    names = ["kept", "history", "users", "State.all", "State.copied", "callbacks", "errors", "late"]
    assert_leaks(diagnose(python, source), "logging.Logger.handlers", *names)


def test_shared_objects_and_full_buffers_are_not_growth(python, diagnose):
    source = """
        class Record:
            def __init__(self, model): self.model = model
        @functools.lru_cache(16)
        def embed(i): return block()
        model = Record([block() for _ in range(50)])
        dataset, table = [block() for _ in range(200)], np.ones((100, SIZE), np.uint8)
        replay = collections.deque((block() for _ in range(100)), maxlen=100)
        ring = [block() for _ in range(100)]
        floats, records, picked, rows, first, second = [], [], [], [], [], {}
        for i in steps():
            floats.append(i / 3); records.append(Record(model))
            picked.append(dataset[i]); rows.append(table[i])
            replay.append(block()); ring[i] = block(); embed(i)
            batch = [block() for _ in range(10)]
            both = block()
            first.append(both)  # keeps train.first
            second[i] = both  # keeps train.second
    """
    found = diagnose(python, source)
    assert_leaks(found, "train.first", "train.second")
    assert found["train.replay"]["replaced"] == pytest.approx(SIZE, rel=0.2)
    assert found["train.ring"]["replaced"] == pytest.approx(SIZE, rel=0.2)
    assert found["embed's cache"]["replaced"] > SIZE / 10


def test_a_private_attribute_is_traced_through_its_owner(python, diagnose):
    source = """
        class State:
            def __init__(self): self._state = {"seen": [[]]}
            def __getattr__(self, name): return self._state[name]
        class App: pass
        app = App(); app.state = State()
        for i in steps():
            app.state.seen.append(block())  # keeps State._state
    """
    assert_leaks(diagnose(python, source), "State._state")


def test_frozen_containers_are_found(python, diagnose):
    source = """
        class Cache: pass
        cache = Cache(); cache.items = [[]]
        gc.freeze()
        for i in steps():
            cache.items.append(block())  # keeps Cache.items
    """
    assert_leaks(diagnose(python, source), "Cache.items")


def test_without_an_earlier_count_the_heaviest_come_first(python, diagnose):
    source = """
        numbers, arrays = [i / 3 for i in range(5000)], [block() for _ in range(100)]
        for i in steps(compare=False): pass
    """
    name, holder = next(iter(diagnose(python, source).items()))
    assert name == "train.arrays"
    assert holder["bytes"] == {"host": pytest.approx(100 * SIZE, rel=0.05)}


def test_another_threads_append_is_not_put_on_this_threads_line(python, diagnose):
    source = """
        kept, others, asked, answered = [], [], queue.SimpleQueue(), queue.SimpleQueue()
        def work():
            while asked.get():
                kept.append(block())  # keeps train.kept
                answered.put(1)
        threading.Thread(target=work, daemon=True).start()
        for i in steps():
            others.append((asked.put(1), answered.get()))
            size = (asked.put(1), answered.get(), len(kept))
    """
    line = diagnose(python, source)["train.kept"]["line"]
    can_trace_threads = python != sys.executable or sys.version_info >= (3, 12)
    assert line == ("kept.append(block())  # keeps train.kept" if can_trace_threads else None)


def test_none_of_the_jobs_code_runs(python, diagnose):
    source = """
        calls = []
        def spy(name):
            def method(*arguments):
                calls.append(name)
                raise RuntimeError(name)
            return method
        NAMES = "repr len eq hash getattr getattribute sizeof iter bool reversed getitem contains"
        def spies():
            methods = {f"__{name}__": spy(name) for name in NAMES.split()}
            return methods | {name: property(spy(name)) for name in ("__class__", "nbytes", "base")}
        Meta = type("Meta", (type,), spies())
        Item = Meta("Item", (), spies() | {"__dict__": property(spy("dict"))})
        List, Dict = Meta("List", (list,), spies()), Meta("Dict", (dict,), spies())
        Array = type("Array", (np.ndarray,), spies())
        kept, table, item, array = List(), Dict(), Item(), Array(SIZE, np.uint8)
        calls.clear()
        for i in steps():
            item = Item(); item.data = Array(SIZE, np.uint8)
            list.append(kept, item)  # keeps train.kept
            table[i] = List([block()])  # keeps train.table
        assert not calls, calls
    """
    assert_leaks(diagnose(python, source), "train.kept", "train.table")


def test_nothing_stays_alive_or_switched_on(python, diagnose):
    source = """
        gc.disable()
        def main():
            kept, previous = [], None
            for i in steps():
                if previous:
                    del temporary
                    assert previous() is None, i
                temporary = block()
                previous = weakref.ref(temporary)
                kept.append(block())  # keeps kept
            assert sys.gettrace() is None and sys._getframe().f_trace is None
            return weakref.ref(kept[0])
        assert main()() is None
        assert threading.gettrace() is None
        assert not hasattr(sys, "monitoring") or not any(map(sys.monitoring.get_tool, range(6)))
    """
    assert_leaks(diagnose(python, source), "kept")


@pytest.mark.parametrize("from_step", [0, 41])
def test_the_jobs_own_tracer_is_left_alone(python, diagnose, from_step):
    source = f"""
        def tracer(frame, event, argument): return tracer
        kept = []
        for i in steps():
            if i == {from_step}:
                sys.settrace(tracer); sys._getframe().f_trace = tracer
            kept.append(block())
        assert sys.gettrace() is tracer and sys._getframe().f_trace is tracer
    """
    assert (diagnose(python, source)["train.kept"]["line"] is None) == (from_step == 0)


def test_counting_does_not_disturb_a_busy_thread(python, diagnose):
    source = """
        sys.setswitchinterval(1e-5)
        busy, failures, kept = {}, [], []
        def churn():
            try:
                while True:
                    for key in tuple(number for number in range(500)):
                        busy[key] = [key]
                    busy.clear()
            except BaseException as error:
                failures.append(error)
        threading.Thread(target=churn, daemon=True).start()
        for i in steps():
            kept.append(block())  # keeps train.kept
        assert not failures, failures
    """
    assert_leaks(diagnose(python, source), "train.kept")


def test_stepwatchs_own_containers_are_left_out(diagnose):
    source = """
        from stepwatch.client.delivery.trace_queue import TraceQueue
        ours = object.__new__(TraceQueue); ours.waiting = []
        kept = []
        for i in steps():
            ours.waiting.append(block())
            kept.append(block())  # keeps train.kept
    """
    assert_leaks(diagnose(sys.executable, source), "train.kept")


def test_tensorflow_tensors_are_weighed(diagnose):
    source = """
        import tensorflow as tf
        kept = []
        for i in steps():
            kept.append(tf.ones(SIZE // 4) * 2)  # keeps train.kept
    """
    assert_leaks(diagnose(sys.executable, source), "train.kept")


def test_pytorch_tensors_and_graphs(diagnose):
    source = """
        import torch
        calls = []
        class Spy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *arguments, **options): calls.append(arguments)
        class Probe:
            def __init__(self): self.outputs, self.all = [], torch.zeros(1)
            def hook(self, module, inputs, out):
                self.outputs.append(out.detach())  # keeps Probe.outputs
        def fresh(): return torch.ones(SIZE // 400, 100)
        def loss(): return plain(fresh()).sum()
        model, plain, probe = torch.nn.Linear(100, 100), torch.nn.Linear(100, 100), Probe()
        model.register_forward_hook(probe.hook)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, calls.append)
        views, rows, losses, weights, spies, packed, sums = [], [], [], [], [], [], {"loss": 0}
        def main():
            total = 0
            for i in steps():
                current = model(fresh()).sum()
                current.backward()
                views.append(fresh()[0, :1])  # keeps train.views
                rows.extend(fresh().view(10, -1))  # keeps train.rows
                probe.all = torch.cat([probe.all, fresh().flatten()])  # keeps Probe.all
                losses.append(loss())  # keeps train.losses
                total += loss()  # keeps total
                sums["loss"] = sums["loss"] + loss()  # keeps train.sums
                weights.append(plain.state_dict())
                spies.append(torch.Tensor._make_subclass(Spy, fresh()))  # keeps train.spies
                with hooks:
                    packed.append(loss())  # keeps train.packed
        main()
        assert not calls
    """
    found = diagnose(torch_python(), source)
    names = [f"train.{name}" for name in ("views", "rows", "losses", "sums", "spies", "packed")]
    assert_leaks(found, "Probe.outputs", "Probe.all", "total", *names)
    assert found["total"]["contents"] == "an autograd graph of 160 nodes"
    assert found["Probe.outputs"]["contents"] == "a list of 40 tensors"


def test_torch_compile_compiles_nothing_more(diagnose):
    source = """
        import torch
        from torch._dynamo.utils import counters
        kept = []
        @torch.compiler.disable
        def keep(x):
            kept.append(x)  # keeps train.kept
        @torch.compile(backend="eager")
        def forward(x):
            keep(x * 2)
            return x + 1
        for i in steps():
            forward(torch.ones(SIZE // 4))
            if i == 5:
                compiled = counters["frames"]["total"]
        assert counters["frames"]["total"] == compiled > 0
    """
    assert_leaks(diagnose(torch_python(), source), "train.kept")


def test_an_undetached_hidden_state_is_found_and_a_detached_one_is_not(diagnose):
    source = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = torch.nn.Linear(100, 100)
                self.hidden = self.healthy = torch.ones(SIZE // 400, 100)
            def forward(self):
                self.hidden = self.cell(self.hidden).tanh()  # keeps Net.hidden
                self.healthy = self.cell(self.healthy.detach()).tanh()
        net = Net()
        for i in steps():
            net()
    """
    assert_leaks(diagnose(torch_python(), source), "Net.hidden")


def test_a_watch_lets_go_of_a_container_that_the_job_drops(python, diagnose):
    source = """
        from stepwatch.client.diagnose.containers import find_holders
        from stepwatch.client.diagnose.keeping_lines import LineWatch
        kept = [block() for _ in range(100)]
        first = weakref.ref(kept[0])
        watch = LineWatch(find_holders(None, lambda: None)[0][:1])
        watch.start()
        del kept
        was_watched = first() is not None
        watch.is_done()
        print(int(was_watched and first() is None))
    """
    assert diagnose(python, source) == 1
