import signal
import socket
import subprocess
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

import stepwatch
from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.sender import Sender
from stepwatch.client.delivery.spool import Spool
from stepwatch.client.options import read_options
from stepwatch.wire.envelope import Sealer
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import make_step, seal_steps, seal_trace
from tests.support.programs import free_port, wait_until
from tests.support.spool import spooled

COUNT = "SELECT count(*) AS rows, count(DISTINCT step) AS steps FROM steps"
# Takes a hundred steps for each line that it reads, and then says so.
ON_DEMAND = """
    import sys, stepwatch
    with stepwatch.init("job") as run:
        for line in sys.stdin:
            for _ in range(100):
                with run.step():
                    pass
            print(flush=True)"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def take_steps(job):
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == "\n"


@pytest.mark.long
def test_server_down_killed_and_hanging_costs_no_step(site, tmp_path):
    port = free_port()
    job = site.job(ON_DEMAND, env={"STEPWATCH_URL": f"http://127.0.0.1:{port}"}, **PIPES)
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        take_steps(job)
        wait_until(lambda: spooled(tmp_path))
        gateway = site.start("gateway", port=port)
        wait_until(lambda: not spooled(tmp_path))
        take_steps(job)
        gateway.process.send_signal(fault)
    take_steps(job)
    wait_until(lambda: spooled(tmp_path))
    take_steps(job)
    gateway.process.send_signal(signal.SIGCONT)
    assert len(job.communicate()[1].splitlines()) == 1
    assert (job.returncode, spooled(tmp_path)) == (0, [])
    assert site.sql(COUNT) == [{"rows": 600, "steps": 600}]


@pytest.mark.parametrize("successor", ["next run", "resend"])
@pytest.mark.long
def test_steps_of_a_killed_job_are_sent_later_and_it_counts_as_lost(site, successor):
    port = free_port()
    env = {"STEPWATCH_URL": f"http://127.0.0.1:{port}"}
    job = site.job(ON_DEMAND, env=env, **PIPES)
    take_steps(job)
    # This is the promise under test, and not a wait for a condition.
    time.sleep(1)
    job.kill()
    job.wait()
    assert "still in the spool" in site.run("resend", env=env, status=1).stderr
    server = site.start(port=port, env={"STEPWATCH_LOST_SECONDS": "0.5"})
    if successor == "resend":
        site.run("resend", env=env)
    else:
        site.job("import stepwatch; stepwatch.init('other')", env=env).wait()
    server.settle()
    assert server.rows(COUNT) == [{"rows": 100, "steps": 100}]
    wait_until(lambda: server.settle() or server.rows("FROM runs WHERE status = 'lost'"))


def test_job_exits_though_the_server_never_answers(site, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        job = site.job(ON_DEMAND, env={"STEPWATCH_URL": url}, **PIPES)
        # Well under the 30 seconds after which the request itself would give up.
        assert "stepwatch resend" in job.communicate("\n", timeout=20)[1]
    assert job.returncode == 0
    assert spooled(tmp_path)


def test_full_spool_drops_the_oldest_and_the_server_sees_how_many(site, tmp_path):
    port = free_port()
    options = read_options(job="job", url=f"http://127.0.0.1:{port}", spool_mb=1)
    with closing(Sender(options, lambda: None, records_at_once=1)) as sender:
        for step in map(make_step, range(1000)):
            sender.add_step(SimpleNamespace(add_to=lambda to, step=step: to.steps.append(step)))
        wait_until(lambda: len(spooled(tmp_path)) >= 256)
        assert len(spooled(tmp_path)) <= 260
        server = site.start(port=port)
        wait_until(lambda: not spooled(tmp_path))
    server.settle()
    [kept] = server.rows("SELECT count(*) AS n, count(*) FILTER (step >= 900) AS latest FROM steps")
    [lost] = server.rows("SELECT sum(count)::INTEGER AS n FROM drops")
    assert (kept["n"] + lost["n"], kept["latest"]) == (1000, 100)


def test_full_spool_gives_up_traces_before_steps(tmp_path):
    spool, sealer = Spool(tmp_path, Destination("url", "x"), 2 * 4096), Sealer()
    spool.open()
    steps = [seal_steps(sealer, [make_step()]) for _ in range(2)]
    for envelope in (steps[0], seal_trace(sealer, StepStats()), steps[1]):
        spool.add(envelope, 1)
    with spool.oldest(9, 1 << 20) as batch:
        assert list(batch.values()) == steps
    spool.close()


def test_unusable_spool_folder_falls_back_to_memory(stored, tmp_path, caplog):
    (tmp_path / "spool").write_text("a file in the way")
    with stepwatch.init("job") as run, run.step():
        pass
    assert stored("SELECT count(*) FROM steps") == [(1,)]
    assert "using memory" in caplog.text


@pytest.mark.parametrize("is_usable", [True, False])
def test_closing_promises_a_resend_only_for_what_is_on_disk(tmp_path, is_usable, monkeypatch):
    said = {}
    monkeypatch.setattr("stepwatch.client.delivery.sender.warn_once", said.setdefault)
    if not is_usable:
        (tmp_path / "spool").write_text("a file in the way")
    with stepwatch.init("job", url=f"http://127.0.0.1:{free_port()}") as run, run.step():
        pass
    words = " ".join(said.values())
    assert ("stepwatch resend" in words, "are lost" in words) == (is_usable, not is_usable)


def test_forked_children_report_as_workers_of_their_own(any_site):
    program = """
        import multiprocessing, os, sys, stepwatch
        run = stepwatch.init("job")

        def take_steps():
            for _ in range(10):
                with run.step():
                    pass

        take_steps()
        with run.step():
            if os.fork() == 0:
                sys.exit(3)
            os.wait()
            children = [
                multiprocessing.get_context("fork").Process(target=work)
                for work in (take_steps, take_steps, print)
            ]
            for child in children:
                child.start()
        for child in children:
            child.join()
        take_steps()"""
    job = any_site.job(program, **PIPES)
    assert (job.communicate()[1], job.returncode) == ("", 0)
    any_site.run("consumer", "--drain")
    assert any_site.sql(
        """SELECT worker = '0' AS parent, count(*) AS n, any_value(status) AS status
           FROM steps JOIN runs USING (job, run) GROUP BY worker ORDER BY n"""
    ) == [{"parent": n == 21, "n": n, "status": "finished"} for n in (10, 10, 21)]
