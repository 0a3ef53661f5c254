"""Nothing is lost without being counted, whatever the spool, a proxy or the job's limits do."""

import http.client
import http.server
import os
import socket
import subprocess
import threading
from collections import Counter
from contextlib import closing, contextmanager

import pytest

import stepwatch
from stepwatch.client.delivery.destination import Destination
from stepwatch.client.delivery.drops import spool_drops
from stepwatch.client.delivery.http import GatewayPublisher
from stepwatch.client.delivery.sender import Sender
from stepwatch.client.delivery.spool import Spool
from stepwatch.client.delivery.spool_files import HEARTBEAT
from stepwatch.client.options import read_options
from stepwatch.client.records import StepIdentity, TraceRecord
from stepwatch.errors import BadInputError, UnavailableError
from stepwatch.wire.envelope import PART_BYTES, Origin, Sealer
from stepwatch.wire.v1.payload_pb2 import PHASE_TRAIN, Trace
from stepwatch.wire.v1.step_stats_pb2 import StepStats
from tests.support.pipeline import make_step, seal_steps, seal_trace
from tests.support.programs import free_port, wait_until
from tests.support.spool import spooled

BLOCK = 4096
NOWHERE = Destination("url", "x")
FULL = "records that did not fit in the spool"


def leave_spool(root, destination, origin, steps):
    """As a dead process would, with one step in each envelope."""
    spool, sealer = Spool(root, destination, 1 << 30), Sealer()
    spool.open()
    for number in range(steps):
        step = make_step()
        step.id, step.number = number + 1, number
        spool.add(seal_steps(sealer, [step], origin), 1)
    spool.close()


def test_adopting_more_than_the_spool_holds_loses_nothing(site, tmp_path):
    port = free_port()
    url, server = f"http://127.0.0.1:{port}", site.start(port=port)
    for rank in "0123":
        leave_spool(tmp_path / "spool", Destination("url", url), Origin("old", "night", rank), 100)
    program = """
        import sys, stepwatch
        with stepwatch.init("new") as run:
            with run.step():
                pass
            sys.stdin.read()"""
    env = {"STEPWATCH_URL": url, "STEPWATCH_SPOOL_MB": "1"}
    job = site.job(program, env=env, stdin=subprocess.PIPE)
    wait_until(lambda: not spooled(tmp_path))
    job.communicate()
    server.settle()
    assert server.rows("SELECT job, count(*) AS n FROM steps GROUP BY job ORDER BY job") == [
        {"job": "new", "n": 1},
        {"job": "old", "n": 400},
    ]
    assert server.rows("FROM drops") == []


def test_heartbeat_then_own_records_go_before_an_adopted_backlog(tmp_path):
    leave_spool(tmp_path, NOWHERE, Origin("old", "run"), 30)
    spool, sealer = Spool(tmp_path, NOWHERE, 21 * BLOCK), Sealer()
    spool.open()
    spool.adopt()
    for kind in ["records"] * 20 + [HEARTBEAT]:
        spool.add(seal_steps(sealer, [make_step()], Origin("new", "run")), 1, kind)
    with spool.oldest(99, 1 << 20) as batch:
        assert [(e.job, e.sequence) for e in batch.values()] == [
            ("new", sequence) for sequence in (21, *range(1, 21))
        ]
    assert len(spool) == 51
    spool.close()


def test_successive_jobs_in_an_outage_fill_no_disk_and_count_their_own_drops(stored, tmp_path):
    destination = read_options().destination
    for number in range(12):
        leave_spool(tmp_path / "spool", destination, Origin(f"job{number}", "run"), 40)
        spool = Spool(tmp_path / "spool", destination, 8 * BLOCK)
        spool.open()
        spool.adopt()
        spool.trim_adopted()
        spool_drops(spool, Sealer(), spool.take_lost(), own=None)
        spool.close()
        assert len(spooled(tmp_path)) <= 8 * 8 + 12
    stepwatch.init("after").close()
    assert stored("SELECT DISTINCT reason FROM drops") == [(FULL,)]
    assert dict(
        stored(
            """SELECT job, sum(count)::INTEGER
               FROM (SELECT job, count FROM drops UNION ALL SELECT job, 1 FROM steps)
               GROUP BY job"""
        )
    ) == {f"job{number}": 40 for number in range(12)}


