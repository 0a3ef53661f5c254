import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from stepwatch.errors import UnavailableError
from stepwatch.store.lake.publisher import LakePublisher
from stepwatch.wire.envelope import Sealer
from tests.support.lake import read_lake
from tests.support.pipeline import make_step, seal_steps
from tests.support.programs import wait_until


def send_step(site, **fields):
    with closing(site.transport.publisher()) as publisher:
        publisher.publish([seal_steps(Sealer(), [make_step(duration_nanos=1, **fields)])])


def hang(lake):
    """Opening a pipe that nobody writes to waits for ever, as a dead mount does."""
    (lake / "status").mkdir(parents=True, exist_ok=True)
    os.mkfifo(lake / "status" / "pipe")
    return (lake / "status" / "pipe").replace(lake / "status" / "shard-0.json")


def test_outage_shows_and_stops_nothing_and_drain_catches_up(site, tmp_path):
    lake = tmp_path / "lake"
    lake.write_text("A file is in the folder's way.")
    site.env |= {"STEPWATCH_LAKE": str(lake), "STEPWATCH_LAKE_SECONDS": "0.2"}
    server = site.start("consumer")

    wait_until(lambda: 'stepwatch_task_failing{task="lake"} 1' in server.read_metrics())
    send_step(site)
    server.settle()
    assert server.is_ready()
    assert server.rows("SELECT count(*) AS n FROM rollup_latency") == [{"n": 3}]
    shown = site.run("status", status=1)
    assert f"the lake job failed: cannot publish to the lake at {lake}" in shown.stderr
    assert "lake behind" in shown.stdout

    lake.unlink()
    wait_until(lambda: 'stepwatch_task_failing{task="lake"} 0' in server.read_metrics())
    assert read_lake(lake, "steps").total() == 1

    # Between two writes of the status, or the pipe would just be replaced.
    def is_hung():
        pipe = hang(lake)
        send_step(site)
        server.settle()
        return pipe.is_fifo()

    wait_until(is_hung)
    steps = server.rows("SELECT count(*) AS n FROM steps")[0]["n"]
    [child] = [c for c in psutil.Process(server.process.pid).children() if str(lake) in c.cmdline()]
    assert server.is_ready()
    assert server.stop() == 0
    assert not child.is_running()

    (lake / "status" / "shard-0.json").unlink()
    send_step(site)
    site.run("consumer", "--drain")
    assert read_lake(lake, "steps").total() == steps + 1


def test_run_that_only_the_lake_still_has_can_be_deleted(site, tmp_path):
    site.env |= {"STEPWATCH_LAKE": str(tmp_path / "lake"), "STEPWATCH_DELETE_STEPS_DAYS": "1"}
    send_step(site, started_at_micros=1_600_000_000_000_000)
    site.run("consumer", "--drain")
    assert read_lake(tmp_path / "lake", "steps").total() == 1
    site.run("delete", "run", "--job", "job")
    site.run("consumer", "--drain")
    assert not read_lake(tmp_path / "lake", "steps")


@pytest.mark.processes
def test_lake_that_gives_no_answer_fails_the_pass(pipeline, tmp_path):
    hang(tmp_path)
    with (
        closing(LakePublisher(pipeline.store, str(tmp_path), silent_seconds=2)) as publisher,
        pytest.raises(UnavailableError, match="gave no answer for 2 s"),
    ):
        publisher.publish()
    assert not [c for c in psutil.Process().children() if str(tmp_path) in c.cmdline()]


@pytest.mark.processes
def test_without_a_lake_nothing_of_it_is_loaded():
    program = "import sys, stepwatch.server.consumer, stepwatch.access.local; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"deltalake", "stepwatch.store.lake.publisher"} & set(modules)
