"""`trace_every` beside the job's own profiler."""

import json
import subprocess

import pytest

import stepwatch
from tests.support.programs import torch_python

# Each case runs in a fork of its own, so that it is the first there to trace, and prints how many
# matrix products the job's profiler saw.
TORCH_CASES = """
    import gc, json, os, sys, threading, torch, stepwatch
    import torch._dynamo
    from torch.profiler import profile, schedule
    from stepwatch.client.adapters import profilers
    torch.set_num_threads(1)
    profilers.OTHER_THREAD_SECONDS = 0.1

    def work():
        torch.mm(torch.ones(2, 2), torch.ones(2, 2))

    def count(own):
        return sum(event.name == "aten::mm" for event in own.events())

    def scheduled(run, is_inside=False, is_frozen=False):
        seen = []
        plan = schedule(wait=2, warmup=2, active=3, repeat=1)
        with profile(schedule=plan, on_trace_ready=lambda own: seen.append(count(own))) as own:
            for _ in range(9):
                if is_frozen:
                    gc.freeze()
                with run.step():
                    work()
                    if is_inside:
                        own.step()
                if not is_inside:
                    own.step()
        return seen

    def scheduled_inside(run):
        return scheduled(run, is_inside=True)

    def scheduled_frozen(run):
        return scheduled(run, is_frozen=True)

    def scheduled_later(run):
        for _ in range(4):
            with run.step():
                work()
        return scheduled(run)

    def block():
        with profile() as own:
            for _ in range(3):
                work()
        return [count(own)]

    def within_a_step(run):
        with run.step():
            work()
            return block()

    def in_another_thread(run):
        seen = []
        with run.step():
            thread = threading.Thread(target=lambda: seen.extend(block()))
            thread.start()
            thread.join()
        return seen

    def across_steps(run):
        own = profile()
        for act in (own.start, work, work, work, own.stop):
            with run.step():
                act()
        return [count(own)]

    for name, every in json.loads(os.environ["CASES"]):
        if (pid := os.fork()) == 0:
            with stepwatch.init("job", run=f"{name} {every}", trace_every=every) as run:
                seen = globals()[name](run)
                for _ in range(every):
                    with run.step("infer"):
                        work()
            print(json.dumps([name, every, seen]), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)"""


def test_pytorch_job_keeps_its_own_trace_and_ours_resume_after_it(site):
    cases = [["scheduled", every] for every in (1, 2, 3, 4, 5)]
    cases += [[f"scheduled_{how}", n] for how in ("inside", "frozen", "later") for n in (1, 3)]
    cases += [[name, 1] for name in ("within_a_step", "in_another_thread", "across_steps")]
    env = {"CASES": json.dumps(cases)}
    job = site.job(TORCH_CASES, torch_python(), env, stdout=subprocess.PIPE)
    seen = [json.loads(line) for line in job.communicate()[0].splitlines()]
    assert seen == [[*case, [3]] for case in cases]
    resumed = site.sql("SELECT run FROM ops WHERE phase = 'infer' AND op_type = 'aten::mm'")
    assert sorted(row["run"] for row in resumed) == sorted(f"{name} {n}" for name, n in cases)


@pytest.mark.parametrize("starts_inside", [True, False])
def test_tensorflow_job_keeps_its_own_trace(stored, tf1, tmp_path, starts_inside):
    import tensorflow as tf

    profiler = tf.profiler.experimental

    def work():
        with profiler.Trace("the job's range"):
            tf.matmul(tf.ones((2, 2)), tf.ones((2, 2)))

    def start():
        profiler.start(str(tmp_path / "own"))

    with stepwatch.init("job", trace_every=1) as run:
        if not starts_inside:
            start()
        for act in (start if starts_inside else work, work, profiler.stop, work):
            with run.step():
                act()
    [own] = (tmp_path / "own").rglob("*.xplane.pb")
    assert b"the job's range" in own.read_bytes()
    assert stored("SELECT list(traced ORDER BY step) FROM steps") == [([False] * 3 + [True],)]