def test_report_that_is_pushed_out_keeps_its_origin_and_reason(tmp_path):
    spool, sealer, origin = Spool(tmp_path, NOWHERE, BLOCK), Sealer(), Origin("job", "run", "3")
    spool.open()
    losses = Counter({(origin, "one reason"): 5, (origin, "another"): 2})
    spool_drops(spool, sealer, losses, origin)
    spool.add(seal_steps(sealer, [make_step()], origin), 1)
    assert spool.take_lost() == losses
    spool.close()


def test_short_jobs_bound_what_they_adopt_while_the_server_is_down(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWATCH_SPOOL_MB", "1")
    url = f"http://127.0.0.1:{free_port()}"
    leave_spool(tmp_path / "spool", Destination("url", url), Origin("old", "run"), 2200)
    stepwatch.init("new", url=url).close()
    assert 1024 < len(spooled(tmp_path)) <= 2048


@pytest.mark.parametrize("successor", ["next run", "resend"])
def test_damaged_files_are_counted_under_their_own_worker(site, tmp_path, monkeypatch, successor):
    for name, value in site.env.items():
        monkeypatch.setenv(name, value)
    leave_spool(tmp_path / "spool", read_options().destination, Origin("old", "night", "2"), 3)
    empty, cut, _ = spooled(tmp_path)
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-5])
    if successor == "resend":
        site.run("resend")
    else:
        site.job("import stepwatch; stepwatch.init('new')").wait()
    assert site.sql(
        "SELECT job, run, worker, sum(count)::INTEGER AS n FROM drops GROUP BY ALL"
    ) == [{"job": "old", "run": "night", "worker": "2", "n": 2}]


