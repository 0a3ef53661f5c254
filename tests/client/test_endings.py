"""Real processes, ended in every way that they can be."""

import signal
import socket
import textwrap

import pytest

from tests.support.programs import free_port, wait_until

START = """
import asyncio, atexit, ctypes, multiprocessing, os, signal, sys, threading, time, stepwatch
run = stepwatch.init("job")
for _ in range(5):
    with run.step():
        pass
def ready():
    # A handler of the job's own is noticed within a quarter of a second.
    time.sleep(0.8)
    print(flush=True)
"""
ENDING = "SELECT status, error, exit_code, signal FROM workers"
FINISHED = ("finished", None, None, None)
STOPPED = ("stopped", None, None, signal.SIGTERM)


@pytest.fixture
def start(launch):
    return lambda program, before=START: launch(before + textwrap.dedent(program))


@pytest.mark.parametrize(
    ("program", "code", "ending"),
    [
        ("", 0, FINISHED),
        ("sys.exit()", 0, ("finished", None, 0, None)),
        ("sys.exit(3)", 3, ("failed", "SystemExit: 3", 3, None)),
        ("exit('no data')", 1, ("failed", "SystemExit: no data", 1, None)),
        ("with run: raise SystemExit(2)", 2, ("failed", "SystemExit: 2", 2, None)),
        ("try: sys.exit(2)\nexcept SystemExit: pass", 0, FINISHED),
        ("t = threading.Thread(target=sys.exit, args=[1]); t.start(); t.join()", 0, FINISHED),
        ("{}['lr']", 1, ("failed", "KeyError: 'lr'", None, None)),
        ("try: {}['lr']\nfinally: run.close()", 1, ("failed", "KeyError: 'lr'", None, None)),
        ("atexit.register(run.close); {}['lr']", 1, ("failed", "KeyError: 'lr'", None, None)),
        ("try: {}['lr']\nexcept KeyError: sys.exit(1)", 1, ("failed", "KeyError: 'lr'", 1, None)),
        ("try: next(iter([]))\nexcept StopIteration: run.close()", 0, FINISHED),
        ("ready(); signal.raise_signal(2)", -2, ("stopped", None, None, signal.SIGINT)),
        ("os.kill(os.getpid(), 15)", -15, STOPPED),
    ],
)
def test_ending_is_reported_and_the_exit_code_is_the_jobs(start, stored, program, code, ending):
    job = start(program, "import signal; signal.signal(2, signal.default_int_handler)" + START)
    job.communicate()
    assert (job.returncode, stored(ENDING)) == (code, [ending])
    [(host, pid, traceback)] = stored("SELECT host, pid, traceback FROM workers")
    assert (host, pid) == (socket.gethostname(), job.pid)
    assert (", in <module>" in (traceback or "")) == (ending[0] == "failed")
    assert stored("SELECT status, count(*) FROM steps, runs GROUP BY ALL") == [(ending[0], 5)]


def test_job_that_uses_up_its_address_space_in_small_pieces_still_says_so(start, stored):
    job = start("""
        import psutil, resource
        time.sleep(1)
        limit, kept = psutil.Process().memory_info().vms + (50 << 20), None
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with run:
            while True:
                kept = (kept, "x" * 100 + str(id(kept)))""")
    job.communicate()
    assert stored(ENDING) == [("failed", "MemoryError", None, None)]


HANDLERS = {
    "none": ("ready(); time.sleep(100)", -15),
    "a call that never returns": (
        """
        lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        libc.pthread_mutex_lock(lock); ready(); libc.pthread_mutex_lock(lock)""",
        -15,
    ),
    "one that exits": (
        "signal.signal(15, lambda *_: sys.exit(0)); ready(); threading.Event().wait()",
        0,
    ),
    "one that raises": (
        "signal.signal(15, lambda *_: 1 / 0); ready(); os.read(os.pipe()[0], 1)",
        1,
    ),
    "asyncio's": (
        """
        async def main():
            done = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(15, done.set)
            ready()
            await done.wait()
        asyncio.run(main())""",
        0,
    ),
}


@pytest.mark.parametrize(("program", "code"), HANDLERS.values(), ids=HANDLERS)
def test_sigterm_does_what_it_would_without_us_and_the_worker_is_stopped(
    start, stored, program, code
):
    job = start(program)
    job.stdout.readline()
    job.terminate()
    assert job.wait(60) == code
    assert stored("SELECT status, signal, (SELECT count(*) FROM steps) FROM workers") == [
        ("stopped", signal.SIGTERM, 5)
    ]


