"""The faults of a fleet. Each shows that it really struck, and returns once its cause is gone.

Late data makes a shard publish the same stretch of a run again, which would repair what a fault
had broken. So a fault strikes a short job that sends nothing afterwards.
"""

import shutil
from contextlib import contextmanager
from functools import partial

from stepwatch.store.lake.process import MODULE as LAKE_MODULE
from tests.faults.rig import RETRY_SECONDS
from tests.support.processes import find_children, has_ended, kill_all

TABLES = ("steps", "node_stats", "operations", "debug_tensors", "rollup_latency", "runs")


def kill_shard(fleet, noise):
    shard = _draw_shard(fleet, noise)
    fleet.send_short_job(shard, noise)
    _kill(fleet, shard)
    fleet.restart(shard)


def kill_before_commit(fleet, noise):
    """Its files are uploaded, and the server never gets the commit that names them."""
    with _holding_commits(fleet, noise) as (_, await_commit):
        commit = await_commit()
        _kill(fleet, commit.shard)
        _check_uploaded(fleet, commit, is_committed=False)
        commit.drop()
    fleet.restart(commit.shard)


def kill_after_commit(fleet, noise):
    """The server has the commit, and the shard never hears so."""
    with _holding_commits(fleet, noise) as (_, await_commit):
        commit = _deliver(await_commit)
        _kill(fleet, commit.shard)
        _check_uploaded(fleet, commit, is_committed=True)
        commit.drop()
    fleet.restart(commit.shard)


def commit_after_kill(fleet, noise):
    """A dead shard's commit arrives late: its successor has read the table, and is committing."""
    with _holding_commits(fleet, noise) as (commits, await_commit):
        while fleet.lake.read_object((late := await_commit()).key):
            late.finish()
        _kill(fleet, late.shard)
        _check_uploaded(fleet, late, is_committed=False)
        fleet.restart(late.shard)
        # The other shards' commits stay held, so that none takes the late one's number.
        while commits.get(timeout=RETRY_SECONDS).shard != late.shard:
            pass
        assert late.deliver() == 200
        _check_uploaded(fleet, late, is_committed=True)


def lose_commit_answer(fleet, noise):
    """The shard lives. When it tries again, it finds its own commit in the way."""
    with _holding_commits(fleet, noise) as (_, await_commit):
        commit = _deliver(await_commit)
        _check_uploaded(fleet, commit, is_committed=True)
        commit.drop()


def kill_lake_process(fleet, noise):
    """Between upload and commit. The consumer must start another by itself."""
    with _holding_commits(fleet, noise) as (_, await_commit):
        commit = await_commit()
        [process] = find_children(fleet.consumers[commit.shard].process.pid, LAKE_MODULE)
        kill_all([process])
        fleet.wait(lambda: has_ended(process))
        _check_uploaded(fleet, commit, is_committed=False)
        commit.drop()


def stop_object_store(fleet, noise):
    """Every shard must say so and go on storing, also one that starts during the outage."""
    fleet.s3.stop()
    kill_shard(fleet, noise)
    for shard, consumer in enumerate(fleet.consumers):
        fleet.wait(partial(_is_lake_failing, fleet, consumer))
        _await_stored(fleet, fleet.send_short_job(shard, noise), shard)
    fleet.wait(fleet.is_ready)
    said = fleet.site.run("status", "--url", noise.choice(fleet.consumers).url, status=1).stderr
    assert "Problem: the lake job failed" in said, said
    fleet.s3.start()
    fleet.wait(lambda: not any(_is_lake_failing(fleet, each) for each in fleet.consumers))


def delete_run(fleet, noise):
    """Two runs that are in the lake, one of them archived, and then a kill of their shard."""
    shard = _draw_shard(fleet, noise)
    job, consumer = fleet.send_short_job(shard, noise), fleet.consumers[shard]
    _await_stored(fleet, job, shard)
    assert fleet.ask(consumer, "POST", "/v1/archive", json={}).status_code == 200
    fleet.await_published(shard)
    running = f"SELECT 1 FROM workers WHERE job = '{job}' AND status = 'running'"
    fleet.wait(lambda: not fleet.query_one(consumer, running))
    for run in ("old", "rare"):
        answer = fleet.ask(consumer, "POST", "/v1/delete", json={"job": job, "run": run})
        assert answer.status_code == 200, answer.text
        fleet.ledger.forget_run(job, run)
    _kill(fleet, shard)
    fleet.restart(shard)


def restore_backup(fleet, noise):
    """A shard loses its folder. The lake has newer rows than the backup, and they come again."""
    shard = _draw_shard(fleet, noise)
    backups = fleet.site.folder / "backups"
    fleet.site.run("backup", backups, "--url", fleet.consumers[shard].url)
    _await_stored(fleet, fleet.send_short_job(shard, noise), shard)
    fleet.await_published(shard)
    _kill(fleet, shard)
    shutil.rmtree(fleet.site.data / str(shard))
    fleet.site.run("restore", backups, env=fleet.describe_shard(shard))
    shutil.rmtree(backups)
    fleet.restart(shard)


def _draw_shard(fleet, noise):
    """One that is not still starting."""
    consumers = list(enumerate(fleet.consumers))
    return noise.choice(fleet.wait(lambda: [n for n, c in consumers if not fleet.find_problem(c)]))


def _kill(fleet, shard):
    """Its own processes must end with it."""
    children = find_children(fleet.consumers[shard].process.pid, "stepwatch")
    fleet.kill(fleet.consumers[shard])
    fleet.wait(lambda: all(map(has_ended, children)))


def _await_stored(fleet, job, shard):
    consumer = fleet.consumers[shard]
    fleet.wait(lambda: fleet.has_caught_up(consumer))
    assert fleet.query_one(consumer, f"SELECT 1 FROM steps WHERE job = '{job}'"), job


@contextmanager
def _holding_commits(fleet, noise):
    """Yields one table's commits, and a wait for one with a short job's rows. Others go through."""
    shard = _draw_shard(fleet, noise)
    with fleet.proxy.holding(noise.choice(TABLES)) as commits:
        job = fleet.send_short_job(shard, noise)

        def has_job(commit):
            return commit.shard == shard and job in fleet.lake.list_jobs(commit.files)

        def await_commit():
            while not has_job(commit := commits.get(timeout=RETRY_SECONDS)):
                commit.finish()
            return commit

        yield commits, await_commit


def _deliver(await_commit):
    """The server refuses a commit if another shard's has taken its number."""
    while (commit := await_commit()).deliver() != 200:
        commit.finish()
    return commit


def _check_uploaded(fleet, commit, is_committed):
    assert all(map(fleet.lake.read_object, commit.files)), "its files are not on the server"
    assert (fleet.lake.read_object(commit.key) == commit.body) == is_committed, commit.key


def _is_lake_failing(fleet, consumer):
    answer = fleet.ask(consumer, "GET", "/v1/status")
    tasks = answer.json()["running"]["tasks"] if answer and answer.status_code == 200 else []
    return any(task["name"] == "lake" and task["problem"] for task in tasks)


# These strike while alerts are open on every shard.
AMID_ALERTS = (kill_shard, kill_before_commit)

# How many of each there are, beside the 200 on one store.
SHARES = {
    restore_backup: 3,
    delete_run: 4,
    kill_shard: 4,
    kill_before_commit: 7,
    kill_after_commit: 7,
    commit_after_kill: 4,
    lose_commit_answer: 4,
    kill_lake_process: 4,
    stop_object_store: 3,
}
