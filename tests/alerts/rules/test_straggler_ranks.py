"""Three real ranks under torchrun, with the loop of the README."""

import pytest

from tests.support.programs import free_port, torch_python

# One launch runs each case as a job of its own, since starting PyTorch is most of the cost.
JOBS = """
    import time, torch, stepwatch
    import torch.distributed as dist

    dist.init_process_group("gloo")

    def batches(seconds):
        for _ in range(85):
            time.sleep(seconds)
            yield torch.randn(8, 16)

    def train(job, load=0, work=0, manual=False):
        is_slow = dist.get_rank() == 1
        model = torch.nn.Linear(16, 16)
        if not manual:
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with stepwatch.init(job=job, run="run") as run:
            dist.barrier()
            for batch in batches(load * is_slow):
                with run.step():
                    optimizer.zero_grad()
                    loss = model(batch).pow(2).mean()
                    time.sleep(0.02 + work * is_slow)
                    loss.backward()
                    if manual:
                        dist.all_reduce(model.weight.grad)
                    optimizer.step()

    train("manual-work", work=0.15, manual=True)
    train("manual-load", load=0.15, manual=True)
    train("healthy")
    train("load", load=0.15)
    train("work", work=0.15)
    dist.destroy_process_group()"""


@pytest.mark.long
def test_only_the_rank_that_the_others_wait_for_is_blamed(site):
    server = site.start()
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    job = site.job(
        JOBS,
        torch_python(),
        {"STEPWATCH_URL": server.url, "GLOO_SOCKET_IFNAME": "lo"},
        [*torchrun, f"--master-port={free_port()}"],
    )
    assert job.wait(600) == 0
    server.settle()

    measured = server.rows(
        "SELECT job, count(*) AS steps, count(sync_wait_ms) > 0 AS has_waits FROM steps GROUP BY 1"
    )
    assert {row["job"]: (row["steps"], row["has_waits"]) for row in measured} == {
        name: (255, not name.startswith("manual"))
        for name in ("manual-work", "manual-load", "healthy", "load", "work")
    }
    alerts = server.rows(
        "FROM alerts WHERE rule = 'straggler' AND fired_at IS NOT NULL ORDER BY job, worker"
    )
    assert [(alert["job"], alert["worker"]) for alert in alerts] == [
        ("load", "1"),
        ("manual-load", "1"),
        ("work", "1"),
    ]
    load, manual_load, work = (alert["summary"] for alert in alerts)
    print(load, manual_load, work, sep="\n")
    assert "is slow between its steps, waiting on its data" in load
    assert "is slow between its steps, waiting on its data" in manual_load
    assert "is slow in its steps" in work