def test_job_that_hangs_holding_the_gil_still_dies(start):
    job = start("ready(); sum(range(10**15))")
    job.stdout.readline()
    job.terminate()
    assert job.wait(60) in (-signal.SIGALRM, -signal.SIGTERM)


def test_job_sees_no_handler_and_an_ignored_sigterm_stays_ignored(start, stored):
    job = start("""
        assert signal.getsignal(15) is signal.SIG_DFL
        signal.signal(15, signal.SIG_IGN)
        ready()
        signal.raise_signal(15)
        ready()
        run.close()
        assert type(sys.exit).__name__ == "builtin_function_or_method"
        signal.raise_signal(15)""")
    assert (job.communicate()[1], job.returncode, stored(ENDING)) == ("", 0, [FINISHED])


@pytest.mark.parametrize("when", ["at import", "at start-up"])
def test_uvicorn_is_stopped_with_all_its_requests(start, stored, when):
    port = free_port()
    program = f"""
        import httpx, stepwatch, threading, time, uvicorn
        run = stepwatch.init("service") if {when == "at import"} else None
        async def app(scope, receive, send):
            global run
            run = run or stepwatch.init("service")
            if scope["type"] == "http":
                with run.operation("request"):
                    await send({{"type": "http.response.start", "status": 200}})
                    await send({{"type": "http.response.body"}})
        def ask():
            while not server.started:
                time.sleep(0.05)
            for _ in range(20):
                time.sleep(0.02)
                httpx.get("http://127.0.0.1:{port}", trust_env=False)
            print(flush=True)
        server = uvicorn.Server(uvicorn.Config(app, port={port}, log_level="error"))
        threading.Thread(target=ask).start()
        server.run()"""
    job = start(program, before="")
    job.stdout.readline()
    job.terminate()
    assert (job.wait(60), stored(ENDING)) == (-15, [STOPPED])
    assert stored("SELECT count(*) FROM operations") == [(20,)]


def test_pool_that_terminates_its_children_loses_nothing_and_stops_no_parent(start, stored):
    job = start("""
        @run.operation("work")
        def work(number):
            pass
        fork = multiprocessing.get_context("fork")
        for _ in range(3):
            with fork.Pool(3) as pool:
                pool.map(work, range(100), chunksize=1)
        for _ in range(20):
            child = fork.Process(target=time.sleep, args=[100])
            child.start(), child.terminate(), child.join(10)
            assert child.exitcode == -15""")
    assert (job.communicate()[1], job.returncode) == ("", 0)
    assert stored("SELECT count(*) FROM operations") == [(300,)]
    assert stored(ENDING + " WHERE worker = '0'") == [FINISHED]


def test_forked_rank_that_never_closes_is_not_left_running(start, stored):
    job = start("""
        child = multiprocessing.get_context("fork").Process(target=stepwatch.init, args=["rank"])
        child.start(), child.join()""")
    assert job.wait() == 0
    assert stored(ENDING) == [FINISHED, FINISHED]


@pytest.mark.long
def test_killed_worker_is_lost_and_its_run_with_it(site):
    server = site.start(env={"STEPWATCH_LOST_SECONDS": "12", "STEPWATCH_ALERT_SECONDS": "0.5"})
    env = {"STEPWATCH_URL": server.url, "STEPWATCH_RUN": "r"}
    behind = "import time; real = time.time_ns; time.time_ns = lambda: real() - 900 * 10**9"
    victim, _ = (
        site.job(clock + START + "time.sleep(100)", env=env | {"STEPWATCH_WORKER": name})
        for name, clock in (("victim", ""), ("late clock", behind))
    )
    wait_until(lambda: len(server.rows("FROM steps")) == 10)
    victim.kill()
    [alert] = wait_until(lambda: server.rows("FROM alerts"))
    assert (alert["rule"], alert["worker"], alert["fired_step"]) == ("worker_died", "victim", 4)
    assert "Running out of memory is unlikely" in alert["summary"]
    statuses = server.rows("SELECT status FROM workers ORDER BY worker")
    assert [row["status"] for row in statuses] == ["running", "lost"]
    assert server.rows("SELECT status FROM runs") == [{"status": "lost"}]
    assert "still running" in server.post("/v1/delete", json={"job": "job", "run": "r"}).text