@contextmanager
def proxy(upstream_port, most_bytes, answer):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            size = int(self.headers["Content-Length"])
            if size > most_bytes and answer == "reset":
                self.close_connection = True
                return
            body, status, reply = self.rfile.read(size), 413, b"<html>Too Large</html>"
            if size <= most_bytes:
                upstream = http.client.HTTPConnection("127.0.0.1", upstream_port)
                upstream.request("POST", self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, reply = response.status, response.read()
                upstream.close()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def incompressible_trace(nodes):
    stats = StepStats()
    device = stats.dev_stats.add(device="/cpu:0")
    for _ in range(nodes):
        device.node_stats.add(node_name=os.urandom(500).hex(), all_start_micros=1 << 50)
    return stats


def test_trace_too_large_for_a_proxy_goes_in_parts_or_is_counted(site, tmp_path):
    port = free_port()
    server = site.start(port=port)
    cases = [(answer, limit) for answer in ("413", "reset") for limit in (300_000, 4_000)]
    for answer, limit in cases:
        name = f"{answer} {limit}"
        with proxy(port, limit, answer) as url, stepwatch.init(name, url=url) as run:
            for nodes in (2000, 1):
                with run.step():
                    run.log_step_stats(incompressible_trace(nodes))
            counted = f"FROM node_stats WHERE job = '{name}' AND step = 1"
            wait_until(lambda counted=counted: server.settle() or server.rows(counted))
    server.settle()
    assert not spooled(tmp_path)
    assert server.rows("FROM dead_letters") == []
    nodes = server.rows("SELECT job, count(*) AS n FROM node_stats GROUP BY job")
    assert {row["job"]: row["n"] for row in nodes} == {
        f"{answer} {limit}": 1 if limit == 4_000 else 2001 for answer, limit in cases
    }
    assert server.rows("SELECT job, count FROM drops ORDER BY job") == [
        {"job": "413 4000", "count": 1},
        {"job": "reset 4000", "count": 1},
    ]


def test_proxy_that_hangs_up_on_everything_is_an_outage():
    with proxy(None, -1, "reset") as url:
        publisher = GatewayPublisher(url)
        with pytest.raises(UnavailableError):
            publisher.publish([seal_trace(Sealer(), incompressible_trace(50))])


SENDER = """
    import os, resource, signal, sys, threading, time
    from dataclasses import replace
    from stepwatch.client.options import read_options
    from stepwatch.client.delivery.sender import Sender
    from stepwatch.wire.v1.payload_pb2 import STATUS_FAILED, STATUS_RUNNING, Heartbeat

    class Step:
        def add_to(self, payload):
            now = time.time_ns()
            payload.steps.add(id=now, phase=1, started_at_micros=now // 1000, duration_nanos=1)

    state = {"status": STATUS_RUNNING}

    def start(worker="0"):
        beat = lambda: Heartbeat(at_micros=time.time_ns() // 1000, **state)
        sender = Sender(read_options(job="job", run="run", worker=worker), beat)
        for _ in range(10):
            sender.add_step(Step())
        return sender
"""
# Stacks that do not fit stop new threads for root too, which RLIMIT_NPROC does not.
NO_THREADS = """
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    threading.stack_size(16 << 30)
    sender = start()
    assert threading.active_count() == 1
    sender.close(float(os.environ["SECONDS_TO_WAIT"]))"""
STEPS = "SELECT count(*) AS n FROM steps"


def test_process_with_no_threads_left_sends_at_close(site, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        env = {"STEPWATCH_URL": f"http://127.0.0.1:{port}", "SECONDS_TO_WAIT": "0.2"}
        # Well under the 30 seconds after which the request itself would give up.
        assert site.job(SENDER + NO_THREADS, env=env).wait(20) == 0
    assert spooled(tmp_path)
    server = site.start(port=port)
    assert site.job(SENDER + NO_THREADS, env=env | {"SECONDS_TO_WAIT": "30"}).wait() == 0
    server.settle()
    assert server.rows(STEPS) == [{"n": 20}]


def test_job_with_no_address_space_left_sends_its_last_heartbeat(site):
    program = """
    sender = start()
    sender.flush(30)
    state.update(status=STATUS_FAILED, error="MemoryError " + os.urandom(10_000).hex())
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (20 << 20),) * 2)
    held = None
    for block in (1 << 20, 1 << 12, 1 << 9):
        try:
            while True:
                held = (held, bytes(block))
        except MemoryError:
            pass
    sender.close(30)
    os._exit(0)"""
    port = free_port()
    server = site.start(port=port)
    env = {"STEPWATCH_URL": f"http://127.0.0.1:{port}"}
    assert site.job(SENDER + program, env=env).wait() == 0
    server.settle()
    assert server.rows("SELECT status FROM runs") == [{"status": "failed"}]


@pytest.mark.parametrize("ending", ["sender.close(30)", "sender.flush(30)", "sys.stdin.read()"])
def test_parent_sends_what_its_killed_children_flushed(site, tmp_path, ending):
    program = f"""
    sender = start()
    sender.flush(30)
    for worker in "123":
        if (pid := os.fork()) == 0:
            sender.spool.let_go()
            threading.Thread.start = lambda thread: None
            start(worker).flush(0)
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(pid, 0)
    print(flush=True)
    {ending}
    os._exit(0)"""
    job = site.job(SENDER + program, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    wait_until(lambda: not spooled(tmp_path))
    job.communicate()
    assert site.sql(STEPS) == [{"n": 40}]


def test_child_closes_quietly_though_the_server_never_answers(site, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"STEPWATCH_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        program = SENDER + "    start().close(0.1, warn_unsent=False)"
        job = site.job(program, env=env, stderr=subprocess.PIPE)
        assert (job.communicate(timeout=20)[1], job.returncode) == ("", 0)
    assert spooled(tmp_path)


def test_trace_that_flush_cannot_wait_for_is_counted_and_not_also_sent(stored):
    released = threading.Event()

    def read_slowly(content):
        released.wait()
        return Trace(step_stats=incompressible_trace(1))

    sender = Sender(read_options(job="job"), lambda: None)
    for position in range(2):
        step = StepIdentity(1, 0, PHASE_TRAIN, 1 << 50, timed=False)
        sender.add_trace(TraceRecord(step, position, b"trace", read_slowly))
    sender.flush(0)
    released.set()
    sender.add_trace(TraceRecord(step, 2, b"trace", read_slowly))
    sender.close()
    assert stored("SELECT sum(count)::INTEGER FROM drops") == [(2,)]
    assert stored("SELECT count(*) FROM node_stats") == [(1,)]


def test_gateway_refuses_a_part_that_it_would_have_to_cut_again(site):
    port = free_port()
    site.start("gateway", port=port)
    part = seal_trace(Sealer(), StepStats())
    part.part_index, part.part_count, part.payload = 1, 2, bytes(PART_BYTES + 1)
    publisher = GatewayPublisher(f"http://127.0.0.1:{port}")
    with closing(publisher), pytest.raises(BadInputError, match="a part's payload"):
        publisher.publish([part])
